"""Causal attention that stays inside a document: in plain XLA, or by a fused kernel for GPUs or TPUs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from marin_assets.lm.config.mesh import SHARDING
from marin_assets.lm.cpu import operations
from marin_assets.lm.mask import Layout, Segments, attention_mask
from marin_assets.lm.rope import Heads
from marin_assets.lm.sharding import KEPT, Runtime

_SMALLEST_QUERY_BLOCK = 256
_MOST_QUERY_BLOCKS = 8
_LONGEST_UNROLLED = 2048
TPU_LANES = 128


def _repeat_heads(x: Heads, heads: int) -> Heads:
    return jnp.repeat(x, heads // x.shape[2], axis=2)


def _widen(x: Heads, size: int) -> Heads:
    return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, size - x.shape[-1])])


def blockwise_attention(query: Heads, key: Heads, value: Heads, layout: Layout, sliding_window: int | None) -> Heads:
    """Each block of queries meets only the keys that it can reach, which skips about half of the square or more."""
    _, length, heads, size = query.shape
    query = query.swapaxes(1, 2) / math.sqrt(size)
    key, value = (_repeat_heads(x, heads).swapaxes(1, 2) for x in (key, value))
    block, outputs = max(_SMALLEST_QUERY_BLOCK, length // _MOST_QUERY_BLOCKS), []
    # In a tree, the token before a query may stand anywhere earlier in the row.
    reach = sliding_window if sliding_window and layout.last_segments is None else length
    for start in range(0, length, block):
        first, end = max(start + 1 - reach, 0), min(start + block, length)
        is_visible = attention_mask(layout.part(start, end), layout.part(first, end), sliding_window)
        queries, keys = query[:, :, start:end], key[:, :, first:end]
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries, keys, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(is_visible[:, None], scores, -1e30), axis=-1).astype(value.dtype)
        outputs.append(jnp.einsum("bhqk,bhkd->bhqd", weights, value[:, :, first:end]))
    return jnp.concatenate(outputs, axis=2).swapaxes(1, 2)


def looped_attention(query: Heads, key: Heads, value: Heads, layout: Layout, sliding_window: int | None) -> Heads:
    """One small block of queries after another meets all keys. It skips no work, and its memory is linear in length."""
    rows, length, heads, size = query.shape
    key, value = (_repeat_heads(x, heads) for x in (key, value))

    def in_blocks(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (0, -length % _SMALLEST_QUERY_BLOCK), *[(0, 0)] * (x.ndim - 2)])
        return padded.reshape(len(x), -1, _SMALLEST_QUERY_BLOCK, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def of_block(block: tuple[Heads, Layout]) -> Heads:
        scores = jnp.einsum("bqhd,bkhd->bhqk", block[0], key, preferred_element_type=jnp.float32)
        scores = jnp.where(attention_mask(block[1], layout, sliding_window)[:, None], scores, -1e30)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, axis=-1).astype(value.dtype), value)

    outputs = jax.lax.map(of_block, jax.tree.map(in_blocks, (query / math.sqrt(size), layout)))
    return outputs.swapaxes(0, 1).reshape(rows, -1, heads, value.shape[-1])[:, :length]


def cudnn_attention(
    query: Heads,
    key: Heads,
    value: Heads,
    layout: Layout,
    sliding_window: int | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Heads:
    """It takes the mask as an array of the square of the length."""
    size = max(query.shape[-1], value.shape[-1])
    output = jax.nn.dot_product_attention(
        _widen(query, size),
        _widen(key, size),
        _widen(value, size),
        mask=attention_mask(layout, layout, sliding_window)[:, None],
        scale=1 / math.sqrt(query.shape[-1]),
        is_causal=True,
        implementation=implementation,
    )
    return output[..., : value.shape[-1]]


def splash_attention(
    query: Heads, key: Heads, value: Heads, layout: Layout, sliding_window: int | None, interpret: bool = False
) -> Heads:
    """This kernel takes no array for a mask, only its own description of `attention_mask`. A test compares the two."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = query.shape
    block = math.gcd(length, 512)
    sizes = splash.BlockSizes(block, block, block, block, block, block, block_q_dq=block, block_kv_dq=block)
    square = (length, length)
    band = splash.LocalMask(square, (sliding_window - 1, 0), offset=0) if sliding_window else splash.CausalMask(square)
    mask = splash.MultiHeadMask([band] * heads)
    kernel = splash.make_splash_mha(
        mask, block_sizes=sizes, head_shards=1, q_seq_shards=1, residual_checkpoint_name=KEPT, interpret=interpret
    )
    # The TPU works on whole lanes anyway, so zeros that fill them up cost nothing.
    padded = (_widen(x, x.shape[-1] + -x.shape[-1] % TPU_LANES) for x in (query / math.sqrt(size), key, value))
    output = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in padded), splash.SegmentIds(layout.segments, layout.segments))
    return output.swapaxes(1, 2)[..., : value.shape[-1]]


