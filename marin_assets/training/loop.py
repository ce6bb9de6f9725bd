"""The training loop. Its state is a function of the config and the step alone, so a resumed run is exact.

With several processes, each runs this same loop, and the first writes the metrics.
"""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from marin_assets import storage
from marin_assets.errors import Interrupted, MarinError
from marin_assets.lm.any_model import Model
from marin_assets.lm.sharding import Runtime
from marin_assets.training.config import TrainerConfig
from marin_assets.training.metrics import metrics_line, reopen_metrics
from marin_assets.training.saved_states import Checkpoints, open_checkpoints
from marin_assets.training.step import Batch, TrainState, initial_state, lower_step, state_shapes

STATE_FOLDER = "state"
SAVE_SECONDS = 600

Row = dict[str, Any]
Batches = Callable[[int, list[int]], Batch]
"""Gives some rows of the batch with a number. Batch 0 is that of step 1."""


@dataclass(frozen=True, kw_only=True)
class Hooks:
    starting_weights: Callable[[Model], Model | None] = lambda shapes: None
    """Called, with the model's shapes and shardings, only if there is no state to resume."""
    more_figures: Callable[[Row, Model], Row] = lambda row, model: {}
    on_step: Callable[[Row], None] = lambda row: None
    should_stop: Callable[[], bool] = lambda: False
    """Once this is true in any process, the state is saved and `Interrupted` is raised."""


def train(config: TrainerConfig, batches: Batches, folder: str, runtime: Runtime, hooks: Hooks | None = None) -> Model:
    """Train, or go on from the state in `folder`."""
    hooks = hooks or Hooks()
    shapes = state_shapes(config, runtime)

    def load(number: int) -> tuple[Batch, float]:
        began = time.thread_time()
        return runtime.place_rows(
            (config.batch_size, config.seq_len), partial(batches, number)
        ), time.thread_time() - began

    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(
            open_checkpoints(storage.join(folder, STATE_FOLDER), config.keep_checkpoint_every)
        )
        background = stack.enter_context(ThreadPoolExecutor(1))
        compiling = background.submit(lower_step(config, runtime, shapes).compile)
        if checkpoints.latest_step is None:
            state = initial_state(config, shapes, hooks.starting_weights(shapes.model))
        else:
            state = checkpoints.restore(shapes)
        start, advance = int(state.step), compiling.result()
        is_first = jax.process_index() == 0
        log = stack.enter_context(contextlib.closing(reopen_metrics(folder, start))) if is_first else None
        loading, last_save = background.submit(load, start), time.monotonic()
        for step in range(start + 1, config.num_train_steps + 1):
            began = time.perf_counter()
            (batch, data_seconds), loading = loading.result(), background.submit(load, step)
            state, metrics = advance(state, batch)
            row: Row = {"step": step, **{name: float(value) for name, value in jax.device_get(metrics).items()}}
            row["tokens_per_second"] = round(config.batch_size * config.seq_len / (time.perf_counter() - began), 1)
            row["data_seconds"] = round(data_seconds, 6)
            _check_finite(row, step, checkpoints)
            # A step's line is written before its state is saved, so no saved step lacks its line.
            row |= hooks.more_figures(row, state.model)
            _check_finite(row, step, checkpoints)
            if log:
                log.append(metrics_line(row))
            hooks.on_step(row)
            is_overdue = config.checkpoint_every is None and time.monotonic() - last_save > SAVE_SECONDS
            is_stopping, is_overdue = _in_any_process(hooks.should_stop(), is_overdue)
            if is_stopping or is_overdue or _is_scheduled(step, config):
                _check_finite({"largest weight": float(_largest(state))}, step, checkpoints)
                if log:
                    log.flush()
                checkpoints.save(step, state)
                last_save = time.monotonic()
            if is_stopping:
                raise Interrupted(f"saved at step {step}")
    return state.model


def _is_scheduled(step: int, config: TrainerConfig) -> bool:
    periods = (config.num_train_steps, config.checkpoint_every, config.keep_checkpoint_every)
    return any(step % period == 0 for period in periods if period)


def _in_any_process(*flags: bool) -> list[bool]:
    """Saving takes every process, so they must agree on when to do it."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


@jax.jit
def _largest(state: TrainState) -> jax.Array:
    weights = [x for x in jax.tree.leaves(state.model) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.stack([jnp.where(jnp.isfinite(x), jnp.abs(x), jnp.inf).max() for x in weights]).max()


def _check_finite(figures: Row, step: int, checkpoints: Checkpoints) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            saved = checkpoints.latest_step
            kept = "No state had been saved yet." if saved is None else f"The state of step {saved} is kept."
            raise MarinError(
                f"training diverged: the {name.replace('_', ' ')} is {'NaN' if math.isnan(value) else 'infinite'} "
                f"at step {step}. {kept} Try a lower learning_rate or a longer warmup."
            )
