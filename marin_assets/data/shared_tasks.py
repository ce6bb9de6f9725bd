"""Tasks that several workers share, because one of their files is too large for one."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from marin_assets import storage
from marin_assets.data.readers import kind_of
from marin_assets.data.readers.parts import FilePart, cut_file
from marin_assets.data.reading import Reading
from marin_assets.data.tasks import Shard, TaskLog

_FAIR_SHARES = 1.5
"""Sharing a file costs more rounds, so it must be this much more than a worker's share of the corpus."""
_SHARDS = "shards"

Logs = Callable[[str], TaskLog]
"""The log of a task, by its number as five digits."""


def cut_large_files(
    tasks: Sequence[Mapping[str, int]], reading: Reading, workers: int, part_bytes: int, min_bytes: int
) -> dict[int, list[FilePart]]:
    """For each task that is to be shared, the parts of its last file. A large file always ends its task."""
    limit, found = max(min_bytes, _FAIR_SHARES * sum(sum(sizes.values()) for sizes in tasks) / workers), {}
    for task, sizes in enumerate(tasks):
        path, size = list(sizes.items())[-1]
        if size > limit and (parts := cut_file(path, size, kind_of(path, reading), reading, part_bytes)):
            found[task] = parts
    return found


def write_shards(logs: Logs, task: int, shards: int, write: Callable[[int], Shard], index: int, count: int) -> None:
    """Write a worker's share of a task's shards. Each gets a log of its own, which is finished if it is the last."""
    for number in range((index + task) % count, shards, count):
        if not (log := logs(f"{_SHARDS}/{task:05d}-{number:05d}")).read()[0]:
            log.write([write(number)], finished=number == shards - 1)


def collect_shards(logs: Logs) -> None:
    """Enter those shards into the logs of their tasks. If one is missing, its task is resumed from there."""
    names = storage.children(folder := logs(_SHARDS).path.removesuffix(".json"))
    for task, count in Counter(name.partition("-")[0] for name in names if name.endswith(".json")).items():
        found = storage.in_parallel(folder, TaskLog.read, [logs(f"{_SHARDS}/{task}-{n:05d}") for n in range(count)])
        states = list(itertools.takewhile(lambda state: state[0], found))
        if len(states) > len(logs(task).read()[0]):
            logs(task).write([shards[0] for shards, _ in states], finished=states[-1][1])