def _kernel(runtime: Runtime, layout: Layout, length: int) -> Callable[..., Heads]:
    """Of the fused kernels, only our own can follow a tree."""
    is_tree = layout.last_segments is not None
    if runtime.attention == "flash":
        from marin_assets.lm.gpu.attention import flash_attention

        return partial(flash_attention, interpret=runtime.interprets)
    if runtime.attention == "splash" and not is_tree:
        return partial(splash_attention, interpret=runtime.interprets)
    if runtime.attention == "cudnn" and not is_tree:
        return cudnn_attention
    return looped_attention if runtime.platform != "cpu" and length > _LONGEST_UNROLLED else blockwise_attention


def attend(
    query: Heads, key: Heads, value: Heads, segments: Segments, sliding_window: int | None, runtime: Runtime
) -> Heads:
    return attend_in(Layout.of_documents(segments), query, key, value, sliding_window, runtime)


def attend_in(
    layout: Layout, query: Heads, key: Heads, value: Heads, sliding_window: int | None, runtime: Runtime
) -> Heads:
    """The compiler cannot split a fused kernel, so each device runs it on its own sequences and heads."""
    if runtime.kernels and query.dtype == key.dtype == value.dtype == jnp.float32:
        return operations.attention(query, key, value, attention_mask(layout, layout, sliding_window))
    kernel = partial(_kernel(runtime, layout, query.shape[1]), sliding_window=sliding_window)
    if runtime.platform == "cpu" and layout.last_segments is not None:
        return kernel(query, key, value, layout)
    of_layout = jax.tree.map(lambda values: runtime.spec(values.shape, "batch", None), layout)
    if runtime.shards("seq") > 1 and query.shape[1] % runtime.shards("seq") == 0:
        return _across_sequence(kernel, (query, key, value), layout, of_layout, runtime)
    if key.shape[2] % runtime.shards("heads"):
        key, value = _repeat_heads(key, query.shape[2]), _repeat_heads(value, query.shape[2])
    heads = runtime.spec(query.shape, "batch", None, "heads", None)
    return runtime.per_device(kernel, (heads, heads, heads, of_layout), heads)(query, key, value, layout)


def _across_sequence(
    kernel: Callable[..., Heads], inputs: tuple[Heads, ...], layout: Layout, of_layout: Any, runtime: Runtime
) -> Heads:
    """Devices trade their parts of the sequence for parts of the heads, and back (DeepSpeed-Ulysses).

    Each then has whole sequences, so any kernel serves, and the causal mask leaves none with more work than another.
    """
    shards, heads = runtime.shards("heads") * runtime.shards("seq"), inputs[0].shape[2]
    key_heads = math.lcm(inputs[1].shape[2], shards) if heads % shards == 0 else heads
    inputs = (inputs[0], *(_repeat_heads(x, key_heads) for x in inputs[1:]))
    inputs = tuple(jnp.pad(x, [(0, 0), (0, 0), (0, -heads % shards), (0, 0)]) for x in inputs)
    trade = partial(jax.lax.all_to_all, axis_name=SHARDING["seq"], tiled=True)

    def on_device(inputs: tuple[Heads, ...], layout: Layout) -> Heads:
        output = kernel(*(trade(x, split_axis=2, concat_axis=1) for x in inputs), layout)
        return trade(output, split_axis=1, concat_axis=2)

    split = runtime.spec(inputs[0].shape, "batch", "seq", "heads", None)
    return runtime.per_device(on_device, (split, of_layout), split)(inputs, layout)[:, :, :heads]


class AttentionCall(NamedTuple):
    """What decides whether a kernel can take one of a model's calls of attention."""

    seq_len: int
    query_size: int
    value_size: int
    dtype: Any
    sliding_window: int | None = None
