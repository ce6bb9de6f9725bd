"""Cutting a step's work into tasks and shards, so that it can be spread over workers, and resumed.

Input files are grouped into tasks by their sizes alone, and a task's shards depend on nothing but its own files. The
result is therefore the same however often the work was interrupted, and however many workers shared it.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, TypeVar

from marin_assets import storage

PROGRESS_FOLDER = ".progress"

Item = TypeVar("Item")
Result = TypeVar("Result")
Shard = dict[str, Any]


def group_files(paths: Sequence[str], task_bytes: int) -> list[dict[str, int]]:
    """Each task's files with their sizes. A small file counts as 16 KiB, for the cost of opening it."""
    tasks: list[dict[str, int]] = []
    total = task_bytes
    for path, size in zip(paths, storage.in_parallel(paths[0], storage.size, paths) if paths else [], strict=True):
        if total >= task_bytes:
            tasks.append({})
            total = 0
        tasks[-1][path], total = size, total + max(size, 1 << 14)
    return tasks


@dataclass(frozen=True)
class TaskLog:
    """Which shards of one task are written."""

    folder: str
    task: str
    sizes_of: Callable[[Shard], Mapping[str, int]]
    """A shard's files, and how long they must be."""

    @property
    def path(self) -> str:
        return storage.join(self.folder, PROGRESS_FOLDER, self.task + ".json")

    def read(self) -> tuple[list[Shard], bool]:
        """The shards that are still intact, and whether that is all."""

        def is_intact(shard: Shard) -> bool:
            paths = {storage.join(self.folder, name): size for name, size in self.sizes_of(shard).items()}
            return all(storage.exists(path) and storage.size(path) == size for path, size in paths.items())

        if not storage.exists(self.path):
            return [], False
        progress = storage.read_json(self.path)
        intact = list(itertools.takewhile(is_intact, progress["shards"]))
        return intact, progress["finished"] and intact == progress["shards"]

    def write(self, shards: list[Shard], *, finished: bool) -> None:
        storage.write_json(self.path, {"shards": shards, "finished": finished})


def in_order(pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    """Unlike an executor's `map`, this takes only a few items ahead of the one that it waits for."""
    pending: collections.deque[Future[Result]] = collections.deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
