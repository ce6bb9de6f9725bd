"""The training loop. Its state is a function of the config and the step alone, so a resumed run is exact.

With several processes, each runs this same loop, and the first writes the metrics. A branch whose newest state lies
before its own first step takes the steps up to there as its ancestors did.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from marin_assets.errors import Interrupted, MarinError
from marin_assets.lm.any_model import Model
from marin_assets.lm.compiler_options import compile_step
from marin_assets.training.metrics import (
    DIVERGED,
    History,
    MetricsLog,
    Row,
    history_to_resume,
    is_built_in_metric,
    with_last_evaluations,
)
from marin_assets.training.norms import norms_of_step
from marin_assets.training.processes import in_any_process, wait_for_all
from marin_assets.training.profiling import Profiler
from marin_assets.training.read_ahead import ReadAhead
from marin_assets.training.saved_states import Keeping, SavedStates, open_states
from marin_assets.training.step import Trainer, TrainState

SAVE_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Hooks:
    starting_weights: Callable[[Model], Model | None] = lambda shapes: None
    """Called, with the model's shapes and shardings, if there is no state to resume or that has only an adapter."""
    on_resume: Callable[[int], None] = lambda step: None
    """Called with the step of the newest intact state, or with 0."""
    on_start: Callable[[Model], None] = lambda model: None
    """Called before the first step that this attempt takes."""
    more_metrics: Callable[[Row, Model], Row] = lambda row, model: {}
    scored: Mapping[str, str] = field(default_factory=dict)
    """For each prefix of the evaluations among `more_metrics`, a hash of what they are scored on."""
    rescored_since_0_1: tuple[str, ...] = ()
    """Those prefixes that release 0.1, whose states have no such hashes, scored on something else in this folder."""
    on_step: Callable[[Row], None] = lambda row: None
    log: Callable[[str], None] = print
    should_stop: Callable[[], bool] = lambda: False
    """Once this is true in any process, the state is saved and `Interrupted` is raised."""


@dataclass(frozen=True)
class Phase:
    """The steps up to `until`, and after those of the phase before."""

    until: int
    shaped_like: Trainer
    """One whose states have the same arrays as those of `trainer`."""
    trainer: Callable[[], Trainer]
    """It opens data, so it is called only if a step has to be taken."""


class _Stepper:
    """A trainer's compiled steps, one for each batch size."""

    def __init__(self, trainer: Trainer, background: ThreadPoolExecutor) -> None:
        self.trainer, self.shapes, self._background = trainer, trainer.state_shapes(), background
        self.compiling: Callable[[int], Future[Any]] = functools.cache(self._compile)
        self.norms = functools.cache(lambda rows: norms_of_step(trainer.with_batch_size(rows)))

    def _compile(self, rows: int) -> Future[Any]:
        return self._background.submit(
            compile_step, self.trainer.with_batch_size(rows).lower(self.shapes), self.trainer.runtime
        )

    def loading(self, numbers: range) -> contextlib.closing[ReadAhead]:
        """The data of step `number + 1`, for each of those."""
        trainer = self.trainer
        return contextlib.closing(ReadAhead(trainer.objective, trainer.runtime, trainer.config.rows_of_step, numbers))


def train(trainer: Trainer, folder: str, hooks: Hooks | None = None, earlier: Sequence[Phase] = ()) -> Model:
    """Train, or go on from the newest intact state in `folder`. `earlier` has a branch's past, oldest first."""
    config, hooks = trainer.config, hooks or Hooks()
    phases = [*earlier, Phase(config.last_step, trainer, lambda: trainer)]
    keeping = Keeping(config.keep_checkpoint_every, earlier[-1].until if earlier else 0)

    def trainer_at(step: int) -> Trainer:
        return next(phase.shaped_like for phase in phases if step <= phase.until)

    def shapes_at(step: int) -> TrainState:
        return own.shapes if trainer_at(step) is trainer else trainer_at(step).state_shapes()

    def result(state: TrainState) -> Model:
        """On our own devices. A branch that has no step of its own may still ask for no average."""
        if not earlier or int(state.step) > keeping.branch_step:
            return state.result
        if int(state.step) == config.last_step:
            return trainer.taking_over(state, own.shapes).result
        return jax.device_put(state.result, jax.tree.map(lambda shape: shape.sharding, own.shapes.model))

    with contextlib.ExitStack() as stack:
        states = stack.enter_context(
            open_states(folder, lambda step: trainer.saved_part(shapes_at(step)), keeping, hooks.log)
        )
        own = _Stepper(trainer, background := stack.enter_context(ThreadPoolExecutor(1)))
        if config.last_step > keeping.branch_step and not config.batch_stages:
            own.compiling(config.batch_size)  # While the state is read.
        state, saved = _starting_point(trainer_at(0), shapes_at, states, hooks)
        history = history_to_resume(folder, saved, hooks.scored, hooks.rescored_since_0_1, hooks.log)
        is_unscored = saved.scored != hooks.scored or config.last_step == keeping.branch_step
        if 0 < int(state.step) == config.last_step and is_unscored:
            # No step is left to take, and the summary has the last step's evaluations.
            history = with_last_evaluations(history, lambda row: hooks.more_metrics(row, result(state)))
        hooks.on_start(result(state))
        wait_for_all("read the metrics")
        log = stack.enter_context(contextlib.closing(MetricsLog(folder, history, writes=jax.process_index() == 0)))
        profiler = stack.enter_context(contextlib.closing(Profiler(folder, config.profile_steps)))
        run = _Run(trainer, hooks, states, keeping, log, profiler, result)
        for phase in (phase for phase in phases if int(state.step) < phase.until):
            stepper = own if phase is phases[-1] else _Stepper(phase.trainer(), background)
            state = stepper.trainer.taking_over(state, stepper.shapes) if earlier else state
            with stepper.loading(range(int(state.step), phase.until)) as loading:
                state = run.take_steps(stepper, loading, state, phase.until)
    return result(state)


