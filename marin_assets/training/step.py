"""The training state, and one step of training."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from marin_assets.lm.any_model import Model, create_model, model_shapes, weight_name, with_shardings
from marin_assets.lm.loss import Scalar, cross_entropy, cross_entropy_of_logits
from marin_assets.lm.routing import Balance
from marin_assets.lm.sharding import Runtime, full_precision
from marin_assets.training.config import TrainerConfig
from marin_assets.training.optimizer import build_optimizer, learning_rate_schedule
from marin_assets.training.optimizer_config import AdamConfig


class Batch(NamedTuple):
    inputs: Int[Array, "batch seq"]
    targets: Int[Array, "batch seq"]
    segments: Int[Array, "batch seq"]
    """Attention stays among positions with the same number."""
    weights: Float[Array, "batch seq"]


class TrainState(NamedTuple):
    step: Int[Array, ""]
    model: Model
    optimizer: Any


def _trainable(model: Model) -> dict[str, Array]:
    """The weights by path. Optax gets a plain dict, because it takes a callable tree of labels for a function."""
    leaves = jax.tree.leaves_with_path(model)
    return {weight_name(path): leaf for path, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)}


def _with_weights(model: Model, weights: dict[str, Array]) -> Model:
    return jax.tree.map_with_path(lambda path, leaf: weights.get(weight_name(path), leaf), model)


def _start(config: TrainerConfig, model: Model | None = None) -> TrainState:
    if model is None:
        model = create_model(config.model, config.vocab_size, jax.random.key(config.seed))
    optimizer = build_optimizer(config.optimizer, config.num_train_steps)
    return TrainState(jnp.zeros((), jnp.int32), model, optimizer.init(_trainable(model)))


def state_shapes(config: TrainerConfig, runtime: Runtime) -> TrainState:
    """The state's shapes and shardings. Whatever an optimizer keeps for each weight is split like that weight."""
    model = model_shapes(config.model, config.vocab_size, runtime)
    state, weights = jax.eval_shape(partial(_start, config)), _trainable(model)

    def sharding(path: tuple[Any, ...], leaf: Any) -> Any:
        weight = weights.get(getattr(path[-1], "key", "")) if path else None
        return weight.sharding if weight is not None and weight.shape == leaf.shape else runtime.sharding()

    return with_shardings(state, jax.tree.map_with_path(sharding, state))._replace(model=model)


def _shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


def initial_state(config: TrainerConfig, shapes: TrainState, model: Model | None = None) -> TrainState:
    """Each device creates only its own part."""
    return jax.jit(partial(_start, config), out_shardings=_shardings(shapes), donate_argnums=0)(model)


def summed_loss(model: Model, batch: Batch, runtime: Runtime, z_loss_weight: float = 0.0) -> tuple[Scalar, Balance]:
    output, balance = model(batch.inputs, batch.segments, runtime)
    output, targets, weights = output.reshape(-1, output.shape[-1]), batch.targets.ravel(), batch.weights.ravel()
    if (head := model.output_head) is None:
        return cross_entropy_of_logits(output, targets, weights, z_loss_weight), balance
    return cross_entropy(output, head, targets, weights, z_loss_weight, runtime), balance


def loss_and_gradient(
    model: Model, batch: Batch, config: TrainerConfig, runtime: Runtime
) -> tuple[Scalar, dict[str, Array]]:
    """The mean over the whole batch's scored tokens, however they fall into microbatches."""
    batch = batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1))

    def objective(weights: dict[str, Array], part: Batch) -> tuple[Scalar, Scalar]:
        loss, balance = summed_loss(_with_weights(model, weights), part, runtime, config.z_loss_weight or 0.0)
        return loss + balance.penalty / config.batch_size + balance.load_probe, loss

    def of_part(part: Batch) -> tuple[Scalar, dict[str, Array]]:
        gradient, loss = jax.grad(objective, has_aux=True)(_trainable(model), part)
        return loss, gradient

    rows = config.rows_per_pass(runtime.platform, runtime.shards("batch"))
    if rows == config.batch_size:
        return of_part(batch)

    def split(array: Array) -> Array:
        """A microbatch takes every so-manyth row, so that no row has to move to another device."""
        return runtime.constrain(array.reshape(rows, -1, array.shape[1]).swapaxes(0, 1), "batch", None)

    def accumulate(total: Any, part: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, of_part(part)), None

    zero = jnp.zeros(()), jax.tree.map(jnp.zeros_like, _trainable(model))
    return jax.lax.scan(accumulate, zero, jax.tree.map(split, batch))[0]


_ROUTER_BIAS = "sparse.mlp.router_bias"


def train_step(
    state: TrainState, batch: Batch, config: TrainerConfig, runtime: Runtime
) -> tuple[TrainState, dict[str, Scalar]]:
    with full_precision(runtime):
        loss, gradient = loss_and_gradient(state.model, batch, config, runtime)
    metrics, weights = {"loss": loss}, _trainable(state.model)
    # The routing bias is steered by the experts' loads, which arrive in the place of its gradient.
    loads = gradient.get(_ROUTER_BIAS)
    if loads is not None:
        gradient[_ROUTER_BIAS] = jnp.zeros_like(loads)
    optimizer = build_optimizer(config.optimizer, config.num_train_steps)
    updates, optimizer_state = optimizer.update(gradient, state.optimizer, weights)
    if loads is not None:
        mean = loads.mean(axis=-1, keepdims=True)
        updates[_ROUTER_BIAS] = state.model.config.balance_rate * jnp.sign(mean - loads)  # type: ignore[union-attr]
        metrics["expert_overload"] = jnp.max(loads / mean)
    metrics["grad_norm"] = optax.tree.norm(gradient)
    if isinstance(config.optimizer, AdamConfig):
        metrics["learning_rate"] = learning_rate_schedule(config.optimizer, config.num_train_steps)(state.step)
    model = _with_weights(state.model, optax.apply_updates(weights, updates))
    return TrainState(state.step + 1, model, optimizer_state), metrics


def lower_step(config: TrainerConfig, runtime: Runtime, shapes: TrainState) -> jax.stages.Lowered:
    """From shapes alone: this allocates nothing."""
    shape = (config.batch_size, config.seq_len)
    sharding = runtime.sharding(shape, "batch", None)
    batch: list[Any] = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for dtype in ["int32"] * 3 + ["float32"]]
    step = partial(train_step, config=config, runtime=runtime)
    traced = jax.jit(step, donate_argnums=0, out_shardings=(_shardings(shapes), runtime.sharding()))
    return traced.trace(shapes, Batch(*batch)).lower(lowering_platforms=(runtime.platform.replace("gpu", "cuda"),))
