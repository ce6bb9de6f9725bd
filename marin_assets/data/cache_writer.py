"""Writing a token cache, shard by shard, so that an interrupted run keeps its finished shards."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from marin_assets import storage
from marin_assets.data.cache_checks import ShardNotes
from marin_assets.data.cache_files import (
    SHARD_TOKENS,
    Documents,
    finalize_cache,
    id_type,
    write_cache_origins,
    write_shard,
)
from marin_assets.data.fast_encoder import EncoderMismatch, FastEncoder
from marin_assets.data.lost_text import LossCounter
from marin_assets.data.markup import MarkupTokenizer
from marin_assets.data.readers.rows import Origin
from marin_assets.data.reading import Reading
from marin_assets.data.skipped import describe_first_skipped, read_texts
from marin_assets.data.tasks import PROGRESS_FOLDER, Shard, TaskLog, group_files, in_order
from marin_assets.data.token_cache import shard_sizes
from marin_assets.data.tokenizer import BATCH_CHARACTERS, Tokenizer, in_batches
from marin_assets.errors import MarinError

Splits = Mapping[str, Mapping[str, str]]
"""For each split, its files' paths with their names."""

# Below this, loading the fast encoder takes longer than it saves.
FAST_FROM_BYTES = 2 << 20
TASK_BYTES = 1 << 26


