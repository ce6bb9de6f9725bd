"""The kernels as JAX functions with gradients. They need `Runtime.kernels`, which says that they are loaded."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from marin_assets.lm.rope import Heads
from marin_assets.lm.sharding import KEPT

Matrix = Float[Array, "rows columns"]

kernel_call = functools.partial(jax.ffi.ffi_call, vmap_method="sequential")
"""A user's model or loss may call them under `jax.vmap`. The kernels check no types, so their callers here do."""


class Place(NamedTuple):
    layer: Any = 0
    """Which matrix of a stack is meant."""
    tokens: Any = 2**31 - 1
    """The rows of the other operand after so many are padding. They count as zeros, and cost nothing."""


WHOLE = Place()


def matmul(
    a: Matrix,
    b: Array,
    place: Place = WHOLE,
    *,
    a_transposed: bool = False,
    b_transposed: bool = False,
    start: Any = None,
) -> Matrix:
    """`start + a @ b`, where `b` may be a stack of matrices, and stored in bf16. It has no gradient."""
    assert a.dtype == jnp.float32 and b.dtype in (jnp.float32, jnp.bfloat16), (a.dtype, b.dtype)
    assert a.shape[not a_transposed] == b.shape[-1 if b_transposed else -2], (a.shape, b.shape)
    shape = jax.ShapeDtypeStruct((a.shape[a_transposed], b.shape[-2 if b_transposed else -1]), jnp.float32)
    call = kernel_call("marin_matmul", shape, input_output_aliases={} if start is None else {3: 0})
    layout = jnp.array([*place, a_transposed, b_transposed], jnp.int32)
    return call(a, b, layout, *([] if start is None else [start]))


@jax.custom_vjp
def linear(x: Matrix, weight: Matrix, stack: Array, place: Place) -> Matrix:
    """`x @ weight`, which is at that place in `stack`. `weight` only receives the gradient, and is never copied out."""
    return matmul(x, stack, place)


def _linear_forward(*arguments: Any) -> Any:
    x, _, stack, place = jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)
    return matmul(x, stack, place), (x if arguments[1].perturbed else None, stack, place)


def _linear_backward(saved: Any, upstream: Any) -> tuple[Array | None, ...]:
    x, stack, place = saved
    if isinstance(upstream, jax.custom_derivatives.SymbolicZero):
        return None, None, None, None
    of_weight = None if x is None else matmul(x, upstream, place._replace(layer=0), a_transposed=True)
    return matmul(upstream, stack, place, b_transposed=True), of_weight, None, None


linear.defvjp(_linear_forward, _linear_backward, symbolic_zeros=True)


def attend_to_slots(
    query: Heads,
    keys: Float[Array, "slots kv_heads size"],
    values: Float[Array, "slots kv_heads value_size"],
    table: Int[Array, "batch keys"],
    is_visible: Bool[Array, "batch seq keys"],
) -> tuple[Heads, Array]:
    """The mixed values, and each query's logsumexp. `table` has the slot of each key."""
    shapes = [jax.ShapeDtypeStruct(query.shape[:3] + end, jnp.float32) for end in (values.shape[-1:], ())]
    mask = jnp.broadcast_to(is_visible, (*query.shape[:2], table.shape[1]))
    assert query.dtype == keys.dtype == values.dtype == jnp.float32 and (table.dtype, mask.dtype) == (jnp.int32, bool)
    output, log_total = kernel_call("marin_attention", shapes)(_scaled(query), keys, values, table, mask)
    return output, log_total


def _scaled(query: Heads) -> Heads:
    return query / math.sqrt(query.shape[-1])


def _as_slots(key: Heads, value: Heads) -> tuple[Array, Array, Array]:
    table = jnp.arange(math.prod(key.shape[:2]), dtype=jnp.int32).reshape(key.shape[:2])
    return key.reshape(-1, *key.shape[2:]), value.reshape(-1, *value.shape[2:]), table


@jax.custom_vjp
def attention(query: Heads, key: Heads, value: Heads, is_visible: Bool[Array, "#batch seq seq"]) -> Heads:
    return attend_to_slots(query, *_as_slots(key, value), is_visible)[0]


def _attention_forward(query: Heads, key: Heads, value: Heads, is_visible: Array) -> Any:
    output, log_total = checkpoint_name(attend_to_slots(query, *_as_slots(key, value), is_visible), KEPT)
    return output, (query, key, value, is_visible, output, log_total)


def _attention_backward(saved: Any, upstream: Heads) -> tuple[Array | None, ...]:
    query, key, value, is_visible, output, log_total = saved
    shapes = [jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in (query, query, output)]
    mask = jnp.broadcast_to(is_visible, (*query.shape[:2], key.shape[1]))
    of_query, *of_heads = kernel_call("marin_attention_gradients", shapes)(
        _scaled(query), *_as_slots(key, value), mask, output, log_total, upstream
    )
    grouped = (each.reshape(*key.shape[:3], -1, each.shape[-1]) for each in of_heads)
    # XLA adds a few slices faster than it reduces an inner axis.
    return _scaled(of_query), *(functools.reduce(jnp.add, jnp.unstack(each, axis=3)) for each in grouped), None


attention.defvjp(_attention_forward, _attention_backward)
