"""A shuffle through the store: in one round each worker sends rows to partitions, and in the next each reads its own.

A worker writes one file of Arrow record batches, in the order of their partitions, and then an index of byte ranges.
"""

import contextlib
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow
import pyarrow.ipc

from marin_assets import storage
from marin_assets.errors import MarinError

_RANGE_BYTES = 4 << 20

Send = Callable[[Any, np.ndarray], None]
"""Takes a record batch, and the partition of each row."""


@dataclass(frozen=True)
class Worker:
    """One of those that compare a corpus together."""

    scratch: str
    index: int = 0
    count: int = 1
    cores: int = 1

    def path(self, name: str, index: int) -> str:
        """What one number of workers left is of no use to another."""
        return storage.join(self.scratch, f"{self.count}-workers", f"{name}-{index:05d}")


@dataclass(frozen=True)
class Outbox:
    """A file from each worker, with an index in JSON that is written last."""

    worker: Worker
    name: str

    @property
    def is_written(self) -> bool:
        """Whether this worker has finished its file, as in an earlier attempt."""
        path = self.worker.path(self.name, self.worker.index)
        is_there = storage.exists(f"{path}.json") and storage.exists(path)
        return is_there and storage.size(path) == storage.read_json(f"{path}.json")["size"]

    @contextlib.contextmanager
    def create(self, index: Any) -> Iterator[Any]:
        """Yields the file. `index` is stored as it is at the end."""
        with storage.create(path := self.worker.path(self.name, self.worker.index)) as file:
            yield file
            size = file.tell()
        storage.write_json(f"{path}.json", {"size": size, "index": index})

    @cached_property
    def indexes(self) -> list[Any]:
        paths = [self.worker.path(self.name, sender) + ".json" for sender in range(self.worker.count)]
        return [each["index"] for each in storage.read_in_parallel(paths[0], storage.read_json, paths)]

    def read(self, sender: int, start: int, end: int) -> bytes:
        path = self.worker.path(self.name, sender)
        if len(content := storage.read_bytes(path, start, end) if end > start else b"") != end - start:
            raise MarinError(f"{path} is cut short")
        return content


@dataclass(frozen=True)
class Exchange(Outbox):
    schema: Any

    @contextlib.contextmanager
    def sending(self) -> Iterator[Send]:
        blocks: dict[int, list[tuple[int, int]]] = defaultdict(list)

        def send(rows: Any, partitions: np.ndarray) -> None:
            rows, sizes = rows.select(self.schema.names).cast(self.schema), np.bincount(partitions.astype(np.intp))
            if np.count_nonzero(sizes) > 1:
                rows = rows.take(np.argsort(partitions.astype(np.min_scalar_type(len(sizes))), kind="stable"))
            ends = np.cumsum(sizes)
            for partition in np.flatnonzero(sizes).tolist():
                block = rows.slice(ends[partition] - sizes[partition], sizes[partition]).serialize()
                blocks[partition].append((spool.tell(), spool.write(block)))

        with tempfile.TemporaryFile() as spool:
            yield send
            offsets: dict[str, list[int]] = {}
            with self.create(offsets) as file:
                for partition, places in blocks.items():
                    cuts = offsets[str(partition)] = [file.tell()]
                    for start, size in places:
                        if file.tell() - cuts[-1] >= _RANGE_BYTES:
                            cuts.append(file.tell())
                        spool.seek(start)
                        file.write(spool.read(size))
                    cuts.append(file.tell())

    def receive(self, partition: int) -> Iterator[Any]:
        """The rows that all workers sent there, as tables."""
        for sender, offsets in enumerate(self.indexes):
            cuts = offsets.get(str(partition), [])
            for start, end in itertools.pairwise(cuts):
                messages = pyarrow.ipc.MessageReader.open_stream(self.read(sender, start, end))
                yield pyarrow.Table.from_batches(pyarrow.ipc.read_record_batch(each, self.schema) for each in messages)
