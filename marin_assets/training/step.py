"""The training state, and one step of training for any objective."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from marin_assets.lm.any_model import Model, create_model, model_shapes, weights_of, with_shardings, with_weights
from marin_assets.lm.auxiliary import no_auxiliary
from marin_assets.lm.lora import Adapter
from marin_assets.lm.loss import Scalar
from marin_assets.lm.model import Transformer
from marin_assets.lm.narrow import narrowed
from marin_assets.lm.sharding import Runtime, full_precision
from marin_assets.training.config import TrainerConfig
from marin_assets.training.moving_average import MovingAverage
from marin_assets.training.muon import Shardings
from marin_assets.training.objective import Loss, Objective
from marin_assets.training.optimizer import build_optimizer, learning_rate_schedule
from marin_assets.training.optimizer_config import AdamConfig


class TrainState(NamedTuple):
    step: Int[Array, ""]
    model: Model
    optimizer: Any
    average: MovingAverage | None = None

    @property
    def result(self) -> Model:
        """The model that is evaluated and exported."""
        return self.model if self.average is None else self.average.applied_to(self.model)


class Update(NamedTuple):
    gradient: dict[str, Array]
    changes: dict[str, Array]
    """What is added to each trained weight."""
    optimizer: Any
    metrics: dict[str, Scalar]


def _shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


@dataclass(frozen=True)
class Trainer:
    config: TrainerConfig
    objective: Objective
    runtime: Runtime
    narrow: frozenset[str] = frozenset()
    """The paths of the weights under an adapter that are held in bf16."""

    @property
    def microbatch_rows(self) -> int:
        return self.config.microbatch_rows(self.runtime.platform, self.runtime.shards("batch"), self.runtime.kernels)

    def trained_weights(self, model: Model) -> dict[str, Array]:
        """By path. Optax gets a plain dict, because it takes a callable tree of labels for a function."""
        weights = weights_of(model)
        if self.config.lora:
            return {path: weight for path, weight in weights.items() if path.startswith("adapter.")}
        return {path: weights[path] for path in self.objective.trained(list(weights))}

    def _start(self, model: Model | None = None) -> TrainState:
        config = self.config
        if model is None:
            model = create_model(config.model, config.vocab_size, jax.random.key(config.seed))
        if config.lora and isinstance(model, Transformer):
            key = jax.random.key(config.seed)
            adapter = Adapter.create(model.config, config.lora, model.token_tables, config.adapted_tokens, key)
            model = model.with_adapter(adapter)
        return TrainState(jnp.zeros((), jnp.int32), model, *self._accumulators(model))

    def _accumulators(self, model: Model) -> tuple[Any, MovingAverage | None]:
        config, weights = self.config, self.trained_weights(model)
        average = MovingAverage.empty(weights) if config.ema_decay else None
        return build_optimizer(config.optimizer, config.num_train_steps).init(weights), average

    def with_batch_size(self, rows: int) -> "Trainer":
        """For the steps of one stage."""
        return dataclasses.replace(self, config=dataclasses.replace(self.config, batch_size=rows, batch_stages=()))

    def state_shapes(self) -> TrainState:
        """With their shardings. Whatever an optimizer keeps for each weight is split like that weight."""
        state = jax.eval_shape(lambda: self._start())
        shardings = self.runtime.weight_shardings(state.model, by_name=isinstance(state.model, Transformer))
        weights = weights_of(model := narrowed(with_shardings(state.model, shardings), self.narrow))

        def sharding(path: tuple[Any, ...], leaf: Any) -> Any:
            weight = weights.get(getattr(path[-1], "key", "")) if path else None
            return weight.sharding if weight is not None and weight.shape == leaf.shape else self.runtime.sharding()

        return with_shardings(state, jax.tree.map_with_path(sharding, state))._replace(model=model)

    def base_shapes(self) -> Model:
        """Of the model that the run starts from, without an adapter."""
        return narrowed(model_shapes(self.config.model, self.config.vocab_size, self.runtime), self.narrow)

    def saved_part(self, state: TrainState) -> Any:
        """The weights under an adapter never change, so a run that resumes reads them from where they came."""
        adapter = getattr(state.model, "adapter", None)
        return state._replace(model=adapter) if adapter else state

    def from_saved(self, saved: Any, base: Callable[[], Any]) -> TrainState:
        return saved._replace(model=base().with_adapter(saved.model)) if self.config.lora else saved

    def initial_state(self, shapes: TrainState, model: Model | None = None) -> TrainState:
        """Each device creates only its own part."""
        return jax.jit(lambda model: self._start(model), out_shardings=_shardings(shapes), donate_argnums=0)(model)

    def taking_over(self, state: TrainState, shapes: TrainState) -> TrainState:
        """Another trainer's state as our own. What that one did not keep, as for a frozen weight, starts afresh."""
        model = jax.device_put(state.model, _shardings(shapes.model))
        if state.average and shapes.average and state.average.weights.keys() != shapes.average.weights.keys():
            state = state._replace(average=None)  # All weights of an average must cover the same steps.
        known = dict(jax.tree.leaves_with_path(state))
        if list(known) != [path for path, _ in jax.tree.leaves_with_path(shapes)]:
            fresh = jax.jit(self._accumulators, out_shardings=_shardings((shapes.optimizer, shapes.average)))(model)
            state = jax.tree.map_with_path(known.get, TrainState(state.step, model, *fresh))
        return jax.device_put(state._replace(model=model), _shardings(shapes))

    def loss_and_gradient(self, model: Model, batch: Any, constants: Any) -> tuple[Loss, dict[str, Array]]:
        """The weighted mean over the whole batch, however its weights fall into microbatches."""
        config, runtime = self.config, self.runtime
        whole = batch, batch.weights / jnp.maximum(batch.weights.sum(), 1)

        def total_loss(weights: dict[str, Array], part: tuple[Any, Array]) -> tuple[Scalar, Loss]:
            loss = self.objective.loss(with_weights(model, weights), *part, constants, runtime)
            if config.is_post_training:  # Its rows have padding, which would count toward the experts' loads.
                loss = loss._replace(auxiliary=no_auxiliary())
            return loss.value + loss.auxiliary.loss / config.batch_size, loss

        @jax.jit
        def of_part(part: tuple[Any, Array]) -> tuple[Loss, dict[str, Array]]:
            return jax.grad(total_loss, has_aux=True)(self.trained_weights(model), part)[::-1]

        rows = self.microbatch_rows
        if rows == config.batch_size and not self.objective.lengths:
            return of_part(whole)

        def split(array: Array) -> Array:
            """A microbatch takes every nth row, so that no row has to move to another device."""
            parts = array.reshape(rows, -1, *array.shape[1:]).swapaxes(0, 1)
            return runtime.constrain(parts, "batch", *[None] * (array.ndim - 1))

        def accumulate(total: Any, part: tuple[Any, Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, of_part(part)), None

        def part_at(index: Array | int) -> tuple[Any, Array]:
            return jax.tree.map(lambda array: array[index], parts)

        parts = jax.tree.map(split, whole)
        zero = jax.tree.map(jnp.zeros_like, of_part.eval_shape(part_at(0)))
        if not self.objective.lengths and runtime.platform == "cpu":
            return jax.lax.scan(accumulate, zero, parts)[0]
        if not self.objective.lengths:
            # If XLA knows the count, it pipelines this loop's collectives, and holds two microbatches' activations.
            count = jax.lax.optimization_barrier(jnp.int32(config.batch_size // rows))
            return jax.lax.fori_loop(0, count, lambda number, total: accumulate(total, part_at(number))[0], zero)
        total, used = zero, split(self.objective.used(batch)).max(axis=1)
        for shorter, length in itertools.pairwise([0, *self.objective.lengths]):
            is_chosen = (shorter < used) & (used <= length)

            def add_next(number: Array, total: Any, is_chosen: Array = is_chosen, length: int = length) -> Any:
                part, shares = part_at(jnp.argsort(~is_chosen, stable=True)[number])
                return accumulate(total, (self.objective.shortened(part, length), shares))[0]

            total = jax.lax.fori_loop(0, is_chosen.sum(), add_next, total)
        return total

    def _split_weights(self, model: Model) -> Shardings | None:
        """On several accelerators. CPUs keep the arithmetic that they were released with."""
        if self.runtime.platform == "cpu" or self.runtime.mesh.size == 1:
            return None
        shapes = with_shardings(model, self.runtime.weight_shardings(model, by_name=isinstance(model, Transformer)))
        return _shardings(weights_of(shapes))

    def update(self, state: TrainState, batch: Any, constants: Any) -> Update:
        config, weights = self.config, self.trained_weights(state.model)
        optimizer = build_optimizer(config.optimizer, config.num_train_steps, self._split_weights(state.model))
        with full_precision(self.runtime):
            loss, gradient = self.loss_and_gradient(state.model, batch, constants)
            updates, optimizer_state = optimizer.update(gradient, state.optimizer, weights)
        own = state.model.after_step(loss.auxiliary.counts)
        updates = {path: own.updates.get(path, update) for path, update in updates.items()}
        metrics = {**loss.metrics, **own.metrics, "loss": loss.value, "grad_norm": optax.tree.norm(gradient)}
        if isinstance(config.optimizer, AdamConfig):
            metrics["learning_rate"] = learning_rate_schedule(config.optimizer, config.num_train_steps)(state.step)
        return Update(gradient, updates, optimizer_state, metrics)

    def step(self, state: TrainState, batch: Any, constants: Any) -> tuple[TrainState, dict[str, Scalar]]:
        update = self.update(state, batch, constants)
        weights = optax.apply_updates(self.trained_weights(state.model), update.changes)
        average = state.average and state.average.adding(weights, self.config.ema_decay or 0)
        return TrainState(state.step + 1, with_weights(state.model, weights), update.optimizer, average), update.metrics

    def lower(self, shapes: TrainState) -> jax.stages.Lowered:
        """`step` for the runtime's platform, from shapes alone: this allocates nothing."""

        def of_batch(row: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (self.config.batch_size, *row.shape)
            return jax.ShapeDtypeStruct(shape, row.dtype, sharding=self.runtime.by_rows(shape))

        def train_step(*arguments: Any) -> Any:
            return self.step(*arguments)

        step = jax.jit(train_step, donate_argnums=0, out_shardings=(_shardings(shapes), self.runtime.sharding()))
        batch = jax.tree.map(of_batch, self.objective.row_shapes())
        return self.runtime.lower(step, shapes, batch, self.objective.constants)
