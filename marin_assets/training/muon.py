"""Muon for weights that are split over devices. Each matrix goes whole to one device, and its update comes back.

Left to the compiler, every product of the Newton-Schulz iteration would gather its operands again.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
import optax.contrib
from jax.sharding import NamedSharding
from jaxtyping import Array

Shardings = Mapping[str, NamedSharding]

_ENTRIES_AT_ONCE = 1 << 25
"""Small matrices are orthogonalized side by side, up to so many entries."""


def scale_by_split_muon(steps: int, momentum: float, shardings: Shardings) -> optax.GradientTransformation:
    """`optax.contrib.scale_by_muon` with the same state, for weights by path whose last two axes are matrices."""
    memoryless = optax.contrib.scale_by_muon(ns_steps=steps, beta=0.0, nesterov=False)

    def orthogonalize(matrix: Array) -> Array:
        return memoryless.update(matrix, memoryless.init(matrix))[0]

    def update(gradients: Any, state: Any, _: Any = None) -> tuple[Any, Any]:
        mean, count = optax.tree.update_moment(gradients, state.mu, momentum, 1), optax.safe_increment(state.count)

        def direction(path: tuple[Any, ...], mean: Array, gradient: Array) -> Array:
            ahead = optax.tree.bias_correction(mean, momentum, count + 1)
            nesterov = momentum * ahead + (1 - momentum) * optax.tree.bias_correction(gradient, momentum, count)
            return _on_whole_matrices(orthogonalize, nesterov, shardings[path[-1].key])

        return jax.tree.map_with_path(direction, mean, gradients), state._replace(count=count, mu=mean)

    return optax.GradientTransformation(memoryless.init, update)


def _on_whole_matrices(function: Callable[[Array], Array], weights: Array, sharding: NamedSharding) -> Array:
    """The devices that share each matrix share the stack of matrices instead, for the length of `function`."""
    splits = [(axis, names) for axis, names in enumerate(tuple(sharding.spec)[-2:], start=1) if names]
    at_once = max(_ENTRIES_AT_ONCE // math.prod(weights.shape[-2:]), 1)

    def on_device(part: Array) -> Array:
        stack = part.reshape(-1, *part.shape[-2:])
        count, devices = len(stack), math.prod(jax.lax.axis_size(names) for _, names in splits)
        stack = jnp.pad(stack, [(0, -count % devices), (0, 0), (0, 0)])
        for axis, names in splits:
            stack = jax.lax.all_to_all(stack, names, 0, axis, tiled=True)
        stack = jax.lax.map(function, stack, batch_size=math.gcd(len(stack), 1 << at_once.bit_length() - 1))
        for axis, names in reversed(splits):
            stack = jax.lax.all_to_all(stack, names, axis, 0, tiled=True)
        return stack[:count].reshape(part.shape)

    by_device = partial(jax.shard_map, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    return by_device(on_device, check_vma=False)(weights)
