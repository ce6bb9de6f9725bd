"""Finding each document's earliest duplicate, with the work partitioned over workers.

1. Each worker sends the bucket keys of its documents to partitions, by key.
2. Each sorts its partitions, and pairs every document with the first and the latest before it in its bucket.
   All pairs would be quadratic in the copies of one page.
3. The worker that signed the earlier document of a pair adds its sketch and id. Sent along with every key, they would
   be many times the data. A method with only one key does send them along, and saves this round.
4. The worker that signed the later one compares the sketches, just before it writes its documents.

A bucket is never divided, so the pairs are the same for any number of workers.
"""

import bisect
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow
import pyarrow.ipc

from marin_assets.data.curation.documents import Batch, Decision, Processor, removed
from marin_assets.data.curation.duplicates import ExactHash, MinHash
from marin_assets.data.curation.exchange import Exchange, Worker
from marin_assets.data.curation.signatures import Signatures, document_number
from marin_assets.data.curation.sorting import Cursor, as_matrix, sorter

_PARTITIONS_PER_WORKER = 4
_MATCHES_PER_READ = 1024
_MATCH = pyarrow.schema({"later": pyarrow.uint64(), "id": pyarrow.string()})


def _pairs(batches: Iterable[Any], originals: int) -> Iterator[Any]:
    """From rows in the order of key and number: each `later` number with the columns of an `earlier` row.

    With `originals`, the earlier number is below that and the later one is not.
    """
    carried: list[Any] = []
    for batch in batches:
        rows = pyarrow.concat_batches([*carried, batch])
        keys, numbers, positions = rows["key"].to_numpy(), rows["number"].to_numpy(), np.arange(len(rows))
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        first = np.maximum.accumulate(np.where(is_first, positions, 0))
        if originals:
            latest = np.maximum.accumulate(np.where(numbers < originals, positions, -1))
            has_earlier, last = (numbers >= originals) & (latest >= first), max(latest[-1], first[-1])
        else:
            latest, has_earlier, last = positions - 1, ~is_first, positions[-1]
        has_earlier[: len(rows) - len(batch)] = False
        has_two = has_earlier & (latest > first)
        pairs = rows.take(np.concatenate([first[has_earlier], latest[has_two]])).rename_columns({"number": "earlier"})
        yield pairs.append_column("later", pyarrow.array(np.concatenate([numbers[has_earlier], numbers[has_two]])))
        carried = [rows.take(np.unique([first[-1], last]))]  # The last bucket may go on in the next batch.


def _first_of_each(batches: Iterable[Any], *columns: str) -> Iterator[Any]:
    """Sorted rows, without those that have the same `columns` as the row before."""
    previous = None
    for batch in filter(len, batches):
        values = np.stack([batch[name].to_numpy() for name in columns], axis=1)
        is_new = np.concatenate([[values[0].tolist() != previous], (values[1:] != values[:-1]).any(axis=1)])
        previous = values[-1].tolist()
        if is_new.any():
            yield batch.filter(is_new)