@dataclass(frozen=True)
class CacheWriter:
    folder: str
    tokenizer: Tokenizer
    reading: Reading = field(default_factory=Reading)
    report: Callable[[int, int, int], None] = lambda files_done, files, tokens: None
    shard_tokens: int = SHARD_TOKENS
    task_bytes: int = TASK_BYTES
    left_out: Collection[tuple[str, int]] = ()
    """The split and number of each task that several workers share."""

    @property
    def dtype(self) -> np.dtype:
        return id_type(self.tokenizer)

    @cached_property
    def fast_encoder(self) -> FastEncoder | None:
        return None if isinstance(self.tokenizer, MarkupTokenizer) else FastEncoder.of(self.tokenizer)

    @cached_property
    def losses(self) -> LossCounter:
        return LossCounter(self.tokenizer)

    @property
    def has_diverged(self) -> bool:
        return storage.exists(storage.join(self.folder, PROGRESS_FOLDER, "diverged"))

    def give_up_fast_encoder(self, text: EncoderMismatch) -> None:
        print(f"the fast encoder differs from the tokenizer on {str(text)!r}; starting again without it")
        storage.write_bytes(storage.join(self.folder, PROGRESS_FOLDER, "diverged"), b"")

    def encode(self, texts: list[str], fast: FastEncoder | None) -> Documents:
        ids, lengths = self.tokenizer.encode_documents(texts, fast.encode_pieces if fast else None)
        sizes = [len(text) if text.isascii() else len(text.encode()) for text in texts]
        return Documents(ids.astype(self.dtype), lengths, np.array(sizes), self.losses.dropped_characters(texts))

    def write_share(self, splits: Splits, index: int = 0, count: int = 1) -> dict[str, list[Shard]]:
        """Tokenize every `count`th task, and return its shards by split.

        If the fast encoder gives a wrong id, nothing that it wrote is used, by this worker or by any other.
        """
        if not self.has_diverged:
            try:
                return self._write_tasks(splits, index, count, allow_fast=True)
            except EncoderMismatch as text:
                self.give_up_fast_encoder(text)
        return self._write_tasks(splits, index, count, allow_fast=False)

    def write(self, splits: Splits) -> dict[str, Any]:
        """Tokenize what is left of each split's files, and return the manifest."""
        manifest = self.finish(splits, self.write_share(splits))
        storage.remove(storage.join(self.folder, PROGRESS_FOLDER))
        return manifest

    def finish(self, splits: Splits, shards: dict[str, list[Shard]]) -> dict[str, Any]:
        for split, files in splits.items():
            if not any(shard["bytes"] for shard in shards[split]):
                others = f" and {len(files) - 1} more files" if len(files) > 1 else ""
                first, skipped = next(iter(files)), describe_first_skipped(self.folder)
                raise MarinError(f"there is no text in {first}{others}, so the {split} split would be empty{skipped}")
        return finalize_cache(self.folder, self.tokenizer, shards)

    def _write_tasks(self, splits: Splits, index: int, count: int, *, allow_fast: bool) -> dict[str, list[Shard]]:
        tasks = [
            (split, *numbered)
            for split, files in splits.items()
            for numbered in enumerate(group_files(list(files), self.task_bytes))
            if (split, numbered[0]) not in self.left_out
        ][index::count]
        is_large = sum(sum(sizes.values()) for *_, sizes in tasks) >= FAST_FROM_BYTES
        files, files_done, tokens = sum(len(sizes) for *_, sizes in tasks), 0, 0
        shards: dict[str, list[Shard]] = {split: [] for split in splits}
        file_numbers = {split: {path: n for n, path in enumerate(paths)} for split, paths in splits.items()}
        notes = ShardNotes(self.losses.unknown_id, has_keys="validation" in splits)

        def advance(more: int) -> None:
            nonlocal tokens
            tokens += more
            self.report(files_done, files, tokens)

        for split, number, sizes in tasks:
            task = f"{split}/{number:05d}"
            log = TaskLog(self.folder, task if allow_fast else f"again/{task}", partial(shard_sizes, dtype=self.dtype))
            done, is_finished = log.read()
            advance(sum(shard["tokens"] for shard in done))
            if not is_finished:
                named = {path: splits[split][path] for path in sizes}
                fast = self.fast_encoder if allow_fast and is_large else None
                first_file = file_numbers[split][next(iter(sizes))]
                self._finish_task(task, named, first_file, log, done, fast, notes, advance)
            shards[split] += done
            files_done += len(sizes)
        return shards

    def _finish_task(
        self,
        task: str,
        files: Mapping[str, str],
        first_file: int,
        log: TaskLog,
        shards: list[Shard],
        fast: FastEncoder | None,
        notes: ShardNotes,
        advance: Callable[[int], None],
    ) -> None:
        encode = partial(self.encode, fast=fast)
        origins = collections.deque[Origin]()  # Of the documents that are read and not yet in a shard.
        texts = read_texts(files, self.reading, self.folder, task, origins.append, first_file)
        # Both libraries use all cores and release the GIL, so the next batch is read meanwhile.
        with ThreadPoolExecutor(1 if fast else 2) as pool, contextlib.closing(texts):
            for _ in itertools.islice(texts, sum(shard["documents"] for shard in shards)):
                origins.popleft()
            batches = in_order(pool, encode, in_batches(texts, BATCH_CHARACTERS * (4 if fast else 1)), ahead=3)
            for parts in self._fill_shards(batches, advance):
                shards.append(shard := write_shard(self.folder, f"{task}-{len(shards):05d}", parts, notes))
                write_cache_origins(self.folder, shard["name"], [origins.popleft() for _ in range(shard["documents"])])
                log.write(shards, finished=False)
        log.write(shards, finished=True)

    def _fill_shards(self, batches: Iterator[Documents], advance: Callable[[int], None]) -> Iterator[list[Documents]]:
        parts, room = list[Documents](), self.shard_tokens
        for ids, lengths, sizes, dropped in batches:
            advance(len(ids))
            while len(ids) >= room:
                ends = np.cumsum(lengths)
                count = int(np.searchsorted(ends, room)) + 1
                yield [*parts, Documents(ids[: ends[count - 1]], lengths[:count], sizes[:count], dropped[:count])]
                ids, lengths, sizes, dropped = ids[ends[count - 1] :], lengths[count:], sizes[count:], dropped[count:]
                parts, room = [], self.shard_tokens
            if len(ids):
                parts.append(Documents(ids, lengths, sizes, dropped))
                room -= len(ids)
        if parts:
            yield parts
