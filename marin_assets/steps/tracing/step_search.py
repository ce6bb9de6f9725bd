"""Which steps took given rows of a source."""

import bisect
from collections.abc import Collection, Iterator, Mapping

from marin_assets.data.mixture import position_of
from marin_assets.training.data_schedule import DataSchedule


def steps_taking(schedule: DataSchedule, rows: Mapping[str, Collection[int]], last_step: int) -> list[int]:
    """Counted from 1, in order. A few rows are followed through the shuffle backwards; for many, each step is tried."""
    epochs = schedule.epochs(last_step)
    is_few = sum(len(indices) * (int(epochs[name]) + 1) for name, indices in rows.items()) < last_step
    numbers = sorted(set(_candidates(schedule, rows, last_step))) if is_few else range(last_step)
    return [n + 1 for n in numbers if any(index in rows.get(name, ()) for name, index in schedule.rows(n))]


def _candidates(schedule: DataSchedule, rows: Mapping[str, Collection[int]], end: int) -> Iterator[int]:
    """The numbers of the steps at which the source reached each row. A branch may have skipped it there."""
    start = min(schedule.fork.step, end) if schedule.fork else 0
    if schedule.fork:
        yield from _candidates(schedule.fork.parent, rows, start)
    for source, (name, size) in enumerate(schedule.plan.sizes.items()):

        def taken(steps: int, name: str = name, size: int = size) -> int:
            return round(schedule.epochs(steps)[name] * size)

        places = range(taken(start), taken(end))
        for epoch in range(places.start // size, -(-places.stop // size)) if rows.get(name) else ():
            for index in rows[name]:
                position = position_of(index, size, schedule.plan.seed, source, epoch, schedule.plan.blocks.get(name))
                if (place := epoch * size + position) in places:
                    yield bisect.bisect_right(range(end), place, lo=start, key=taken) - 1
