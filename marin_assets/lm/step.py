"""The training state, and one step of training or scoring."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from marin_assets.lm.config import TrainerConfig
from marin_assets.lm.loss import Scalar, cross_entropy
from marin_assets.lm.model import Llama
from marin_assets.lm.optimizer import build_optimizer, learning_rate_schedule

_DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16}
_CPU_MICROBATCH_TOKENS = 1024


class Batch(NamedTuple):
    inputs: Int[Array, "batch seq"]
    targets: Int[Array, "batch seq"]
    segments: Int[Array, "batch seq"]
    """Attention stays among positions with the same number."""
    weights: Float[Array, "batch seq"]


class TrainState(NamedTuple):
    step: Int[Array, ""]
    model: Llama
    optimizer: Any


def initial_state(config: TrainerConfig, vocab_size: int) -> TrainState:
    model = Llama(config.model, vocab_size, jax.random.key(config.seed))
    return TrainState(
        jnp.zeros((), jnp.int32), model, build_optimizer(config.optimizer, config.num_train_steps).init(model)
    )


def summed_loss(model: Llama, batch: Batch, precision: str, z_loss_weight: float = 0.0) -> Scalar:
    hidden = model(batch.inputs, batch.segments, _DTYPES[precision])
    tokens = hidden.reshape(-1, hidden.shape[-1])
    return cross_entropy(tokens, model.head, batch.targets.ravel(), batch.weights.ravel(), z_loss_weight)


def _default_microbatch(rows: int, length: int) -> int:
    """On a CPU, a small microbatch stays in the cache. That is faster, and keeps memory flat as the batch grows."""
    if jax.default_backend() != "cpu":
        return rows
    return max(size for size in range(1, max(_CPU_MICROBATCH_TOKENS // length, 1) + 1) if rows % size == 0)


def loss_and_gradient(model: Llama, batch: Batch, config: TrainerConfig) -> tuple[Scalar, Llama]:
    """The mean over the whole batch's scored tokens, however they fall into microbatches."""
    batch = batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1))

    def of_part(part: Batch) -> tuple[Scalar, Llama]:
        return jax.value_and_grad(summed_loss)(model, part, config.precision, config.z_loss_weight or 0.0)

    rows = config.microbatch_size or _default_microbatch(*batch.inputs.shape)
    if rows == len(batch.inputs):
        return of_part(batch)
    parts = jax.tree.map(lambda array: array.reshape(-1, rows, array.shape[1]), batch)
    zero = jnp.zeros(()), jax.tree.map(jnp.zeros_like, model)
    return jax.lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, of_part(part)), None), zero, parts)[0]


def train_step(state: TrainState, batch: Batch, config: TrainerConfig) -> tuple[TrainState, dict[str, Scalar]]:
    loss, gradient = loss_and_gradient(state.model, batch, config)
    optimizer = build_optimizer(config.optimizer, config.num_train_steps)
    updates, optimizer_state = optimizer.update(gradient, state.optimizer, state.model)
    metrics = {
        "loss": loss,
        "grad_norm": optax.tree.norm(gradient),
        "learning_rate": learning_rate_schedule(config.optimizer, config.num_train_steps)(state.step),
    }
    return TrainState(state.step + 1, optax.apply_updates(state.model, updates), optimizer_state), metrics
