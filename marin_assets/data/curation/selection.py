"""Finding the best share of all documents, with the work partitioned over workers.

Each worker sorts the ranks of its own documents into a run, and notes every `_STRIDE`th. Those samples say within a few
strides where the last document to keep lies in each run, so only these stretches are read to find it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
import pyarrow

from marin_assets import storage
from marin_assets.data.curation.documents import Batch, Decision, Processor, removed
from marin_assets.data.curation.exchange import Outbox, Worker
from marin_assets.data.curation.ranking import sort_keys
from marin_assets.data.curation.signatures import Signatures
from marin_assets.data.curation.sorting import as_matrix, sorter

_STRIDE = 2048
_RANK = np.dtype([("score", "<f8"), ("tie", "<f8"), ("number", "<u8")])
"""No two documents have the same. The score is negated."""


def _order(ranks: np.ndarray) -> np.ndarray:
    return np.lexsort([ranks["number"], ranks["tie"], ranks["score"]])


@dataclass(frozen=True)
class Selection:
    worker: Worker
    signatures: Signatures
    share: float
    key: str

    @cached_property
    def _runs(self) -> Outbox:
        """Each file has the sorted ranks, and after them their samples."""
        return Outbox(self.worker, "ranks")

    def rounds(self) -> list[Callable[[], None]]:
        return [self._write_run]

    def _write_run(self) -> None:
        if self._runs.is_written:
            return
        tables = (
            pyarrow.table([*as_matrix(own["rank"], "<f8").T, own["number"]], ["score", "tie", "number"])
            for own in self.signatures.read("rank")
        )
        samples, index = bytearray(), {"rows": 0}
        with self._runs.create(index) as file, sorter(self.worker.cores) as sort:
            for batch in sort(tables, "score, tie, number"):
                ranks = np.rec.fromarrays([column.to_numpy() for column in batch.columns], _RANK)
                file.write(ranks.tobytes())
                samples += ranks[(-index["rows"] - 1) % _STRIDE :: _STRIDE].tobytes()
                index["rows"] += len(ranks)
            file.write(samples)

    def _read(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """A stretch of each worker's file."""

        def read(sender: int) -> bytes:
            return self._runs.read(sender, int(starts[sender]) * _RANK.itemsize, int(ends[sender]) * _RANK.itemsize)

        return np.frombuffer(b"".join(storage.read_in_parallel(self.worker.scratch, read, range(len(starts)))), _RANK)

    def last_kept(self) -> tuple[float, float, int]:
        sizes = np.array([index["rows"] for index in self._runs.indexes])
        if not (kept := math.ceil(Fraction(str(self.share)) * int(sizes.sum()))):
            return -math.inf, 0, 0
        runs = np.repeat(np.arange(len(sizes)), sizes // _STRIDE)[_order(self._read(sizes, sizes + sizes // _STRIDE))]
        # Up to the nth best sample there are at least n strides of ranks, and less than one more for each run.
        surely_kept, enough = max(kept // _STRIDE - len(sizes), 0), math.ceil(kept / _STRIDE)
        starts = np.bincount(runs[:surely_kept], minlength=len(sizes)) * _STRIDE
        ends = np.minimum((np.bincount(runs[:enough], minlength=len(sizes)) + 1) * _STRIDE, sizes)
        ranks = self._read(starts, ends)
        return ranks[_order(ranks)[kept - surely_kept * _STRIDE - 1]].item()

    def processor(self, folder: str) -> Processor:
        last = self.last_kept()

        def process(batch: Batch) -> list[Decision]:
            ranks = enumerate(
                sort_keys(batch.documents, self.key)["rank"].tolist(), self.signatures.first_number(batch)
            )
            return [
                Decision(document) if (*rank, number) <= last else removed(document, f"low {self.key}")
                for document, (number, rank) in zip(batch.documents, ranks, strict=True)
            ]

        return process
