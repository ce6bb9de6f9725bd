"""Tokenizing one large file on several workers, into the shards that one worker would write.

Where a shard ends depends on all tokens before it. So in a first round the tokens of each part go into a scratch file,
and in a second they are cut into shards.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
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
    """A file with the lengths of a part's documents, then their details, then their ids."""

    path: str
    documents: int
    lines_before: int

    def _read(self, offset: int, dtype: Any, start: int, end: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        content = storage.read_bytes(self.path, offset + start * size, offset + end * size) if end > start else b""
        if len(content) != (end - start) * size:
            raise MarinError(f"{self.path} is cut short")
        return np.frombuffer(content, dtype)

    def lengths(self) -> np.ndarray:
        return self._read(0, _LENGTH, 0, self.documents).astype(np.int64)

    def load(self, start: int, end: int, dtype: np.dtype) -> tuple[Documents, list[Origin]]:
        lengths, offset = self.lengths(), self.documents * _LENGTH.itemsize
        details = self._read(offset, "<i8", start * _DETAILS, end * _DETAILS).reshape(-1, _DETAILS)
        offset += self.documents * _DETAILS * 8
        ids = self._read(offset, dtype, int(lengths[:start].sum()), int(lengths[:end].sum()))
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

        fast = self.writer.fast_encoder
        with ThreadPoolExecutor(1 if fast else 2) as pool:
            batches = in_batches(texts(), BATCH_CHARACTERS * (4 if fast else 1))
            encoded = list(in_order(pool, partial(self.writer.encode, fast=fast), batches, ahead=3))
        with storage.create(path := self._path(task, number)) as file:
            if encoded:
                ids, lengths, sizes, dropped = map(np.concatenate, zip(*encoded, strict=True))
                for array in (lengths.astype(_LENGTH), np.column_stack([sizes, dropped, origins]).astype("<i8"), ids):
                    file.write(array.tobytes())
            index = {"size": file.tell(), "documents": len(origins), "lines": part.lines, "bad": bad}
        storage.write_json(f"{path}.json", index := index | {"tokens": sum(len(each.ids) for each in encoded)})
        return index

    def assemble(self, index: int) -> None:
        """The second round. If the fast encoder was given up, the tasks are left to the step's last worker."""
        for task in () if self.writer.has_diverged else self._parts:
            paths = [self._path(task, number) for number in range(len(self._parts[task]))]
            indexes = storage.read_in_parallel(paths[0], lambda path: storage.read_json(f"{path}.json"), paths)
            lines = [0, *itertools.accumulate(each["lines"] for each in indexes[:-1])]
            write_skipped = partial(self._write_skipped, task, indexes, lines)
            if not self.writer.reading.skip_bad_records:
                write_skipped()
            shards = _cut(list(map(_StoredPart, paths, (each["documents"] for each in indexes), lines)), self.writer)
            write = partial(self._write_shard, task, shards, write_skipped)
            write_shards(self._log, task, len(shards), write, index, self.workers)

    def _write_skipped(self, task: int, indexes: Sequence[dict[str, Any]], lines: Sequence[int]) -> None:
        paths, reading = list(names := self.splits[self.split]), self.writer.reading
        with skipped_writer(self.writer.folder, f"{self.split}/{task:05d}") as write_skipped:
            for index, before in zip(indexes, lines, strict=True):
                for file, line, cause, content in index["bad"]:
                    place = place_of(kind_of(paths[file], reading), before + line)
                    bad_record(paths[file], place, Unreadable(cause, ""), reading)  # Raises, unless it may be skipped.
                    write_skipped(names[paths[file]], BadRecord(place, cause, content))

    def _write_shard(
        self, task: int, shards: Sequence[list[_Range]], write_skipped: Callable[[], None], number: int
    ) -> Shard:
        if not number:  # A task counts as finished once its shards are, so its skipped records go with one of them.
            write_skipped()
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