@dataclass(frozen=True)
class Matching:
    worker: Worker
    signatures: Signatures
    method: ExactHash | MinHash

    @property
    def _carries_sketches(self) -> bool:
        return self.method.keys == 1

    @property
    def _slices(self) -> int:
        """Into how many partitions each column of keys is cut: enough that workers get about the same number."""
        count, columns = self.worker.count, self.method.keys
        return min(count // math.gcd(count, columns), math.ceil(_PARTITIONS_PER_WORKER * count / columns))

    def _exchange(self, name: str, first: str, second: str, *, has_sketches: bool) -> Exchange:
        columns = {first: pyarrow.uint64(), second: pyarrow.uint64()}
        columns |= {"sketch": pyarrow.binary(), "id": pyarrow.string()} if has_sketches else {}
        return Exchange(self.worker, name, pyarrow.schema(columns))

    @cached_property
    def _keys(self) -> Exchange:
        return self._exchange("keys", "key", "number", has_sketches=self._carries_sketches)

    @cached_property
    def _pairs(self) -> Exchange:
        return self._exchange("pairs", "earlier", "later", has_sketches=False)

    @cached_property
    def _candidates(self) -> Exchange:
        return self._exchange("candidates", "earlier", "later", has_sketches=True)

    def rounds(self) -> list[Callable[[], None]]:
        return [self._send_keys, self._send_pairs, *([] if self._carries_sketches else [self._send_sketches])]

    def _send_keys(self) -> None:
        if self._keys.is_written:
            return
        with self._keys.sending() as send:
            for own in self.signatures.read("keys", *(("sketch", "id") if self._carries_sketches else ())):
                for column, keys in enumerate(np.ascontiguousarray(as_matrix(own["keys"], "<u8").T)):
                    send(own.append_column("key", pyarrow.array(keys)), keys % self._slices + column * self._slices)

    def _send_pairs(self) -> None:
        exchange, to = (self._candidates, "later") if self._carries_sketches else (self._pairs, "earlier")
        if exchange.is_written:
            return
        with exchange.sending() as send, sorter(self.worker.cores) as sort:
            for partition in range(self.worker.index, self.method.keys * self._slices, self.worker.count):
                rows = sort(self._keys.receive(partition), "key, number")
                for pairs in filter(len, _pairs(rows, document_number(self.signatures.first_task, 0))):
                    send(pairs, self.signatures.owners_of(pairs[to].to_numpy()))

    def _send_sketches(self) -> None:
        if self._candidates.is_written:
            return
        with self._candidates.sending() as send, sorter(self.worker.cores) as sort:
            rows = sort(self._pairs.receive(self.worker.index), "earlier, later")
            for pairs, own in self._joined(_first_of_each(rows, "earlier", "later"), "earlier", "sketch", "id"):
                candidates = own.rename_columns({"number": "earlier"}).append_column("later", pairs["later"])
                send(candidates, self.signatures.owners_of(pairs["later"].to_numpy()))

    def _joined(self, batches: Iterator[Any], column: str, *wanted: str) -> Iterator[tuple[Any, Any]]:
        """Rows in the order of a column with numbers of this worker's documents, and the signature of each."""
        cursor = Cursor(batches, column)
        for own in self.signatures.read(*wanted):
            numbers = own["number"].to_numpy()
            for rows in cursor.up_to(numbers[-1]):
                yield rows, own.take(np.searchsorted(numbers, rows[column].to_numpy()))

    def matches(self) -> Iterator[Any]:
        """This worker's duplicates in order: each one's number as `later`, and the `earlier` and `id` of its match."""

        def similar(rows: Iterator[Any]) -> Iterator[Any]:
            for candidates, own in self._joined(rows, "later", "sketch"):
                agreement = (as_matrix(candidates["sketch"]) == as_matrix(own["sketch"])).sum(axis=1)
                yield candidates.drop_columns("sketch").filter(agreement >= self.method.min_agreement)

        with sorter(self.worker.cores) as sort:
            rows = sort(self._candidates.receive(self.worker.index), "later, earlier")
            yield from _first_of_each(similar(rows), "later")

    def processor(self, folder: str) -> Processor:
        """The matches go into a file, from which forked processes read those of a batch."""
        lasts, blocks = list[int](), list[tuple[int, int]]()
        with open(path := os.path.join(folder, "matches"), "wb") as file:
            for found in self.matches():
                for start in range(0, len(found), _MATCHES_PER_READ):
                    block = found.slice(start, _MATCHES_PER_READ).select(_MATCH.names)
                    lasts.append(block["later"][-1].as_py())
                    blocks.append((file.tell(), file.write(block.serialize())))

        def process(batch: Batch) -> list[Decision]:
            first, ids = self.signatures.first_number(batch), dict[int, str]()
            numbers = range(first, first + len(batch.documents))
            with pyarrow.OSFile(path) as file:
                for start, size in blocks[
                    bisect.bisect_left(lasts, first) : bisect.bisect_left(lasts, numbers[-1]) + 1
                ]:
                    block = pyarrow.ipc.read_record_batch(pyarrow.py_buffer(file.read_at(size, start)), _MATCH)
                    ids.update(zip(block["later"].to_pylist(), block["id"].to_pylist(), strict=True))
            return [
                removed(document, self.method.reason, ids[number]) if number in ids else Decision(document)
                for document, number in zip(batch.documents, numbers, strict=True)
            ]

        return process
