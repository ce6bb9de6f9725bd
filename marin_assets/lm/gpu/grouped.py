"""A grouped matrix product, as in MegaBlocks (Gale and others, 2022): each run of rows meets only its own matrix.

A tile of rows is visited once for each group that has rows in it. Rows after the last group are left unwritten.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from marin_assets.lm.gpu.launch import SMALLEST_TILE, launch, product, tile

_LARGEST_TILE, _DEPTH_BYTES = 128, 128
_WARPS = 8


class _Settings(NamedTuple):
    rows: int
    """Of a tile."""
    interpret: bool


def grouped_product(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups inputs outputs"],
    sizes: Int[Array, " groups"],
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    """`jax.lax.ragged_dot`, which XLA would compute on a GPU as if every row were in every group."""
    rows = min(max(pl.next_power_of_2(len(x) // len(weights)), SMALLEST_TILE), _LARGEST_TILE)
    inputs, outputs = (-size % SMALLEST_TILE for size in weights.shape[1:])
    padded = jnp.pad(x, [(0, -len(x) % rows), (0, inputs)]), jnp.pad(weights, [(0, 0), (0, inputs), (0, outputs)])
    bounds = jnp.cumulative_sum(sizes, dtype=jnp.int32, include_initial=True)
    return _grouped(_Settings(rows, interpret), *padded, bounds)[: len(x), : weights.shape[2]]


def _is_in_group(number: Array, size: int, start: Array, end: Array) -> Array:
    rows = number * size + jnp.arange(size)
    return ((start <= rows) & (rows < end))[:, None]


def _times_weights(settings: _Settings, x: Array, weights: Array, bounds: Array, *, transposed: bool) -> Array:
    rows, width = settings.rows, weights.shape[1 if transposed else 2]
    columns, depth = math.gcd(width, _LARGEST_TILE), math.gcd(x.shape[1], _DEPTH_BYTES // x.dtype.itemsize)

    def kernel(x: Any, weights: Any, bounds: Any, groups: Any, numbers: Any, output: Any) -> None:
        visit, column = pl.program_id(0) // (width // columns), pl.program_id(0) % (width // columns)
        group, number, across = groups[visit], numbers[visit], tile(column, columns)

        def add(step: Array, total: Array) -> Array:
            inner = tile(step, depth)
            matrix = weights[group, across, inner].T if transposed else weights[group, inner, across]
            return total + product(x[tile(number, rows), inner], matrix)

        @pl.when(group < weights.shape[0])
        def compute() -> None:
            total = jax.lax.fori_loop(0, x.shape[1] // depth, add, jnp.zeros((rows, columns), jnp.float32))
            is_own = jnp.broadcast_to(_is_in_group(number, rows, bounds[group], bounds[group + 1]), total.shape)
            triton.store(output.at[tile(number, rows), across], total.astype(output.dtype), mask=is_own)

    first = bounds[:-1] // rows
    counts = jnp.where(bounds[1:] > bounds[:-1], -(-bounds[1:] // rows) - first, 0)
    visits, ends = jnp.arange(len(x) // rows + len(weights) - 1), jnp.cumsum(counts)
    groups = jnp.searchsorted(ends, visits, side="right", method="compare_all")
    numbers = visits + (first + counts - ends)[groups]
    # Programs that follow each other share their rows, and then their matrix, which stay in the cache.
    grid, output = (len(visits) * (width // columns),), jax.ShapeDtypeStruct((len(x), width), x.dtype)
    return launch(kernel, grid, output, x, weights, bounds, groups, numbers, warps=_WARPS, interpret=settings.interpret)


def _weight_gradients(settings: _Settings, x: Array, upstream: Array, weights: Array, bounds: Array) -> Array:
    rows = min(settings.rows, _DEPTH_BYTES // x.dtype.itemsize)
    inputs, outputs = (math.gcd(size, _LARGEST_TILE) for size in weights.shape[1:])

    def kernel(x: Any, upstream: Any, bounds: Any, output: Any) -> None:
        across, down, group = tile(pl.program_id(0), outputs), tile(pl.program_id(1), inputs), pl.program_id(2)
        start, end = bounds[group], bounds[group + 1]

        def add(number: Array, total: Array) -> Array:
            is_own, part = _is_in_group(number, rows, start, end), tile(number, rows)
            # Both are masked, because an unwritten row may hold NaN.
            left = triton.load(x.at[part, down], mask=jnp.broadcast_to(is_own, (rows, inputs)), other=0)
            right = triton.load(upstream.at[part, across], mask=jnp.broadcast_to(is_own, (rows, outputs)), other=0)
            return total + product(left.T, right)

        total = jax.lax.fori_loop(start // rows, pl.cdiv(end, rows), add, jnp.zeros((inputs, outputs), jnp.float32))
        output[group, down, across] = total.astype(output.dtype)

    grid = (weights.shape[2] // outputs, weights.shape[1] // inputs, len(weights))
    return launch(kernel, grid, weights, x, upstream, bounds, warps=_WARPS, interpret=settings.interpret)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped(settings: _Settings, x: Array, weights: Array, bounds: Array) -> Array:
    return _times_weights(settings, x, weights, bounds, transposed=False)


def _forward(settings: _Settings, *arguments: Array) -> Any:
    return _grouped(settings, *arguments), arguments


def _backward(settings: _Settings, saved: tuple[Array, ...], upstream: Array) -> tuple[Array, Array, None]:
    x, weights, bounds = saved
    of_x = _times_weights(settings, upstream, weights, bounds, transposed=True)
    return of_x, _weight_gradients(settings, x, upstream, weights, bounds), None


_grouped.defvjp(_forward, _backward)
