"""What follows a training step: its line of metrics, its evaluations and its save."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from marin_assets.errors import Interrupted, MarinError
from marin_assets.lm.any_model import Model
from marin_assets.training.activities import Activity
from marin_assets.training.hooks import Hooks
from marin_assets.training.metrics import DIVERGED, MetricsLog, Row, is_built_in_metric
from marin_assets.training.processes import in_any_host
from marin_assets.training.profiling import Profiler
from marin_assets.training.saved_states import Keeping, SavedStates
from marin_assets.training.step import Trainer, TrainState

SAVE_SECONDS = 600
SLOW_STEP_SECONDS = 5
"""Beside a slower step a round trip costs nothing, and a queued one would delay a stop past a spot machine's notice."""
SLOW_CPU_STEP_SECONDS = 0.05
"""On a CPU a queued step also takes a second set of buffers, which only the smallest steps can afford."""


class Outcome(NamedTuple):
    metrics: Row
    ready: float
    """The moment when the host had them."""
    was_missed: bool
    """Whether the step was already over when the host came to wait for it."""


def wait_for(metrics: Row, batch_metrics: Row, norms: Row) -> Outcome:
    was_missed = metrics["loss"].is_ready()
    return Outcome(jax.device_get(metrics | batch_metrics) | norms, time.perf_counter(), was_missed)


class QueuedStep(NamedTuple):
    """One that the devices have been given. Its moments are those of `time.perf_counter`."""

    step: int
    tokens: float
    outcome: Future[Outcome]
    settings: Row
    """The end of its line."""
    asked_for_data: float
    got_data: float
    norms_seconds: float


class _Votes(NamedTuple):
    """Saving takes every process, so they agree on these after each step."""

    is_stopping: bool = False
    is_overdue: bool = False
    is_slow: bool = False


@dataclass
class Recorder:
    trainer: Trainer
    """The run's own. Its settings for saving and for norms also hold in earlier phases."""
    hooks: Hooks
    states: SavedStates
    keeping: Keeping
    log: MetricsLog
    profiler: Profiler
    result: Callable[[TrainState], Model]
    _last_save: float = field(default_factory=time.monotonic)
    _last_ready: float = -math.inf
    _last_seconds: float = 0.0
    _votes: _Votes = field(default_factory=_Votes)

    def must_finish(self, step: int) -> bool:
        """Whether that step must be recorded before the next is queued. All processes get the same answer."""
        is_profile_edge = self.profiler.has(step) != self.profiler.has(step + 1)
        return any(self._votes) or self._is_save_due(step) or is_profile_edge or bool(self.hooks.evaluation_at(step))

    def record(self, queued: QueuedStep, state: TrainState | None) -> None:
        """Wait for a step. `state` is None if the next step has taken it over, and that one then saves or stops."""
        config, hooks, step, before = self.trainer.config, self.hooks, queued.step, self._votes
        # A step's line is written before its state is saved, so no saved step lacks its line.
        self.write_line(queued, state)
        slow = SLOW_CPU_STEP_SECONDS if self.trainer.runtime.platform == "cpu" else SLOW_STEP_SECONDS
        is_overdue = config.checkpoint_every is None and time.monotonic() - self._last_save > SAVE_SECONDS
        own = (before.is_stopping or hooks.should_stop(), is_overdue, self._last_seconds > slow)
        self._votes = votes = _Votes(*in_any_host(*own))
        if state is None:
            return
        if votes.is_stopping or votes.is_overdue or self._is_save_due(step):
            hooks.announce(Activity.SAVE, step)
            self._check_finite({"largest weight": float(_largest(state))}, step)
            is_last = step == self.trainer.config.last_step
            self.states.save(step, self.trainer.saved_part(state), self.log.flush(), is_last=is_last)
            self._last_save, self._votes = time.monotonic(), votes._replace(is_overdue=False)
        if votes.is_stopping:
            raise Interrupted(f"saved at step {step}")

    def write_line(self, queued: QueuedStep, state: TrainState | None) -> None:
        hooks, step, metrics = self.hooks, queued.step, queued.outcome.result().metrics
        row: Row = {"step": step, **{name: float(value) for name, value in metrics.items()}}
        row = {name: value for name, value in row.items() if is_built_in_metric(name) or math.isfinite(value)}
        row |= self._speed(queued) | queued.settings
        if self.profiler.has(step) and not self.profiler.has(step + 1):
            hooks.announce(Activity.PROFILE, step)
            self.profiler.close()
        self._check_finite(row, step)
        if evaluation := hooks.evaluation_at(step):
            hooks.announce(evaluation, step)
        row |= hooks.more_metrics(row, self.result(state) if evaluation and state else None)
        self._check_finite(row, step)
        self.log.append(row)
        hooks.on_step(row)

    def _speed(self, queued: QueuedStep) -> Row:
        """A step's time starts once the step before it has ended, and so does its wait for data."""
        outcome, began = queued.outcome.result(), max(queued.asked_for_data, self._last_ready)
        seconds = outcome.ready - began - queued.norms_seconds
        if outcome.was_missed and began == self._last_ready:  # The host saw both end at once, and knows only the sum.
            seconds = (self._last_seconds + seconds) / 2
        self._last_ready, self._last_seconds = outcome.ready, seconds
        waited = max(queued.got_data - began, 0.0)
        return {"tokens_per_second": round(queued.tokens / seconds, 1), "data_seconds": round(waited, 6)}

    def _is_save_due(self, step: int) -> bool:
        config = self.trainer.config
        is_periodic = bool(config.checkpoint_every and step % config.checkpoint_every == 0)
        return step == config.last_step or is_periodic or step in self.keeping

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
