"""Flash attention (Dao, 2023) that computes its mask from a few numbers for each token.

cuDNN takes a document mask only as an array of the square of the length. This kernel holds nothing of that size, and
visits only the blocks of keys that a block of queries can reach: none of another document, or outside the window.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from marin_assets.lm.gpu.launch import SMALLEST_TILE, launch, product, tile
from marin_assets.lm.mask import Layout, attention_mask
from marin_assets.lm.rope import Heads
from marin_assets.lm.sharding import KEPT

_HIDDEN = -1e30
_BLOCK_BYTES, _LARGEST_BLOCK = 1 << 14, 64
_WARPS = 4


class _Settings(NamedTuple):
    block: int
    scale: float
    sliding_window: int | None
    interpret: bool


class _Reach(NamedTuple):
    first_keys: Int[Array, "batch blocks"]
    """For each block of queries, the first block of keys that it may see."""
    query_ends: Int[Array, "batch blocks"]
    """For each block of keys, the block after the last one of queries that may see it."""


class _Place(NamedTuple):
    """Of a tile of scores."""

    row: Array
    head: Array
    queries: Any
    keys: Any


def flash_attention(
    query: Heads, key: Heads, value: Heads, layout: Layout, sliding_window: int | None, interpret: bool = False
) -> Heads:
    rows, length, _, size = query.shape
    widths = [max(pl.next_power_of_2(x.shape[-1]), SMALLEST_TILE) for x in (query, key, value)]
    block = max(min(_BLOCK_BYTES // (max(widths) * query.dtype.itemsize), _LARGEST_BLOCK), SMALLEST_TILE)
    more = -length % block
    padded = (
        jnp.pad(x, [(0, 0), (0, more), (0, 0), (0, width - x.shape[-1])])
        for x, width in zip((query, key, value), widths, strict=True)
    )
    layout = jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, length)).astype(jnp.int32), layout)
    layout = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, more)], mode="edge"), layout)
    # The padding stands after every token, so that none sees it.
    layout = layout._replace(positions=layout.positions.at[:, length:].set(jnp.iinfo(jnp.int32).max))
    settings = _Settings(block, 1 / math.sqrt(size), sliding_window, interpret)
    output = _attention(settings, *padded, layout, _reach(layout, block, sliding_window))
    return output[:, :length, :, : value.shape[-1]]


def _reach(layout: Layout, block: int, sliding_window: int | None) -> _Reach:
    """The bounds hold however documents are numbered, and are tight if their numbers rise."""

    def blocks(x: Array) -> Array:
        return x.reshape(len(x), -1, block)

    seen_until = layout.segments if layout.last_segments is None else layout.last_segments
    latest = jax.lax.cummax(blocks(seen_until).max(axis=-1), axis=1)
    numbers, search = jnp.arange(latest.shape[1]), partial(jnp.searchsorted, method="scan_unrolled")
    first = jnp.minimum(jax.vmap(search)(latest, blocks(layout.segments).min(axis=-1)), numbers[None])
    if sliding_window and layout.last_segments is None:  # In a tree, a token's neighbour may stand anywhere before it.
        first = jnp.maximum(first, (numbers[None] * block + 1 - sliding_window) // block)
    earliest = jax.lax.cummin(first, axis=1, reverse=True)
    return _Reach(first, jax.vmap(lambda row: search(row, numbers, side="right"))(earliest))


def _scores(settings: _Settings, query: Array, key: Array, layout: Any, place: _Place) -> tuple[Array, Array]:
    """Of one tile, and where they count."""
    queries, keys = (jax.tree.map(lambda x, part=part: x[place.row, part], layout) for part in place[2:])
    return settings.scale * product(query, key.T), attention_mask(queries, keys, settings.sliding_window)


def _forward_kernel(settings: _Settings, inputs: Any, layout: Any, reach: Any, output: Any, log_totals: Any) -> None:
    number, head, row = map(pl.program_id, range(3))
    queries, keys, values = inputs
    own, key_head = tile(number, settings.block), head // (queries.shape[2] // keys.shape[2])
    query = queries[row, own, head, :]

    def add_block(other: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (before, total, mixed), seen = state, tile(other, settings.block)
        scores, is_visible = _scores(
            settings, query, keys[row, seen, key_head, :], layout, _Place(row, head, own, seen)
        )
        largest = jnp.maximum(before, jnp.where(is_visible, scores, _HIDDEN).max(axis=1))
        weights, kept = jnp.where(is_visible, jnp.exp(scores - largest[:, None]), 0), jnp.exp(before - largest)
        mixed = kept[:, None] * mixed + product(weights.astype(query.dtype), values[row, seen, key_head, :])
        return largest, kept * total + weights.sum(axis=1), mixed

    zeros = jnp.zeros(settings.block, jnp.float32)
    start = zeros + _HIDDEN, zeros, jnp.zeros((settings.block, values.shape[3]), jnp.float32)
    largest, total, mixed = jax.lax.fori_loop(reach.first_keys[row, number], number + 1, add_block, start)
    total = jnp.maximum(total, 1)  # It is less only for padding, which sees nothing.
    output[row, own, head, :] = (mixed / total[:, None]).astype(output.dtype)
    log_totals[row, head, own] = largest + jnp.log(total)


def _tile_gradients(
    settings: _Settings, tiles: tuple[Array, ...], sums: Any, layout: Any, place: _Place
) -> tuple[Array, Array]:
    """The attention weights, computed again, and the gradient of the product of queries and keys."""
    query, key, value, upstream = tiles
    log_total, expected = (each[place.row, place.head, place.queries][:, None] for each in sums)
    scores, is_visible = _scores(settings, query, key, layout, place)
    weights = jnp.where(is_visible, jnp.exp(scores - log_total), 0)
    gradient = settings.scale * weights * (product(upstream, value.T) - expected)
    return weights.astype(query.dtype), gradient.astype(query.dtype)


def _query_kernel(settings: _Settings, inputs: Any, sums: Any, layout: Any, reach: Any, output: Any) -> None:
    number, head, row = map(pl.program_id, range(3))
    queries, keys, values, upstreams = inputs
    own, key_head = tile(number, settings.block), head // (queries.shape[2] // keys.shape[2])
    query, upstream = queries[row, own, head, :], upstreams[row, own, head, :]

    def add_block(other: Array, total: Array) -> Array:
        seen = tile(other, settings.block)
        key, value = keys[row, seen, key_head, :], values[row, seen, key_head, :]
        _, gradient = _tile_gradients(
            settings, (query, key, value, upstream), sums, layout, _Place(row, head, own, seen)
        )
        return total + product(gradient, key)

    total = jax.lax.fori_loop(reach.first_keys[row, number], number + 1, add_block, jnp.zeros(query.shape, jnp.float32))
    output[row, own, head, :] = total.astype(output.dtype)


def _key_kernel(settings: _Settings, inputs: Any, sums: Any, layout: Any, reach: Any, *outputs: Any) -> None:
    """One program adds up all that a block of keys gets, so the order of the sum is fixed."""
    number, key_head, row = map(pl.program_id, range(3))
    queries, keys, values, upstreams = inputs
    own, group = tile(number, settings.block), queries.shape[2] // keys.shape[2]
    key, value = keys[row, own, key_head, :], values[row, own, key_head, :]

    def add_block(index: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
        seeing, head = tile(index // group, settings.block), key_head * group + index % group
        query, upstream = queries[row, seeing, head, :], upstreams[row, seeing, head, :]
        weights, gradient = _tile_gradients(
            settings, (query, key, value, upstream), sums, layout, _Place(row, head, seeing, own)
        )
        return totals[0] + product(gradient.T, query), totals[1] + product(weights.T, upstream)

    start = tuple(jnp.zeros(each.shape, jnp.float32) for each in (key, value))
    totals = jax.lax.fori_loop(number * group, reach.query_ends[row, number] * group, add_block, start)
    for output, total in zip(outputs, totals, strict=True):
        output[row, own, key_head, :] = total.astype(output.dtype)


def _launch(kernel: Any, settings: _Settings, like: Heads, outputs: Any, *inputs: Any) -> Any:
    """One program for each block and head of `like`."""
    grid = (like.shape[1] // settings.block, like.shape[2], like.shape[0])
    return launch(partial(kernel, settings), grid, outputs, *inputs, warps=_WARPS, interpret=settings.interpret)


def _forward(settings: _Settings, query: Heads, key: Heads, value: Heads, layout: Layout, reach: _Reach) -> Any:
    rows, length, heads, _ = query.shape
    shapes = (
        jax.ShapeDtypeStruct((rows, length, heads, value.shape[3]), query.dtype),
        jax.ShapeDtypeStruct((rows, heads, length), jnp.float32),
    )
    output, log_totals = _launch(_forward_kernel, settings, query, shapes, (query, key, value), layout, reach)
    output, log_totals = checkpoint_name(output, KEPT), checkpoint_name(log_totals, KEPT)
    return output, (query, key, value, layout, reach, output, log_totals)


def _backward(settings: _Settings, saved: Any, upstream: Heads) -> tuple[Array | None, ...]:
    query, key, value, layout, reach, output, log_totals = saved
    expected = jnp.sum(upstream.astype(jnp.float32) * output.astype(jnp.float32), axis=-1).swapaxes(1, 2)
    inputs = (query, key, value, upstream), (log_totals, expected), layout, reach
    of_query = _launch(_query_kernel, settings, query, query, *inputs)
    return of_query, *_launch(_key_kernel, settings, key, (key, value), *inputs), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(settings: _Settings, *arguments: Any) -> Heads:
    return _forward(settings, *arguments)[0]


_attention.defvjp(_forward, _backward)
