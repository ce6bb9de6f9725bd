"""Causal attention that stays inside a document: in plain XLA, cuDNN on GPUs, and splash attention on TPUs."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from marin_assets.lm.rope import Heads
from marin_assets.lm.sharding import Runtime

Segments = Int[Array, "batch seq"]

_SMALLEST_QUERY_BLOCK = 256
_MOST_QUERY_BLOCKS = 8
_TPU_LANES = 128


def _repeat_heads(x: Heads, heads: int) -> Heads:
    return jnp.repeat(x, heads // x.shape[2], axis=2)


def _widen(x: Heads, size: int) -> Heads:
    return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, size - x.shape[-1])])


def xla_attention(query: Heads, key: Heads, value: Heads, segments: Segments) -> Heads:
    return _causal(query, key, value, lambda start, end: segments[:, start:end, None] == segments[:, None, :end])


def tree_attention(query: Heads, key: Heads, value: Heads, ends: Int[Array, "batch seq"]) -> Heads:
    """For trees laid out depth first. A token is seen by its descendants, which come before the index in `ends`."""
    return _causal(query, key, value, lambda start, end: jnp.arange(start, end)[None, :, None] < ends[:, None, :end])


def _causal(query: Heads, key: Heads, value: Heads, may_see: Callable[[int, int], Array]) -> Heads:
    """Each block of queries meets only the keys up to its end, which skips almost half of the square."""
    _, length, heads, size = query.shape
    query = query.swapaxes(1, 2) / math.sqrt(size)
    key, value = (_repeat_heads(x, heads).swapaxes(1, 2) for x in (key, value))
    block, outputs = max(_SMALLEST_QUERY_BLOCK, length // _MOST_QUERY_BLOCKS), []
    for start in range(0, length, block):
        end = min(start + block, length)
        is_earlier = jnp.arange(start, end)[None, :, None] >= jnp.arange(end)[None, None, :]
        is_visible = is_earlier & may_see(start, end)
        queries, keys = query[:, :, start:end], key[:, :, :end]
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries, keys, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(is_visible[:, None], scores, -1e30), axis=-1).astype(value.dtype)
        outputs.append(jnp.einsum("bhqk,bhkd->bhqd", weights, value[:, :, :end]))
    return jnp.concatenate(outputs, axis=2).swapaxes(1, 2)


def cudnn_attention(
    query: Heads, key: Heads, value: Heads, segments: Segments, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Heads:
    size = max(query.shape[-1], value.shape[-1])
    output = jax.nn.dot_product_attention(
        _widen(query, size),
        _widen(key, size),
        _widen(value, size),
        mask=(segments[:, :, None] == segments[:, None, :])[:, None],
        scale=1 / math.sqrt(query.shape[-1]),
        is_causal=True,
        implementation=implementation,
    )
    return output[..., : value.shape[-1]]


def splash_attention(query: Heads, key: Heads, value: Heads, segments: Segments, interpret: bool = False) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = query.shape
    block = math.gcd(length, 512)
    sizes = splash.BlockSizes(block, block, block, block, block, block, block_q_dq=block, block_kv_dq=block)
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    kernel = splash.make_splash_mha(mask, block_sizes=sizes, head_shards=1, q_seq_shards=1, interpret=interpret)
    # The TPU works on whole lanes anyway, so zeros that fill them up cost nothing.
    padded = (_widen(x, x.shape[-1] + -x.shape[-1] % _TPU_LANES) for x in (query / math.sqrt(size), key, value))
    output = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in padded), splash.SegmentIds(segments, segments))
    return output.swapaxes(1, 2)[..., : value.shape[-1]]


KERNELS: dict[str, Callable[..., Heads]] = {
    "xla": xla_attention,
    "cudnn": cudnn_attention,
    "splash": splash_attention,
}


def attend(query: Heads, key: Heads, value: Heads, segments: Segments, runtime: Runtime) -> Heads:
    """The compiler cannot split a fused kernel, so each device runs it on its own sequences and heads."""
    if key.shape[2] % runtime.shards("heads"):
        key, value = _repeat_heads(key, query.shape[2]), _repeat_heads(value, query.shape[2])
    heads = runtime.spec(query.shape, "batch", None, "heads", None)
    specs = (heads, heads, heads, runtime.spec(segments.shape, "batch", None))
    return runtime.per_device(KERNELS[runtime.attention], specs, heads)(query, key, value, segments)


def choose_attention(platform: str, precision: str, seq_len: int, probe: Callable[[str], None]) -> tuple[str, str]:
    """The fastest kernel that works here, and why. `probe` raises if a kernel cannot be compiled for this model."""
    if platform == "cpu":
        return "xla", "a CPU has no fused kernel"
    if platform == "tpu" and seq_len % _TPU_LANES:
        return "xla", f"splash attention needs a seq_len that is a multiple of {_TPU_LANES}"
    if platform == "gpu" and precision != "bf16":
        return "xla", 'cuDNN needs precision="bf16"'
    kernel = "splash" if platform == "tpu" else "cudnn"
    try:
        probe(kernel)
    except Exception as error:  # Which shapes and chips a kernel takes differs with every version of its library.
        return "xla", f"{kernel} failed: {type(error).__name__}: {str(error).strip()[:200]}"
    return kernel, "fused"


def compile_kernel(kernel: str, seq_len: int, sizes: tuple[int, int], dtype: jnp.dtype) -> None:
    """Compile a kernel's forward and backward pass for one sequence, given the sizes of a query and a value head."""
    query, value = (jax.ShapeDtypeStruct((1, seq_len, 2, size), dtype) for size in sizes)
    gradient = jax.grad(lambda *arguments: KERNELS[kernel](*arguments).sum(), argnums=(0, 1, 2))
    jax.jit(gradient).lower(query, query, value, jax.ShapeDtypeStruct((1, seq_len), jnp.int32)).compile()
