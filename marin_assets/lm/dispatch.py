"""Taking each token through its experts. Tokens are sorted by expert, and meet only their own experts' weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from marin_assets.lm.config.mesh import SHARDING
from marin_assets.lm.sharding import KEPT, Runtime

Swiglu = tuple[Array, Array, Array]
"""Each expert's gate, up and down matrix."""

_HEADROOM = 2
"""A device's first pass has room for so many times its even share of the work."""
_TPU_ROWS, _TPU_COLUMNS = (128, 512), (128, 512)
"""The smallest and largest side of a tile."""


def grouped_product(x: Array, weights: Array, sizes: Int[Array, " groups"], runtime: Runtime) -> Array:
    """The first `sizes[0]` rows times `weights[0]`, and so on. Rows after the last group may come out as anything."""
    if runtime.experts == "grouped":
        from marin_assets.lm.gpu import grouped

        return grouped.grouped_product(x, weights, sizes, runtime.interprets)
    if runtime.experts == "megablox":
        return _megablox(x, weights, sizes, runtime.interprets)
    return jax.lax.ragged_dot(x, weights, sizes)


def _megablox(x: Array, weights: Array, sizes: Array, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import megablox

    rows = _TPU_ROWS[len(x) // len(weights) >= _TPU_ROWS[1]]
    # Its backward pass swaps the matrix's sides and keeps the tile, so a tile is square.
    side = _TPU_COLUMNS[min(weights.shape[1:]) >= _TPU_COLUMNS[1]]
    padded = jnp.pad(x, [(0, -len(x) % rows), (0, 0)])
    output = megablox.gmm(padded, weights, sizes.astype(jnp.int32), x.dtype, (rows, side, side), interpret=interpret)
    return output[: len(x)]


def _swiglu(inputs: Array, experts: Swiglu, sizes: Array, runtime: Runtime, keeps: bool = True) -> Array:
    """If it `keeps` them, its products are not computed again for the gradient."""
    gate, up, down = experts

    def times(x: Array, weights: Array) -> Array:
        product = grouped_product(x, weights, sizes, runtime)
        return checkpoint_name(product, KEPT) if keeps else product

    return times(jax.nn.silu(times(inputs, gate)) * times(inputs, up), down)


@jax.custom_vjp
def _permute(rows: Array, order: Array, inverse: Array) -> Array:
    """Its gradient is another lookup. Left to JAX it would be a scattered sum, which is slow on an accelerator."""
    return rows[order]


_permute.defvjp(
    lambda rows, order, inverse: (rows[order], inverse), lambda inverse, upstream: (upstream[inverse], None, None)
)


def _with_all_experts(x: Array, chosen: Array, weights: Array, experts: Swiglu, runtime: Runtime) -> Array:
    order, count = jnp.argsort(chosen.ravel()), chosen.shape[-1]
    sizes, rows, inverse = (
        jnp.bincount(chosen.ravel(), length=len(experts[0])),
        x.reshape(-1, x.shape[-1]),
        jnp.argsort(order),
    )
    if runtime.platform == "cpu":  # Its gradients are summed in the order that was released.
        outputs = _swiglu(rows[order // count], experts, sizes, runtime, keeps=False)[inverse]
    else:
        inputs = _permute(jnp.repeat(rows, count, axis=0), order, inverse)
        outputs = _permute(_swiglu(inputs, experts, sizes, runtime), inverse, order)
    return jnp.sum(outputs.reshape(*chosen.shape, -1) * weights[..., None].astype(x.dtype), axis=-2)


def _with_own_experts(x: Array, chosen: Array, weights: Array, experts: Swiglu, runtime: Runtime) -> Array:
    """The devices along `expert` pool their tokens, each applies its own experts, and each gets its tokens' sums back.

    If more tokens want a device's experts than one pass has room for, it takes more passes. None is dropped.
    """
    axes, own, count = SHARDING["experts"], len(experts[0]), chosen.shape[-1]
    rows, chosen, weights = (
        jax.lax.all_gather(each.reshape(-1, each.shape[-1]), axes, tiled=True) for each in (x, chosen, weights)
    )
    most = len(rows) * min(count, own)
    room = min(_HEADROOM * chosen.size // runtime.shards("experts"), most)
    local = chosen.ravel() - jax.lax.axis_index(axes) * own
    local = jnp.where((local >= 0) & (local < own), local, own)
    order = jnp.pad(jnp.argsort(local)[:most], (0, -most % room)).reshape(-1, room)
    bounds = jnp.cumulative_sum(jnp.bincount(local, length=own + 1)[:own], include_initial=True)

    def add_pass(total: Array, number: Any) -> tuple[Array, None]:
        ends, tokens = jnp.clip(bounds - number * room, 0, room), order[number] // count
        is_used = (jnp.arange(room) < ends[-1])[:, None]
        outputs = _swiglu(
            jnp.where(is_used, rows[tokens], 0), experts, jnp.diff(ends), runtime, keeps=isinstance(number, int)
        )
        weighted = jnp.where(is_used, outputs, 0).astype(jnp.float32) * weights.ravel()[order[number], None]
        return total.at[tokens].add(weighted), None

    def later_passes(total: Array) -> Array:
        """They are rare, so they keep nothing, which would take its room whether they run or not."""
        return jax.lax.scan(jax.checkpoint(add_pass), total, jnp.arange(1, len(order)))[0]

    total = add_pass(jnp.zeros(rows.shape, jnp.float32), 0)[0]
    if len(order) > 1:
        total = jax.lax.cond(bounds[-1] > room, later_passes, lambda total: total, total)
    return jax.lax.psum_scatter(total.astype(x.dtype), axes, tiled=True).reshape(x.shape)


def apply_experts(
    x: Float[Array, "batch seq width"], chosen: Array, weights: Array, experts: Swiglu, runtime: Runtime
) -> Float[Array, "batch seq width"]:
    """The weighted sum of each token's SwiGLU experts."""
    gate, up, down = (weight.astype(x.dtype) for weight in experts)
    is_split = gate.shape[-1] % runtime.shards("mlp") == 0

    def on_device(x: Array, chosen: Array, weights: Array, *experts: Array) -> Array:
        apply = _with_all_experts if len(experts[0]) == len(gate) else _with_own_experts
        mixed = apply(x, chosen, weights, (experts[0], experts[1], experts[2]), runtime)
        return runtime.sum_over("mlp", mixed) if is_split else mixed

    tokens = runtime.spec(x.shape, "batch", "seq", None)
    inward, outward = runtime.spec(gate.shape, "experts", None, "mlp"), runtime.spec(down.shape, "experts", "mlp", None)
    specs = (tokens, tokens, tokens, inward, inward, outward)
    return runtime.per_device(on_device, specs, tokens)(x, chosen, weights, gate, up, down)
