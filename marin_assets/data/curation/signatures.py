"""Signatures: a few bytes for every document, such as its MinHash or its score, for steps that compare documents."""

import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow
import pyarrow.ipc

from marin_assets import storage
from marin_assets.data.curation.documents import Batch, Document, Output
from marin_assets.data.curation.passes import BatchFunction, Pass
from marin_assets.data.readers.columnar import open_parquet
from marin_assets.data.tasks import PROGRESS_FOLDER

Signer = Callable[[Sequence[Document]], dict[str, np.ndarray]]
"""Computes signatures: arrays with a row for each document."""


def _signing(signer: Signer, folder: str) -> BatchFunction:
    def process(batch: Batch) -> Output:
        if not batch.documents:
            return Output({}, Counter())
        columns = {"id": pyarrow.array([document.id for document in batch.documents], pyarrow.string())}
        for name, rows in signer(batch.documents).items():
            kind, buffers = pyarrow.binary(rows[0].nbytes), [None, pyarrow.py_buffer(rows.tobytes())]
            columns[name] = pyarrow.Array.from_buffers(kind, len(rows), buffers)
        return Output({folder: pyarrow.table(columns)}, Counter())

    return process


def write_signatures(corpus_pass: Pass, signer: Signer, index: int = 0, count: int = 1) -> list[list[dict[str, Any]]]:
    return corpus_pass.run(lambda: _signing(signer, f"{PROGRESS_FOLDER}/{corpus_pass.name}"), index, count)


def on_disk(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A memory-mapped array, whose file is deleted when the process ends."""
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape)) if all(shape) else np.empty(shape, dtype)


class Signatures:
    """The signatures from several passes, one after the other. A document's index counts through all of them."""

    def __init__(self, passes: Sequence[Pass], signer: Signer) -> None:
        tasks = [write_signatures(corpus_pass, signer) for corpus_pass in passes]
        shards = [shard for each in tasks for task in each for shard in task]
        self._paths = [storage.join(passes[0].folder, name) for shard in shards for name in shard["files"]]
        self.count: int = sum(shard["documents"] for shard in shards)
        sizes = [sum(shard["documents"] for shard in task) for task in tasks[-1]]
        self._starts = list(itertools.accumulate(sizes, initial=self.count - sum(sizes)))

    @property
    def last_start(self) -> int:
        """The index of the last pass's first document."""
        return self._starts[0]

    def indices(self, batch: Batch) -> range:
        """The indices of the documents in a batch of the last pass."""
        start = self._starts[batch.task] + batch.start
        return range(start, start + len(batch.documents))

    def _chunks(self, name: str) -> Iterator[Any]:
        for path in self._paths:
            with storage.open_file(path) as file, open_parquet(file, path) as parquet:
                yield from parquet.iter_batches(columns=[name], use_threads=False)

    def column(self, name: str, dtype: Any, width: int = 1, *, by_column: bool = False) -> np.ndarray:
        """One array of all signatures. `by_column` stores it in column-major order."""
        array = on_disk((width, self.count), dtype).T if by_column else on_disk((self.count, width), dtype)
        start = 0
        for chunk in self._chunks(name):
            rows = np.frombuffer(chunk.column(0).buffers()[1], dtype).reshape(-1, width)
            array[start : start + chunk.num_rows] = rows[chunk.column(0).offset :][: chunk.num_rows]
            start += chunk.num_rows
        return array

    def ids(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            with pyarrow.ipc.new_file(path := os.path.join(folder, "ids"), pyarrow.schema({"id": "string"})) as writer:
                for chunk in self._chunks("id"):
                    writer.write(chunk)
            return pyarrow.ipc.open_file(pyarrow.memory_map(path)).read_all().column(0)
