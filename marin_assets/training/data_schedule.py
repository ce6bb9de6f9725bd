"""How long a run is and which rows each step takes, once the sizes of its sources are known. This imports no JAX.

A source is a token cache or a set of examples, by name. A branch takes over its parent's schedule up to its step.
"""

import bisect
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from marin_assets.data.mixture import Mixture
from marin_assets.data.step_draws import StepDraws
from marin_assets.errors import MarinError
from marin_assets.training.data_settings import RunLength
from marin_assets.training.stages import Value, spliced, start_step, start_steps

# Past about four epochs, more of the same text helps little (Muennighoff and others, 2023).
MANY_EPOCHS = 4

Weights = Mapping[str, float]


class Fork(NamedTuple):
    """Where a branch leaves its parent."""

    parent: "DataSchedule"
    step: int
    skip_steps: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class DataPlan:
    """What a run's arguments ask for. A stage's start is in steps or, below 1, a share of the run."""

    length: RunLength
    mixtures: Sequence[tuple[float, Weights]]
    batch_sizes: Sequence[tuple[float, int]]
    sizes: Mapping[str, int]
    """The rows of each source. Their order decides their permutations, so a branch's own come after its parent's."""
    seed: int
    ends_with_epoch: bool = False
    """Whether a run that counts epochs sees no row again to fill its last batch."""
    blocks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The rows in a block, for each source that is shuffled by blocks."""


@dataclass(frozen=True)
class DataSchedule:
    plan: DataPlan
    steps: int
    draws: StepDraws
    mixtures: Sequence[tuple[int, Weights]]
    """With the draw at which each starts."""
    stage_draws: Mapping[tuple[int, int], int]
    """That draw, by a stage's step and the rows before it. Skipping keeps it, so stages move up with their rows."""
    wanted_rows: float | None
    """Of a run that counts epochs."""
    fork: Fork | None = None

    @cached_property
    def _mixture(self) -> Mixture:
        sizes = self.plan.sizes
        stages = [(draw, [each.get(name, 0.0) for name in sizes]) for draw, each in self.mixtures]
        blocks = {list(sizes).index(name): block for name, block in self.plan.blocks.items()}
        return Mixture(list(sizes.values()), stages, self.plan.seed, blocks)

    def row_of_draw(self, draw: int) -> tuple[str, int]:
        """Its source, and its index there."""
        if self.fork and draw < self.draws.first_draw(self.fork.step):
            return self.fork.parent.row_of_draw(draw)
        source, index = self._mixture.draw(draw)
        return list(self.plan.sizes)[source], index

    def rows(self, number: int) -> list[tuple[str, int]]:
        """Those of step `number + 1`."""
        return list(map(self.row_of_draw, self.draws.of_step(number)))

    def indices(self, number: int) -> list[int]:
        """The same for a run that has one source at a time."""
        return [index for _, index in self.rows(number)]

    def epochs(self, steps: int | None = None) -> dict[str, float]:
        """How far each source has been read after so many steps, by default all."""
        draws = int(min(self.draws.first_draw(self.steps if steps is None else steps), self.draws.end))
        counts = zip(self.plan.sizes.items(), self._mixture.counts(draws), strict=True)
        return {name: count / max(size, 1) for (name, size), count in counts}

    def warnings(self, steps: int | None = None) -> list[str]:
        repeated = {name: epochs for name, epochs in self.epochs(steps).items() if epochs > MANY_EPOCHS}
        return [*(f"{name} is repeated {n:,.1f} times" for name, n in repeated.items()), *self.skip_warnings()]

    def skip_warnings(self) -> list[str]:
        """A branch skips places in the order of the data, where its parent may have had other rows."""
        if self.fork is None:
            return []
        first = self.draws.first_draw(self.fork.step)
        ahead, parent = [draw for gap in self.draws.skipped if gap.stop >= first for draw in gap], self.fork.parent
        is_reshuffled = bool(ahead) and self.plan.seed != parent.plan.seed
        if not is_reshuffled and all(self.row_of_draw(draw) == parent.row_of_draw(draw) for draw in ahead):
            return []
        return ["the order of the data has changed too, so rows of the skipped batches may still be trained on"]


