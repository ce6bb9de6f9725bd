"""Making the shards of a shared task from the outputs of its pieces, byte for byte as one worker would write them.

Where a shard ends depends on the size of all outputs before it. So a piece's outputs are first stored batch by batch,
and cut into shards in a later round.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import pyarrow
import pyarrow.ipc

from marin_assets import storage
from marin_assets.data.curation.documents import Output
from marin_assets.data.curation.passes import Pass
from marin_assets.data.shared_tasks import write_shards
from marin_assets.data.tasks import PROGRESS_FOLDER, Shard, TaskLog
from marin_assets.errors import MarinError

_COMPRESSED = pyarrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class _StoredBatch(NamedTuple):
    file: str
    start: int
    end: int
    weight: int


def storing_batches(corpus: Pass) -> Pass:
    return dataclasses.replace(corpus, write_piece=partial(_store, corpus)) if corpus.pieces else corpus


def _store(corpus: Pass, name: str, outputs: Iterable[Output]) -> Shard:
    path, batches, counts = f"{PROGRESS_FOLDER}/{corpus.name}/{name}", [], Counter[str]()
    with storage.create(storage.join(corpus.folder, path)) as file:
        for output in outputs:
            tables, start = {folder: _encode(table) for folder, table in output.tables.items()}, file.tell()
            file.write(msgspec.msgpack.encode([tables, dict(output.counts), output.origins]))
            batches.append([start, file.tell(), output.counts["weight"]])
            counts.update(output.counts)
        size = file.tell()
    return {"files": {path: size}, "records": counts["records"], "documents": counts["documents"], "batches": batches}


def _encode(table: Any) -> bytes:
    with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), table.schema, options=_COMPRESSED) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def _load(folder: str, batches: Sequence[_StoredBatch]) -> Iterator[Output]:
    for file, group in itertools.groupby(batches, lambda batch: batch.file):
        run = list(group)
        content = memoryview(storage.read_bytes(storage.join(folder, file), first := run[0].start, run[-1].end))
        for batch in run:
            tables, counts, origins = msgspec.msgpack.decode(content[batch.start - first : batch.end - first])
            tables = {name: pyarrow.ipc.open_stream(table).read_all() for name, table in tables.items()}
            yield Output(tables, Counter(counts), origins)


def _cut(corpus: Pass, task: int) -> list[list[_StoredBatch]]:
    """The batches of each of a task's shards."""
    shards, weight = list[list[_StoredBatch]](), corpus.shard_characters
    logs = [corpus.log(piece.name) for piece in corpus.pieces[task]]
    for log, (stored, is_finished) in zip(logs, storage.in_parallel(corpus.folder, TaskLog.read, logs), strict=True):
        if not is_finished:
            raise MarinError(f"the files that a worker wrote for {log.task} are missing or cut short. Run it again.")
        for batch in (_StoredBatch(*each["files"], *numbers) for each in stored for numbers in each["batches"]):
            if weight >= corpus.shard_characters:
                shards.append([])
                weight = 0
            shards[-1].append(batch)
            weight += batch.weight
    return shards


def assemble(corpus: Pass, index: int, count: int) -> None:
    """Write a worker's share of the shards."""

    def write(task: int, shards: Sequence[Sequence[_StoredBatch]], number: int) -> Shard:
        return corpus.write_shard(f"{task:05d}-{number:05d}", _load(corpus.folder, shards[number]))

    for task in corpus.pieces:
        shards = _cut(corpus, task)
        write_shards(corpus.log, task, len(shards), partial(write, task, shards), index, count)