def _starting_point(
    first: Trainer, shapes_at: Callable[[int], TrainState], states: SavedStates, hooks: Hooks
) -> tuple[TrainState, History]:
    def base() -> Model | None:
        return hooks.starting_weights(first.base_shapes())

    resumed = states.resume()
    hooks.on_resume(states.latest_step or 0)
    if resumed is None:
        return first.initial_state(shapes_at(0), base()), History(b"", hooks.scored)
    state = first.from_saved(resumed[0], base)
    hooks.log(f"resuming from step {int(state.step)}")
    return state, resumed[1]


@dataclass
class _Run:
    trainer: Trainer
    """The run's own. Its settings for saving and for norms also hold in earlier phases."""
    hooks: Hooks
    states: SavedStates
    keeping: Keeping
    log: MetricsLog
    profiler: Profiler
    result: Callable[[TrainState], Model]
    last_save: float = field(default_factory=time.monotonic)

    def take_steps(self, stepper: _Stepper, loading: Iterator[Any], state: TrainState, until: int) -> TrainState:
        config, objective = stepper.trainer.config, stepper.trainer.objective
        norms_every = self.trainer.config.norms_every
        for step in range(int(state.step) + 1, until + 1):
            rows = config.rows_of_step(step - 1)
            advance = stepper.compiling(rows).result()
            self.profiler.before(step)
            began, norms = time.perf_counter(), {}
            data = next(loading)
            data_seconds = time.perf_counter() - began
            batch, batch_metrics = objective.prepare(step - 1, data, state.model)
            if norms_every and step % norms_every == 0:
                paused, norms = time.perf_counter(), stepper.norms(rows)(state, batch)
                began += time.perf_counter() - paused
            state, metrics = advance(state, batch, objective.constants)
            metrics = jax.device_get(metrics | batch_metrics) | norms
            row: Row = {"step": step, **{name: float(value) for name, value in metrics.items()}}
            row = {name: value for name, value in row.items() if is_built_in_metric(name) or math.isfinite(value)}
            tokens = batch_metrics.get("tokens", rows * config.seq_len)
            row["tokens_per_second"] = round(tokens / (time.perf_counter() - began), 1)
            row["data_seconds"] = round(data_seconds, 6)
            self.profiler.after(step)
            self._finish_step(row | ({"batch_size": rows} if config.batch_stages else {}), state)
        return state

    def _finish_step(self, row: Row, state: TrainState) -> None:
        config, hooks, step = self.trainer.config, self.hooks, row["step"]
        self._check_finite(row, step)
        # A step's line is written before its state is saved, so no saved step lacks its line.
        row |= hooks.more_metrics(row, self.result(state))
        self._check_finite(row, step)
        self.log.append(row)
        hooks.on_step(row)
        is_overdue = config.checkpoint_every is None and time.monotonic() - self.last_save > SAVE_SECONDS
        # Saving takes every process, so they must agree on when to do it.
        is_stopping, is_overdue = in_any_process(hooks.should_stop(), is_overdue)
        is_due = step == config.last_step or bool(config.checkpoint_every and step % config.checkpoint_every == 0)
        if is_stopping or is_overdue or is_due or step in self.keeping:
            self._check_finite({"largest weight": float(_largest(state))}, step)
            self.states.save(step, self.trainer.saved_part(state), self.log.flush())
            self.last_save = time.monotonic()
        if is_stopping:
            raise Interrupted(f"saved at step {step}")

    def _check_finite(self, metrics: Row, step: int) -> None:
        for name, value in metrics.items():
            if not math.isfinite(value):
                saved = self.states.latest_step
                kept = "No state had been saved yet." if saved is None else f"The state of step {saved} is kept."
                raise MarinError(
                    f"{DIVERGED}: the {name.replace('_', ' ')} is {'NaN' if math.isnan(value) else 'infinite'} "
                    f"at step {step}. {kept} Try a lower learning_rate or a longer warmup, "
                    "or `branch` from an earlier step."
                )


@jax.jit
def _largest(state: TrainState) -> jax.Array:
    weights = [x for x in jax.tree.leaves(state.model) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.stack([jnp.where(jnp.isfinite(x), jnp.abs(x), jnp.inf).max() for x in weights]).max()
