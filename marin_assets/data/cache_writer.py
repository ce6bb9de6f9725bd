"""Writing a token cache, shard by shard, so that an interrupted run keeps its finished shards.

Input files are grouped into tasks by their sizes alone, and a task's shards depend on nothing but its own files. The
result is therefore the same however often the work was interrupted, and however many workers shared it.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marin_assets import storage
from marin_assets.data.readers import read_documents
from marin_assets.data.token_cache import FORMAT, INDEX_TYPE, MANIFEST_FILE, shard_sizes
from marin_assets.data.tokenizer import Tokenizer, in_batches
from marin_assets.errors import MarinError

_PROGRESS_FOLDER = ".progress"


@dataclass(frozen=True)
class CacheWriter:
    folder: str
    tokenizer: Tokenizer
    text_key: str = "text"
    sample_count: int | None = None
    report: Callable[[int, int, int], None] = lambda files_done, files, tokens: None
    shard_tokens: int = 1 << 24
    task_bytes: int = 1 << 26

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.tokenizer.vocab_size <= 1 << 16 else "<u4")

    def write_share(self, splits: Mapping[str, Sequence[str]], index: int = 0, count: int = 1) -> dict[str, list[Any]]:
        """Tokenize every `count`th task, and return its shards by split."""
        tasks = [(split, *numbered) for split, paths in splits.items() for numbered in enumerate(self._tasks(paths))]
        tasks = tasks[index::count]
        files, files_done, tokens = sum(len(paths) for *_, paths in tasks), 0, 0
        shards: dict[str, list[dict[str, Any]]] = {split: [] for split in splits}

        def advance(more: int) -> None:
            nonlocal tokens
            tokens += more
            self.report(files_done, files, tokens)

        for split, number, paths in tasks:
            shards[split] += self._write_task(f"{split}/{number:05d}", paths, advance)
            files_done += len(paths)
        return shards

    def write(self, splits: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        """Tokenize what is left of each split's files, and return the manifest."""
        shards = self.write_share(splits)
        for split, paths in splits.items():
            if not any(shard["bytes"] for shard in shards[split]):
                others = f" and {len(paths) - 1} more files" if len(paths) > 1 else ""
                raise MarinError(f"there is no text in {paths[0]}{others}, so the {split} split would be empty")
        manifest = {
            "format": FORMAT,
            "dtype": self.dtype.str,
            "vocab_size": self.tokenizer.vocab_size,
            "bos_id": self.tokenizer.bos_id,
            "eos_id": self.tokenizer.eos_id,
            "tokenizer": self.tokenizer.identity,
            "splits": shards,
        }
        self.tokenizer.save(storage.join(self.folder, "tokenizer"))
        storage.write_json(storage.join(self.folder, MANIFEST_FILE), manifest)
        storage.remove(storage.join(self.folder, _PROGRESS_FOLDER))
        return manifest

    def _tasks(self, paths: Sequence[str]) -> Iterator[list[str]]:
        task, size = [], 0
        for path, file_size in zip(paths, storage.in_parallel(self.folder, storage.size, paths), strict=True):
            task.append(path)
            size += file_size
            if size >= self.task_bytes:
                yield task
                task, size = [], 0
        if task:
            yield task

    def _write_task(self, task: str, paths: list[str], advance: Callable[[int], None]) -> list[dict[str, Any]]:
        progress_file = storage.join(self.folder, _PROGRESS_FOLDER, task + ".json")
        shards, finished = self._finished_shards(progress_file)
        advance(sum(shard["tokens"] for shard in shards))
        if finished:
            return shards
        texts = (text for path in paths for text in read_documents(path, self.text_key, self.sample_count))
        remaining = itertools.islice(texts, sum(shard["documents"] for shard in shards), None)
        for documents, text_bytes in self._fill_shards(remaining, advance):
            shards.append(self._write_shard(f"{task}-{len(shards):05d}", documents, text_bytes))
            storage.write_json(progress_file, {"shards": shards, "finished": False})
        storage.write_json(progress_file, {"shards": shards, "finished": True})
        return shards

    def _finished_shards(self, progress_file: str) -> tuple[list[dict[str, Any]], bool]:
        def is_intact(shard: dict[str, Any]) -> bool:
            paths = {storage.join(self.folder, name): size for name, size in shard_sizes(shard, self.dtype).items()}
            return all(storage.exists(path) and storage.size(path) == size for path, size in paths.items())

        if not storage.exists(progress_file):
            return [], False
        progress = storage.read_json(progress_file)
        intact = list(itertools.takewhile(is_intact, progress["shards"]))
        return intact, progress["finished"] and intact == progress["shards"]

    def _fill_shards(
        self, texts: Iterator[str], advance: Callable[[int], None]
    ) -> Iterator[tuple[list[np.ndarray], list[int]]]:
        documents, text_bytes, tokens = [], [], 0
        for batch in in_batches(texts):
            encoded = self.tokenizer.encode_documents(batch)
            advance(sum(map(len, encoded)))
            for text, ids in zip(batch, encoded, strict=True):
                documents.append(ids)
                text_bytes.append(len(text.encode()))
                tokens += len(ids)
                if tokens >= self.shard_tokens:
                    yield documents, text_bytes
                    documents, text_bytes, tokens = [], [], 0
        if documents:
            yield documents, text_bytes

    def _write_shard(self, name: str, documents: list[np.ndarray], text_bytes: list[int]) -> dict[str, Any]:
        index = np.empty(len(documents), INDEX_TYPE)
        index["token_end"], index["byte_end"] = np.cumsum([len(ids) for ids in documents]), np.cumsum(text_bytes)
        tokens = np.concatenate(documents, dtype=self.dtype, casting="unsafe")
        storage.write_bytes(storage.join(self.folder, name + ".tokens"), tokens.tobytes())
        storage.write_bytes(storage.join(self.folder, name + ".index"), index.tobytes())
        return {"name": name, "documents": len(documents), "tokens": len(tokens), "bytes": sum(text_bytes)}
