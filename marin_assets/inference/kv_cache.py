"""A KV cache of single tokens. Each row lists the slots of its own, so rows that start alike share those slots.

Each device that splits the batch has slots of its own, for its own rows.
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marin_assets.lm.blocks import Hidden, LayerKind
from marin_assets.lm.cpu.operations import attend_to_slots
from marin_assets.lm.estimates import head_sizes
from marin_assets.lm.forward import inference_logits
from marin_assets.lm.mask import Layout, attention_mask
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime, full_precision

Logits = Float[Array, "batch vocab"]

SPARE_SLOT = 0
"""Padding writes to it, and nothing sees it."""
CACHE_AXES = ("batch", None, None, "heads", None)
LONGEST_BLOCK = 512
_CPU_BLOCK = 64


class Cache(NamedTuple):
    keys: Float[Array, "shards layers slots kv_heads size"]
    values: Float[Array, "shards layers slots kv_heads size"]


class Feed(NamedTuple):
    """Some tokens of each row. Several rows may be pieces of one sequence, since all write before any reads."""

    tokens: Int[Array, "batch seq"]
    positions: Int[Array, "batch seq"]
    slots: Int[Array, "batch seq"]
    table: Int[Array, "batch longest"]
    """The slot of each position of the row's sequence."""


def cache_bytes_per_token(model: Transformer, runtime: Runtime) -> int:
    """On each device."""
    config, shards = model.config, runtime.shards("heads")
    heads = config.num_kv_heads // (1 if config.num_kv_heads % shards else shards)
    return config.num_layers * heads * sum(head_sizes(config)) * jnp.dtype(runtime.dtype).itemsize


# With the unused weights kept, the result is placed as `advance` places it, and that is not compiled a second time.
@partial(jax.jit, static_argnames=("slots", "runtime"), keep_unused=True)
def grown(model: Transformer, cache: Cache | None, slots: int, runtime: Runtime) -> Cache:
    def array(old: Array | None, size: int) -> Array:
        shape = (runtime.shards("batch"), model.config.num_layers, slots, model.config.num_kv_heads, size)
        new = jnp.zeros(shape, runtime.dtype)
        new = new if old is None else jax.lax.dynamic_update_slice(new, old, [0] * 5)
        return runtime.constrain(new, *CACHE_AXES)

    return Cache._make(map(array, cache or (None, None), head_sizes(model.config)))


def _write(cache: Cache, new: tuple[Array, Array], slots: Array, layer: Array) -> Cache:
    return Cache._make(old.at[0, layer, slots].set(each) for old, each in zip(cache, new, strict=True))


def _attend(query: Array, cache: Cache, feed: Feed, layer: Array, *, sliding_window: int | None, block: int) -> Array:
    """A block of positions at a time, up to the last in use, so that the cost follows the text and not the room."""
    rows, length, heads, group, size = query.shape
    query = query.transpose(2, 0, 1, 3, 4).reshape(heads, rows, -1, size) / math.sqrt(size)
    positions = jnp.repeat(feed.positions, group, axis=1)

    def add_block(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        slots = jax.lax.dynamic_slice_in_dim(feed.table, number * block, block, axis=1)
        keys, values = (each[0, layer, slots].transpose(2, 0, 1, 3) for each in cache)
        seen = number * block + jnp.arange(block)[None]
        is_visible = attention_mask(Layout(positions, 0 * positions), Layout(seen, 0 * seen), sliding_window)
        scores = jnp.einsum("hbqd,hbkd->hbqk", query, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(is_visible[None], scores, -1e30)
        largest = jnp.maximum(state[0], scores.max(axis=-1, keepdims=True))
        weights, kept = jnp.exp(scores - largest), jnp.exp(state[0] - largest)
        mixed = jnp.einsum("hbqk,hbkd->hbqd", weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return largest, kept * state[1] + weights.sum(axis=-1, keepdims=True), kept * state[2] + mixed

    shape = query.shape[:-1]
    start = jnp.full((*shape, 1), -1e30), jnp.zeros((*shape, 1)), jnp.zeros((*shape, cache.values.shape[-1]))
    _, total, mixed = jax.lax.fori_loop(0, feed.positions.max() // block + 1, add_block, start)
    return (mixed / total).astype(query.dtype).reshape(heads, rows, length, group, -1).transpose(1, 2, 0, 3, 4)


def _attend_by_kernel(query: Array, cache: Cache, feed: Feed, layer: Array, sliding_window: int | None) -> Array:
    seen, slots = jnp.arange(feed.table.shape[1])[None], (each.reshape(-1, *each.shape[3:]) for each in cache)
    is_visible = attention_mask(Layout(feed.positions, 0 * feed.positions), Layout(seen, 0 * seen), sliding_window)
    return attend_to_slots(query, next(slots), next(slots), layer * cache.keys.shape[2] + feed.table, is_visible)[0]


def _run(model: Transformer, cache: Cache, feed: Feed, runtime: Runtime) -> tuple[Hidden, Cache]:
    block, runtime = (
        _CPU_BLOCK if runtime.platform == "cpu" else LONGEST_BLOCK,
        dataclasses.replace(runtime, remat=False),
    )
    of_cache = runtime.spec(cache.keys.shape, *CACHE_AXES)
    of_rows, whole = runtime.spec(feed.tokens.shape, "batch", None), runtime.spec(())

    def mix(query: Array, key: Array, value: Array, layer: LayerKind, memory: Any) -> tuple[Array, Any]:
        cache, number = memory
        of_heads = runtime.spec(key.shape, "batch", None, "heads", None)
        write = runtime.per_device(_write, (of_cache, of_heads, of_rows, whole), of_cache)
        cache, grouped = write(cache, (key, value), feed.slots, number), query.reshape(*key.shape[:3], -1, key.shape[3])

        def attend(sliding_window: int | None) -> Array:
            if runtime.kernels:
                return _attend_by_kernel(query, cache, feed, number, sliding_window)
            function = partial(_attend, sliding_window=sliding_window, block=block)
            return runtime.per_device(function, (of_heads, of_cache, of_rows, whole), of_heads)(
                grouped, cache, feed, number
            )

        return layer.select(lambda kind: attend(kind.sliding_window)), (cache, number + 1)

    hidden, _, (cache, _) = model.run(feed.tokens, feed.positions, mix, (cache, jnp.int32(0)), runtime)
    return hidden, cache


@partial(jax.jit, static_argnames="runtime", donate_argnames="cache")
def prefill(model: Transformer, cache: Cache, feed: Feed, runtime: Runtime) -> Cache:
    with full_precision(runtime):
        return _run(model, cache, feed, runtime)[1]


@partial(jax.jit, static_argnames="runtime", donate_argnames="cache")
def advance(model: Transformer, cache: Cache, feed: Feed, order: Array, runtime: Runtime) -> tuple[Logits, Cache]:
    """One token for each row. The logits are those of the rows that `order` lists."""
    with full_precision(runtime):
        hidden, cache = _run(model, cache, feed, runtime)
        logits = inference_logits(hidden[order, 0], model.output_head, runtime)
        # Split first, or the compiler would gather the head and not its far smaller result.
        return runtime.constrain(runtime.constrain(logits, "batch", "vocab"), "batch", None), cache
