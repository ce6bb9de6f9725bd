"""Where the weights lie while a model generates on accelerators.

Training gathers each layer for every pass, which a single token cannot pay for. So the weights are copied once into a
layout in which each device computes with the part that it holds, and then stay there.
"""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh

from marin_assets.lm.any_model import Model
from marin_assets.lm.blocks import Block
from marin_assets.lm.config.mesh import WEIGHT_AXES, MeshShape
from marin_assets.lm.estimates import generation_shards
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime


def generation_runtime(model: Model, runtime: Runtime) -> Runtime:
    """The same devices, in groups that each hold the model by tensor parallelism and have rows of their own."""
    if runtime.platform == "cpu" or runtime.hardware is None:
        return runtime
    if not isinstance(model, Transformer):  # It reads its whole window for each token, as in training.
        return runtime
    if runtime.mesh.size == 1 and not model.adapter:  # With one, merging makes a copy anyway.
        return runtime
    tensor = generation_shards(model.config, model.vocab_size, runtime.precision, runtime.hardware)
    shape = MeshShape(data=runtime.mesh.size // tensor, tensor=tensor)
    return dataclasses.replace(runtime, mesh=Mesh(runtime.mesh.devices.reshape(shape), shape._fields))


@partial(jax.jit, static_argnames=("source", "target"))
def moved(model: Transformer, source: Runtime, target: Runtime) -> Transformer:
    """With any adapter merged, and the matrices in the type that they are computed in."""

    def narrow(path: tuple[Any, ...], weight: jax.Array) -> jax.Array:
        return weight.astype(target.dtype) if path[-1].name in WEIGHT_AXES.keys() - {"router"} else weight

    def move(weights: Any) -> Any:
        weights = jax.tree.map_with_path(narrow, weights)
        for runtime in (source, target):
            weights = jax.lax.with_sharding_constraint(weights, runtime.weight_shardings(weights, by_name=True))
        return weights

    model = model.merged()
    if source.mesh.size == 1:
        return move(model)
    # A layer at a time, because the compiler may gather a whole array on the way.
    stacks, others = eqx.partition(model, _is_stack, is_leaf=_is_stack)
    stacks = jax.tree.map(partial(jax.lax.map, move), stacks, is_leaf=_is_stack)
    model = eqx.combine(stacks, move(others), is_leaf=_is_stack)
    return jax.lax.with_sharding_constraint(model, target.weight_shardings(model, by_name=True))


def _is_stack(part: Any) -> bool:
    return isinstance(part, Block)


def for_generation(model: Model, runtime: Runtime) -> tuple[Model, Runtime]:
    target = generation_runtime(model, runtime)
    return (model, runtime) if target is runtime else (moved(model, runtime, target), target)
