"""Signatures: a few bytes for every document, such as its MinHash or its score, for steps that compare documents."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow

from marin_assets import storage
from marin_assets.data.curation.documents import Batch, Document, Output, Processor
from marin_assets.data.curation.passes import BatchFunction, Pass
from marin_assets.data.curation.sorting import as_column
from marin_assets.data.readers.columnar import open_parquet
from marin_assets.data.tasks import PROGRESS_FOLDER

Signer = Callable[[Sequence[Document]], dict[str, np.ndarray]]
"""Computes signatures: arrays with a row for each document."""

_POSITION_BITS = 36
_ROWS_AT_ONCE = 1 << 15


def document_number(task: int, position: int) -> int:
    """Numbers follow the order of the corpus. They have gaps, so no worker needs another's count to give them."""
    return task << _POSITION_BITS | position


def _signing(signer: Signer, folder: str) -> BatchFunction:
    def process(batch: Batch) -> Output:
        if not batch.documents:
            return Output({}, Counter())
        columns = {"id": pyarrow.array([document.id for document in batch.documents], pyarrow.string())}
        columns |= {name: as_column(rows) for name, rows in signer(batch.documents).items()}
        return Output({folder: pyarrow.table(columns)}, Counter())

    return process


@dataclass(frozen=True)
class Signatures:
    """One worker's signatures, and which worker has any other document's."""

    files: Sequence[tuple[int, str]]
    """The number of the first document in each of this worker's files, and its path."""
    starts: np.ndarray
    """The number of the first document of each run that one worker has signed."""
    owners: np.ndarray
    """That worker."""
    first_task: int = 0
    """Of the last pass. The tasks before it are those of another corpus, which is only compared with."""

    @classmethod
    def write(cls, passes: Sequence[Pass], signer: Signer, index: int = 0, count: int = 1) -> "Signatures":
        """Sign what is left of a worker's share of several passes, whose tasks are numbered one after the other."""
        files, starts, owners, first_task, tasks = [], [], [], 0, 0
        for each in passes:
            first_task, tasks = tasks, tasks + len(each.tasks)
            written = iter(each.run(partial(_signing, signer, f"{PROGRESS_FOLDER}/{each.name}"), index, count))
            for piece, owner in each.assignments(count):
                starts.append(number := document_number(first_task + piece.task, piece.start))
                owners.append(owner)
                for shard in next(written) if owner == index else ():
                    files += [(number, storage.join(each.folder, name)) for name in shard["files"]]
                    number += shard["documents"]
        return cls(files, np.array(starts, np.uint64), np.array(owners, np.intp), first_task)

    def owners_of(self, numbers: np.ndarray) -> np.ndarray:
        return self.owners[np.searchsorted(self.starts, numbers, "right") - 1]

    def first_number(self, batch: Batch) -> int:
        """Of a batch of the last pass."""
        return document_number(self.first_task + batch.task, batch.start)

    def read(self, *columns: str) -> Iterator[Any]:
        """This worker's signatures in order, as record batches that also have each document's `number`."""
        held, rows = [], 0
        for number, path in self.files:
            with storage.open_file(path) as file, open_parquet(file, path) as parquet:
                for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
                    numbers = np.arange(number, number := number + len(batch), dtype=np.uint64)
                    held.append(batch.append_column("number", pyarrow.array(numbers)))
                    if (rows := rows + len(batch)) >= _ROWS_AT_ONCE:
                        yield pyarrow.concat_batches(held)
                        held, rows = [], 0
        if held:
            yield pyarrow.concat_batches(held)


class Comparison(Protocol):
    """One worker's part in comparing the signatures of all."""

    def rounds(self) -> Sequence[Callable[[], None]]:
        """All workers finish each before any starts the next. One that is already done returns at once."""

    def processor(self, folder: str) -> Processor:
        """After all rounds: decides on this worker's documents. It may keep files in the local `folder`."""
