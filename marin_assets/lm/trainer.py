"""The training loop. Its state is a function of the config and the step alone, so a resumed run is exact."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from marin_assets import storage
from marin_assets.errors import Interrupted, MarinError
from marin_assets.lm.checkpoints import Checkpoints, open_checkpoints
from marin_assets.lm.config import TrainerConfig
from marin_assets.lm.metrics import append_metrics
from marin_assets.lm.model import Llama
from marin_assets.lm.step import Batch, TrainState, initial_state, train_step

STATE_FOLDER = "state"
SAVE_SECONDS = 600


def train(
    config: TrainerConfig,
    vocab_size: int,
    batches: Callable[[int], Batch],
    folder: str,
    *,
    checkpoint_every: int | None = None,
    evaluate: Callable[[Llama], dict[str, float]] = lambda model: {},
    on_step: Callable[[dict[str, Any]], None] = lambda row: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Llama:
    """Train, or go on from the state in `folder`. `batches(0)` is the batch of step 1.

    The state is saved every `checkpoint_every` steps, or else every ten minutes. Once `should_stop` says so, it is
    saved and `Interrupted` is raised.
    """
    advance = jax.jit(partial(train_step, config=config), donate_argnums=0)
    with open_checkpoints(storage.join(folder, STATE_FOLDER)) as checkpoints:
        state = _starting_state(config, vocab_size, checkpoints)
        start = int(state.step)
        batch = batches(start)
        last_save = time.monotonic()
        with append_metrics(folder, after_step=start) as append:
            for step in range(start + 1, config.num_train_steps + 1):
                began = time.perf_counter()
                state, metrics = advance(state, batch)
                batch = batches(step)  # The step is running meanwhile.
                row = {"step": step, **{name: float(value) for name, value in jax.device_get(metrics).items()}}
                row["tokens_per_second"] = round(config.batch_size * config.seq_len / (time.perf_counter() - began), 1)
                is_last = step == config.num_train_steps
                # A step's line is written before its state is saved, so no saved step lacks its line.
                row |= evaluate(state.model) if is_last and math.isfinite(row["loss"]) else {}
                _check_finite(row, step, checkpoints)
                append(row)
                on_step(row)
                stopping = should_stop()
                is_due = (
                    step % checkpoint_every == 0 if checkpoint_every else time.monotonic() - last_save > SAVE_SECONDS
                )
                if is_last or is_due or stopping:
                    _check_finite({"largest weight": float(_largest(state.model))}, step, checkpoints)
                    checkpoints.save(step, state)
                    last_save = time.monotonic()
                if stopping:
                    raise Interrupted(f"saved at step {step}")
    return state.model


def _starting_state(config: TrainerConfig, vocab_size: int, checkpoints: Checkpoints) -> TrainState:
    create = partial(initial_state, config, vocab_size)
    if checkpoints.latest_step is None:
        return jax.jit(create)()
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), jax.eval_shape(create))
    return checkpoints.restore(shapes)


@jax.jit
def _largest(model: Llama) -> jax.Array:
    return jnp.stack([jnp.where(jnp.isfinite(x), jnp.abs(x), jnp.inf).max() for x in jax.tree.leaves(model)]).max()


def _check_finite(figures: dict[str, Any], step: int, checkpoints: Checkpoints) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            saved = checkpoints.latest_step
            kept = "No state had been saved yet." if saved is None else f"The state of step {saved} is kept."
            raise MarinError(
                f"training diverged: the {name.replace('_', ' ')} is {'NaN' if math.isnan(value) else 'infinite'} "
                f"at step {step}. {kept} Try a lower learning_rate or a longer warmup."
            )
