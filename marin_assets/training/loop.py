"""The training loop. Its state is a function of the config and the step alone, so a resumed run is exact.

With several processes, each runs this same loop, and the first writes the metrics. A branch whose newest state lies
before its own first step takes the steps up to there as its ancestors did.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

from marin_assets.lm.any_model import Model
from marin_assets.lm.compiler_options import compile_step
from marin_assets.storage.daemon_pool import DaemonPool
from marin_assets.training.activities import Activity
from marin_assets.training.hooks import Hooks
from marin_assets.training.metrics import (
    History,
    MetricsLog,
    history_to_resume,
    with_last_evaluations,
)
from marin_assets.training.norms import norms_of_step
from marin_assets.training.processes import wait_for_all
from marin_assets.training.profiling import Profiler
from marin_assets.training.read_ahead import ReadAhead
from marin_assets.training.recording import QueuedStep, Recorder, wait_for
from marin_assets.training.saved_states import Keeping, SavedStates, open_states
from marin_assets.training.step import Trainer, TrainState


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
        own = _Stepper(trainer, background := stack.enter_context(ThreadPoolExecutor(1)))
        states = stack.enter_context(
            open_states(folder, lambda step: trainer.saved_part(shapes_at(step)), keeping, hooks.log)
        )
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
        recorder = Recorder(trainer, hooks, states, keeping, log, profiler, result)
        stack.enter_context(_saving_after_an_error(states, hooks))
        for phase in (phase for phase in phases if int(state.step) < phase.until):
            stepper = own if phase is phases[-1] else _Stepper(phase.trainer(), background)
            state = stepper.trainer.taking_over(state, stepper.shapes) if earlier else state
            state = _take_steps(stepper, recorder, state, range(int(state.step) + 1, phase.until + 1))
        hooks.announce(Activity.EXPORT, config.last_step)
    return result(state)


@contextlib.contextmanager
def _saving_after_an_error(states: SavedStates, hooks: Hooks) -> Iterator[None]:
    """An error is reported once the last save is written. That wait must not pass for a step that hangs."""
    try:
        yield
    except Exception:
        if states.latest_step:
            hooks.announce(Activity.SAVE, states.latest_step)
        raise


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


def _take_steps(stepper: _Stepper, recorder: Recorder, state: TrainState, steps: range) -> TrainState:
    """A step is queued before the host waits for the one before it, unless something needs the state between them."""
    config, objective = stepper.trainer.config, stepper.trainer.objective
    norms_every, announce = recorder.trainer.config.norms_every, recorder.hooks.announce

    def has_norms(step: int) -> bool:
        return bool(norms_every and step % norms_every == 0)

    def is_new_size(step: int) -> bool:
        return step == steps[0] or config.rows_of_step(step - 1) != config.rows_of_step(step - 2)

    def queue(step: int, state: TrainState) -> tuple[TrainState, QueuedStep]:
        rows = config.rows_of_step(step - 1)
        if is_new_size(step):
            announce(Activity.COMPILATION, step)
        advance = stepper.compiling(rows).result()
        recorder.profiler.before(step)
        if running is None:  # Otherwise that one keeps its deadline until it is over.
            announce(Activity.SAMPLING if objective.samples else Activity.STEP, step)
        asked, data, got = time.perf_counter(), next(loading), time.perf_counter()
        batch, batch_metrics = objective.prepare(step - 1, data, state.model)
        norms, norms_seconds = {}, 0.0
        if has_norms(step):
            announce(Activity.NORMS, step)
            paused, norms = time.perf_counter(), stepper.norms(rows)(state, batch)
            norms_seconds = time.perf_counter() - paused
        if objective.samples or has_norms(step):
            announce(Activity.STEP, step)
        state, metrics = advance(state, batch, objective.constants)
        # On a thread of its own, so that the step's end is timed even if the host is then busy with the next.
        outcome = waiter.submit(wait_for, metrics, batch_metrics, norms)
        tokens = batch_metrics.get("tokens", rows * config.seq_len)
        settings = {"batch_size": rows} if config.batch_stages else {}
        return state, QueuedStep(step, tokens, outcome, settings, asked, got, norms_seconds)

    def may_follow_at_once(step: int) -> bool:
        """The first step of a size shows how slow those are. Slow work on the host must not hold back a line."""
        if step == steps[-1] or is_new_size(step) or recorder.must_finish(step):
            return False
        return not (objective.samples or has_norms(step + 1) or is_new_size(step + 1))

    running: QueuedStep | None = None
    with (
        stepper.loading(range(steps.start - 1, steps.stop - 1)) as loading,
        contextlib.closing(DaemonPool(1)) as waiter,
    ):
        for step in steps:
            try:
                state, queued = queue(step, state)
            except Exception:
                if running:  # It has been taken, and if it diverged, that is the error to report.
                    recorder.write_line(running, None)
                raise
            if running:
                recorder.record(running, None)
                announce(Activity.STEP, step)
            running = queued if may_follow_at_once(step) else None
            if running is None:
                recorder.record(queued, state)
    return state
