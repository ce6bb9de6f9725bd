"""One pass over a corpus: batches of documents in, shards of Parquet out."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow

from marin_assets import storage
from marin_assets.data.curation.documents import Batch, Decision, Document, Output
from marin_assets.data.curation.pool import mapper
from marin_assets.data.curation.shards import read_corpus, write_table
from marin_assets.data.origins import write_origins
from marin_assets.data.readers.parts import FilePart
from marin_assets.data.readers.rows import Origin
from marin_assets.data.reading import Reading
from marin_assets.data.tasks import Shard, TaskLog, group_files

BatchFunction = Callable[[Batch], Output]

TASK_BYTES = 1 << 23
BATCH_CHARACTERS, _DOCUMENT_OVERHEAD = 1 << 18, 256
_BYTES_WORTH_A_PROCESS = 1 << 16


class Piece(NamedTuple):
    """What one worker does of a task: all of it, or a run of its batches."""

    task: int
    number: int | None = None
    """Among the pieces of a task that is shared."""
    start: int = 0
    """How many of the task's documents come before it."""
    part: FilePart | None = None
    """Where in the task's last file to start reading. None is the start of the task."""
    skip: int = 0
    """The records from there that belong to the piece before."""
    records: int | None = None
    size: int = 0

    @property
    def name(self) -> str:
        return f"{self.task:05d}" if self.number is None else f"{self.task:05d}-piece-{self.number:05d}"


@dataclass(frozen=True, kw_only=True)
class Pass:
    name: str
    """Keeps its saved progress apart from that of the step's other passes."""
    folder: str
    files: Mapping[str, str]
    reading: Reading
    markup: bool = False
    cores: int = 1
    report: Callable[[int, int, int], None] = lambda files_done, files, documents: None
    task_bytes: int = TASK_BYTES
    shard_characters: int = 1 << 25
    pieces: Mapping[int, Sequence[Piece]] = field(default_factory=dict)
    """Those of each task that several workers share."""
    write_piece: Callable[[str, Iterable[Output]], Shard] | None = None
    """Stores a shard's worth of a piece's outputs under a name, if not as Parquet."""

    @cached_property
    def tasks(self) -> list[dict[str, int]]:
        return group_files(list(self.files), self.task_bytes)

    @cached_property
    def _first_files(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.tasks))]

    def assignments(self, count: int) -> list[tuple[Piece, int]]:
        """All pieces in order, each with the worker that does it."""
        pieces = (
            piece
            for number, sizes in enumerate(self.tasks)
            for piece in self.pieces.get(number, [Piece(number, size=sum(sizes.values()))])
        )
        return [(piece, position % count) for position, piece in enumerate(pieces)]

    def log(self, name: str) -> TaskLog:
        return TaskLog(self.folder, f"{self.name}/{name}", lambda shard: shard["files"])

    def run(self, prepare: Callable[[], BatchFunction], index: int = 0, count: int = 1) -> list[list[Shard]]:
        """Finish a worker's pieces, and return the shards of each. `prepare` is called only if there is work."""
        pieces = [piece for piece, owner in self.assignments(count) if owner == index]
        logs = [self.log(piece.name) for piece in pieces]
        states = storage.in_parallel(self.folder, TaskLog.read, logs)
        file_counts = [1 if piece.number else len(self.tasks[piece.task]) for piece in pieces]
        files, files_done = sum(file_counts), 0
        documents = sum(shard["documents"] for shards, _ in states for shard in shards)

        def advance(more: int) -> None:
            nonlocal documents
            documents += more
            self.report(files_done, files, documents)

        size = sum(piece.size for piece in pieces)
        processes = min(self.cores, size // _BYTES_WORTH_A_PROCESS + 1) if self.cores > 1 else None
        with contextlib.ExitStack() as stack:
            if not all(is_finished for _, is_finished in states):
                process_all = stack.enter_context(mapper(_counting(prepare()), processes))
            for piece, log, (shards, is_finished), file_count in zip(pieces, logs, states, file_counts, strict=True):
                if not is_finished:
                    outputs = process_all(self._batches(piece, shards))
                    write = self.write_piece if self.write_piece and piece.number is not None else self.write_shard
                    for first in outputs:
                        name = f"{piece.name}-{len(shards):05d}"
                        shards.append(write(name, self._one_shard(itertools.chain([first], outputs), advance)))
                        log.write(shards, finished=False)
                    log.write(shards, finished=True)
                files_done += file_count
        return [shards for shards, _ in states]

    def _batches(self, piece: Piece, done: list[Shard]) -> Iterator[Batch]:
        """A shard ends where a batch does, so the batches after it are the same with or without an interruption."""
        files = {path: self.files[path] for path in list(self.tasks[piece.task])[-1 if piece.part else 0 :]}
        first_file = self._first_files[piece.task + 1] - len(files)
        found = read_corpus(files, self.reading, markup=self.markup, first_file=first_file, part=piece.part)
        batch, size = Batch(piece.task, piece.start + sum(shard["documents"] for shard in done), [], []), 0
        end = None if piece.records is None else piece.skip + piece.records
        for item in itertools.islice(found, piece.skip + sum(shard["records"] for shard in done), end):
            if isinstance(item, Decision):
                batch.bad.append(item)
            else:
                batch.documents.append(item)
            if (size := size + weight_of(item)) >= BATCH_CHARACTERS:
                yield batch
                batch, size = Batch(piece.task, batch.start + len(batch.documents), [], []), 0
        if size:
            yield batch

    def _one_shard(self, outputs: Iterable[Output], advance: Callable[[int], None]) -> Iterator[Output]:
        weight = 0
        for output in outputs:
            advance(output.counts["documents"])
            yield output
            if (weight := weight + output.counts["weight"]) >= self.shard_characters:
                return

    def write_shard(self, name: str, outputs: Iterable[Output]) -> Shard:
        tables, origins, counts = dict[str, list[Any]](), dict[str, list[Origin]](), Counter[str]()
        for output in outputs:
            for folder, table in output.tables.items():
                tables.setdefault(folder, []).append(table)
            for folder, more in output.origins.items():
                origins.setdefault(folder, []).extend(more)
            counts.update(output.counts)
        del counts["weight"]
        files = {f"{folder}/{name}.parquet": pyarrow.concat_tables(parts) for folder, parts in tables.items()}
        sizes = {file: write_table(storage.join(self.folder, file), table) for file, table in files.items()}
        for folder, rows in origins.items():
            write_origins(self.folder, f"{folder}/{name}", rows)
        return {"files": sizes, "records": counts["records"], "documents": counts["documents"], "counts": dict(counts)}


def weight_of(item: Document | Decision) -> int:
    """What a record counts towards the end of its batch."""
    document = item.document if isinstance(item, Decision) else item
    return len(document.text) + _DOCUMENT_OVERHEAD + _size_of(document.fields)


def _size_of(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 8


def _counting(process: BatchFunction) -> BatchFunction:
    def counted(batch: Batch) -> Output:
        items: list[Document | Decision] = [*batch.documents, *batch.bad]
        output = process(batch)
        written = sum(table.nbytes for table in output.tables.values())
        output.counts.update(records=len(items), documents=len(batch.documents))
        output.counts["weight"] = max(sum(map(weight_of, items)), written)
        return output

    return counted
