"""Tokenizing one large file on several workers, into the shards that one worker would write.

Where a shard ends depends on all tokens before it. So in a first round the tokens of each part go into a scratch file,
and in a second they are cut into shards.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from marin_assets import storage
from marin_assets.data.cache_checks import ShardNotes
from marin_assets.data.cache_files import Documents, write_cache_origins, write_shard
from marin_assets.data.cache_writer import CacheWriter, Splits
from marin_assets.data.fast_encoder import EncoderMismatch
from marin_assets.data.readers import BadRecord, bad_record, kind_of, place_of, scan_rows
from marin_assets.data.readers.parts import FilePart
from marin_assets.data.readers.records import Unreadable
from marin_assets.data.readers.rows import Origin
from marin_assets.data.shared_tasks import collect_shards, cut_large_files, write_shards
from marin_assets.data.skipped import skipped_writer
from marin_assets.data.tasks import PROGRESS_FOLDER, Shard, TaskLog, group_files, in_order
from marin_assets.data.token_cache import shard_sizes
from marin_assets.data.tokenizer import BATCH_CHARACTERS, in_batches
from marin_assets.errors import MarinError

PART_BYTES, SHARED_FROM_BYTES = 1 << 26, 1 << 29
"""A smaller file is tokenized in less time than another round takes to start."""

_LENGTH = np.dtype("<u4")
_DETAILS = 5
"""Numbers for each document: its bytes, its dropped characters, and the three of its origin."""


@dataclass(frozen=True)
class _StoredPart:
    """A file with the ids of a part's documents, then their lengths, their details, and its bad records in JSON."""

    path: str
    documents: int
    lengths_offset: int
    bad_bytes: int
    lines_before: int

    @property
    def _details_offset(self) -> int:
        return self.lengths_offset + self.documents * _LENGTH.itemsize

    def _read(self, offset: int, dtype: Any, start: int, end: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        content = storage.read_bytes(self.path, offset + start * size, offset + end * size) if end > start else b""
        if len(content) != (end - start) * size:
            raise MarinError(f"{self.path} is cut short")
        return np.frombuffer(content, dtype)

    def lengths(self) -> np.ndarray:
        return self._read(self.lengths_offset, _LENGTH, 0, self.documents).astype(np.int64)

    def bad_records(self) -> Iterator[tuple[int, int, str, str]]:
        """The file, line, cause and content of each."""
        stored = self._read(self._details_offset + self.documents * _DETAILS * 8, np.uint8, 0, self.bad_bytes)
        for file, line, cause, content in json.loads(stored.tobytes() or b"[]"):
            yield file, self.lines_before + line, cause, content

    def load(self, start: int, end: int, dtype: np.dtype) -> tuple[Documents, list[Origin]]:
        lengths = self.lengths()
        details = self._read(self._details_offset, "<i8", start * _DETAILS, end * _DETAILS).reshape(-1, _DETAILS)
        ids = self._read(0, dtype, int(lengths[:start].sum()), int(lengths[:end].sum()))
        before = self.lines_before
        origins = [(file, row + before, line and line + before) for file, row, line in details[:, 2:].tolist()]
        return Documents(ids, lengths[start:end], details[:, 0], details[:, 1]), origins


_Range = tuple[_StoredPart, int, int]
"""Some of a part's documents."""


@dataclass(frozen=True)
class SharedSplit:
    """The tasks of a split that several workers share."""

    writer: CacheWriter
    split: str
    splits: Splits
    workers: int = 1

    @cached_property
    def _tasks(self) -> list[dict[str, int]]:
        return group_files(list(self.splits[self.split]), self.writer.task_bytes)

    @cached_property
    def _parts(self) -> dict[int, list[FilePart]]:
        return cut_large_files(self._tasks, self.writer.reading, self.workers, PART_BYTES, SHARED_FROM_BYTES)

    @property
    def tasks(self) -> list[tuple[str, int]]:
        return [(self.split, task) for task in self._parts]

    def _log(self, name: str) -> TaskLog:
        return TaskLog(self.writer.folder, f"{self.split}/{name}", partial(shard_sizes, dtype=self.writer.dtype))

    def _path(self, task: int, number: int) -> str:
        return storage.join(self.writer.folder, PROGRESS_FOLDER, self.split, f"{task:05d}-part-{number:05d}")

    def tokenize(self, index: int) -> int:
        """The first round. Returns the number of tokens in this worker's parts."""
        numbered = [(task, number) for task, parts in self._parts.items() for number in range(len(parts))]
        tokens = 0
        for done, (task, number) in enumerate(own := numbered[index :: self.workers]):
            self.writer.report(done, len(own), tokens)
            try:
                tokens += (self._stored(task, number) or self._tokenize(task, number))["tokens"]
            except EncoderMismatch as text:
                self.writer.give_up_fast_encoder(text)
            if self.writer.has_diverged:
                break
        return tokens

    def _stored(self, task: int, number: int) -> dict[str, Any] | None:
        if not (storage.exists(path := self._path(task, number)) and storage.exists(f"{path}.json")):
            return None
        return index if (index := storage.read_json(f"{path}.json"))["size"] == storage.size(path) else None

    def _tokenize(self, task: int, number: int) -> dict[str, Any]:
        part, paths = self._parts[task][number], list(self._tasks[task])
        origins, bad = list[Origin](), list[tuple[int, int, str, str]]()
        # A bad record fails the step in the next round, which knows its line.
        reading = dataclasses.replace(self.writer.reading, skip_bad_records=True)

        def texts() -> Iterator[str]:
            numbered = list(enumerate(paths, start=sum(map(len, self._tasks[:task]))))
            for file, path in numbered[-1 if number else 0 :]:
                for row, line, found in scan_rows(
                    path, reading, only_text=True, part=part if path == paths[-1] else None
                ):
                    if not isinstance(found, BadRecord):
                        origins.append((file, row, line))
                        yield found[0]
                        continue
                    bad.append((file, line or row, found.cause, found.content))
                    if not self.writer.reading.skip_bad_records:
                        return

        fast, numbers = self.writer.fast_encoder, []
        # The ids are written as they come, because one row group may be many gigabytes.
        with storage.create(path := self._path(task, number)) as file, ThreadPoolExecutor(1 if fast else 2) as pool:
            batches = in_batches(texts(), BATCH_CHARACTERS * (4 if fast else 1))
            for ids, *others in in_order(pool, partial(self.writer.encode, fast=fast), batches, ahead=3):
                file.write(ids.tobytes())
                numbers.append(others)
            layout = {"documents": len(origins), "lengths_offset": (id_bytes := file.tell())}
            if numbers:
                lengths, sizes, dropped = map(np.concatenate, zip(*numbers, strict=True))
                file.write(lengths.astype(_LENGTH).tobytes())
                file.write(np.column_stack([sizes, dropped, origins]).astype("<i8").tobytes())
            layout["bad_bytes"] = file.write(json.dumps(bad).encode()) if bad else 0
            size = file.tell()
        index = {"size": size, "layout": layout, "lines": part.lines, "tokens": id_bytes // self.writer.dtype.itemsize}
        storage.write_json(f"{path}.json", index)
        return index

    def assemble(self, index: int) -> None:
        """The second round. If the fast encoder was given up, the tasks are left to the step's last worker."""
        for task in () if self.writer.has_diverged else self._parts:
            paths = [self._path(task, number) for number in range(len(self._parts[task]))]
            indexes = storage.read_in_parallel(paths[0], lambda path: storage.read_json(f"{path}.json"), paths)
            lines = [0, *itertools.accumulate(each["lines"] for each in indexes[:-1])]
            parts = [
                _StoredPart(path, **each["layout"], lines_before=before)
                for path, each, before in zip(paths, indexes, lines, strict=True)
            ]
            if not self.writer.reading.skip_bad_records:
                self._write_skipped(task, parts)
            shards = _cut(parts, self.writer)
            write = partial(self._write_shard, task, parts, shards)
            write_shards(self._log, task, len(shards), write, index, self.workers)

    def _write_skipped(self, task: int, parts: Sequence[_StoredPart]) -> None:
        paths, reading = list(names := self.splits[self.split]), self.writer.reading
        with skipped_writer(self.writer.folder, f"{self.split}/{task:05d}") as write_skipped:
            for part in parts:
                for file, line, cause, content in part.bad_records():
                    place = place_of(kind_of(paths[file], reading), line)
                    bad_record(paths[file], place, Unreadable(cause, ""), reading)  # Raises, unless it may be skipped.
                    write_skipped(names[paths[file]], BadRecord(place, cause, content))

    def _write_shard(self, task: int, parts: list[_StoredPart], shards: list[list[_Range]], number: int) -> Shard:
        if not number:  # A task counts as finished once its shards are, so its skipped records go with one of them.
            self._write_skipped(task, parts)
        loaded = [part.load(start, end, self.writer.dtype) for part, start, end in shards[number]]
        name = f"{self.split}/{task:05d}-{number:05d}"
        notes = ShardNotes(self.writer.losses.unknown_id, has_keys="validation" in self.splits)
        shard = write_shard(self.writer.folder, name, [documents for documents, _ in loaded], notes)
        write_cache_origins(self.writer.folder, name, [origin for _, origins in loaded for origin in origins])
        return shard

    def collect(self) -> None:
        """For the step's last worker, which then finds the shared tasks finished."""
        collect_shards(self._log)


def _cut(parts: Sequence[_StoredPart], writer: CacheWriter) -> list[list[_Range]]:
    """For each shard, the ranges of documents that it takes from parts. It ends with the one that fills it."""
    shards, room = list[list[_Range]](), 0
    for part in parts:
        totals, start = np.concatenate([[0], np.cumsum(part.lengths())]), 0
        while start < part.documents:
            if room <= 0:
                shards.append([])
                room = writer.shard_tokens
            end = min(int(totals.searchsorted(totals[start] + room)), part.documents)
            shards[-1].append((part, start, end))
            room, start = room - int(totals[end] - totals[start]), end
    return shards