def schedule_data(plan: DataPlan, fork: Fork | None = None) -> DataSchedule:
    if fork and max([fork.step, *fork.skip_steps]) > fork.parent.steps:
        raise MarinError(
            f"the run has {fork.parent.steps:,} steps, so there is no step {max([fork.step, *fork.skip_steps]):,}"
        )
    wanted = _wanted_rows(plan, fork)
    end = math.ceil(wanted) if wanted is not None and plan.ends_with_epoch else math.inf
    steps = plan.length.num_train_steps or _steps_to_take(wanted or 0, plan, fork)
    if fork and steps < fork.step:
        raise MarinError(f"a run's length counts from its step 0, and {steps:,} steps end before step {fork.step:,}")
    # A branch may end before a stage that it inherits would start.
    for field, stages in (("datasets", plan.mixtures), ("batch_size", plan.batch_sizes)) if not fork else ():
        start_steps(field, [start for start, _ in stages], steps)
    draws = _step_draws(plan, steps, end, fork)
    unskipped = dataclasses.replace(draws, skipped=fork.parent.draws.skipped) if fork else draws
    stage_draws, mixtures = dict(fork.parent.stage_draws if fork else {}), list[tuple[int, Weights]]()
    for start, weights in plan.mixtures:
        step = start_step(start, steps)
        draw = stage_draws.setdefault((step, draws.rows_before(step)), unskipped.first_draw(step))
        mixtures.append((draw, {name: weight for name, weight in weights.items() if weight}))
    mixtures = spliced(fork.parent.mixtures, _rising(mixtures), draws.first_draw(fork.step)) if fork else mixtures
    return DataSchedule(plan, steps, draws, mixtures, stage_draws, wanted, fork)


def schedule_examples(
    name: str, count: int, length: RunLength, batch_size: int, seed: int, fork: Fork | None = None
) -> DataSchedule:
    """For a run on one set of examples, such as pairs or prompts."""
    plan = DataPlan(
        length=length,
        mixtures=[(0, {name: 1.0})],
        batch_sizes=[(0, batch_size)],
        sizes={**(fork.parent.plan.sizes if fork else {}), name: count},
        seed=seed,
        ends_with_epoch=True,
    )
    return schedule_data(plan, fork)


def _rising(stages: Sequence[tuple[int, Value]]) -> list[tuple[int, Value]]:
    """Without a stage that a later one overtakes, as a share of a branch's new length can."""
    return [stage for n, stage in enumerate(stages) if all(stage[0] < start for start, _ in stages[n + 1 :])]


def _wanted_rows(plan: DataPlan, fork: Fork | None) -> float | None:
    """An epoch is the rows of all sources that are in use. Those that a branch adds to its parent's are of its own."""
    if (epochs := plan.length.num_train_epochs) is None:
        return None
    in_use = sum(size for name, size in plan.sizes.items() if any(each.get(name) for _, each in plan.mixtures))
    if fork and (before := fork.parent.plan.length.num_train_epochs) and fork.parent.wanted_rows != before * in_use:
        return (fork.parent.wanted_rows or 0) + (epochs - before) * in_use
    return epochs * in_use


def _steps_to_take(rows: float, plan: DataPlan, fork: Fork | None) -> int:
    def is_enough(steps: int) -> bool:
        # In units of a batch, which is how the length of released runs was rounded.
        unit = plan.batch_sizes[0][1]
        return _step_draws(plan, steps, math.inf, fork).first_draw(steps) / unit >= rows / unit

    return bisect.bisect_left(range(math.ceil(rows) + 1), True, key=is_enough)


def _step_draws(plan: DataPlan, steps: int, end: float, fork: Fork | None) -> StepDraws:
    sizes = _rising([(start_step(start, steps), size) for start, size in plan.batch_sizes])
    if fork is None:
        return StepDraws(tuple(sizes), end=end)
    before, last = fork.parent.draws, fork.step - 1
    earlier = list(before.batch_sizes)
    if fork.step and len(before.of_step(last)) < before.batch_size(last) and end != before.end:
        earlier.append((last, len(before.of_step(last))))  # The rows that it lacked are the branch's first.
    skipped = before.skipping(step - 1 for step in fork.skip_steps)
    return StepDraws(tuple(spliced(earlier, sizes, fork.step)), skipped, end)
