"""One layer of the transformer. A weight that the architecture does not have is None."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from marin_assets.lm.auxiliary import Auxiliary, no_auxiliary
from marin_assets.lm.config.architecture import AttentionKind
from marin_assets.lm.config.models import TransformerConfig
from marin_assets.lm.cpu import operations
from marin_assets.lm.dispatch import apply_experts
from marin_assets.lm.experts import route
from marin_assets.lm.rope import Heads, Positions, rotate
from marin_assets.lm.sharding import KEPT, Runtime

Hidden = Float[Array, "batch seq width"]
Result = TypeVar("Result")

_LATENT_NORM_EPSILON = 1e-6
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class LayerKind(NamedTuple):
    """All layers of a stack run the same compiled code, which picks the current one's kind of attention by `number`."""

    kinds: tuple[AttentionKind, ...]
    number: Int[Array, ""]

    def select(self, function: Callable[[AttentionKind], Result]) -> Result:
        if len(self.kinds) == 1:
            return function(self.kinds[0])
        return jax.lax.switch(self.number, [partial(function, kind) for kind in self.kinds])


Mix = Callable[[Heads, Heads, Heads, LayerKind, Any], tuple[Heads, Any]]
"""Attention proper: from queries, keys, values, the layer's kind and a memory, to the mixed values and a new memory."""


def rms_norm(x: Array, gain: Array | None, epsilon: float) -> Array:
    if gain is None:
        return x
    wide = x.astype(jnp.float32)
    scaled = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return (scaled * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)


def norm(config: TransformerConfig, x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    """The architecture's kind of norm."""
    if weight is None:
        return x
    architecture = config.architecture
    gain = weight + architecture.gain_offset if architecture.gain_offset else weight
    if architecture.norm == "rms":
        return rms_norm(x, gain, config.layer_norm_epsilon)
    centred = x.astype(jnp.float32) - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
    return _add_bias(rms_norm(centred, gain, config.layer_norm_epsilon), bias).astype(x.dtype)


def _add_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + jnp.broadcast_to(bias, x.shape).astype(x.dtype)


class LowRank(eqx.Module):
    """In a weight's place, it stands for `weight + a @ b`."""

    weight: Float[Array, "... inputs outputs"]
    a: Float[Array, "... inputs rank"]
    b: Float[Array, "... rank outputs"]

    def merged(self) -> Array:
        return self.weight + jnp.matmul(self.a, self.b, precision="highest")


class InStack(eqx.Module):
    """One layer's weight, with where it lies among those of all layers. Our CPU kernels read it there."""

    weight: Float[Array, "inputs outputs"]
    stack: Float[Array, "layers inputs outputs"]
    place: operations.Place


def _product(rows: Array, weight: Array | InStack) -> Array:
    if isinstance(weight, InStack):
        return operations.linear(rows, weight.weight, weight.stack, weight.place)
    return rows @ weight.astype(rows.dtype)


def _project(runtime: Runtime, x: Array, weight: Array | InStack | LowRank, bias: Array | None = None) -> Array:
    # With a batch axis, XLA's CPU compiler transposes the output's gradient before it computes the weight's.
    rows = x.reshape(-1, x.shape[-1]) if runtime.lean or runtime.kernels else x
    if isinstance(weight, LowRank):
        product = _product(rows, weight.weight) + _product(checkpoint_name(_product(rows, weight.a), KEPT), weight.b)
    else:
        product = _product(rows, weight)
    return _add_bias(checkpoint_name(product, KEPT).reshape(*x.shape[:-1], -1), bias)


def in_stack(block: "Block", stack: "Block", place: operations.Place) -> "Block":
    """The block, which is at that place in the stack, with an `InStack` for each weight of a linear layer."""

    def find(path: tuple[Any, ...], weight: Array, weights: Array) -> Array | InStack:
        is_linear = weight.ndim == 2 and path[-1].name != "router"
        return InStack(weight, jax.lax.stop_gradient(weights), place) if is_linear else weight

    return jax.tree.map_with_path(find, block, stack)


def _heads(x: Hidden, count: int) -> Array:
    return x.reshape(*x.shape[:2], count, -1)


class Attention(eqx.Module):
    query: Float[Array, "width heads*size"]
    key: Float[Array, "width kv_heads*size"]
    value: Float[Array, "width kv_heads*size"]
    output: Float[Array, "heads*size width"]
    query_bias: Array | None = None
    key_bias: Array | None = None
    value_bias: Array | None = None
    output_bias: Array | None = None
    query_norm: Array | None = None
    key_norm: Array | None = None

    def heads(
        self, config: TransformerConfig, x: Hidden, positions: Positions, layer: LayerKind, runtime: Runtime
    ) -> tuple[Heads, ...]:
        def normed(features: Array, count: int, weight: Array | None) -> Heads:
            if config.architecture.qk_norm == "all heads":
                return _heads(norm(config, features, weight), count)
            return norm(config, _heads(features, count), weight)

        query = normed(_project(runtime, x, self.query, self.query_bias), config.num_heads, self.query_norm)
        key = normed(_project(runtime, x, self.key, self.key_bias), config.num_kv_heads, self.key_norm)
        value = _heads(_project(runtime, x, self.value, self.value_bias), config.num_kv_heads)
        return *layer.select(lambda kind: [rotate(each, positions, kind.rope) for each in (query, key)]), value


class LatentAttention(eqx.Module):
    """Keys and values come from one narrow vector for each token, and all heads share the key's rotated part."""

    query_up: Float[Array, "query_rank heads*size"]
    latent_down: Float[Array, "width kv_rank+rope"]
    latent_norm: Float[Array, " kv_rank"]
    latent_up: Float[Array, "kv_rank heads*(size+value_size)"]
    output: Float[Array, "heads*value_size width"]
    output_bias: Array | None = None
    query_down: Array | None = None
    query_down_norm: Array | None = None

    def heads(
        self, config: TransformerConfig, x: Hidden, positions: Positions, layer: LayerKind, runtime: Runtime
    ) -> tuple[Heads, ...]:
        def rotated(features: Heads) -> Heads:
            return layer.select(lambda kind: rotate(features, positions, kind.rope, interleaved=True))

        narrow = x if self.query_down is None else _project(runtime, x, self.query_down)
        query = _project(runtime, rms_norm(narrow, self.query_down_norm, _LATENT_NORM_EPSILON), self.query_up)
        query, query_position = jnp.split(_heads(query, config.num_heads), [config.head_size], axis=-1)
        latent, key_position = jnp.split(_project(runtime, x, self.latent_down), [len(self.latent_norm)], axis=-1)
        expanded = _project(runtime, rms_norm(latent, self.latent_norm, _LATENT_NORM_EPSILON), self.latent_up)
        key, value = jnp.split(_heads(expanded, config.num_heads), [config.head_size], axis=-1)
        key_position = jnp.broadcast_to(rotated(key_position[:, :, None]), query_position.shape)
        query = jnp.concatenate([query, rotated(query_position)], axis=-1)
        return query, jnp.concatenate([key, key_position], axis=-1), value


class Mlp(eqx.Module):
    gate: Float[Array, "... width mlp"] | None = None
    up: Float[Array, "... width mlp"] = eqx.field(kw_only=True)
    down: Float[Array, "... mlp width"] = eqx.field(kw_only=True)
    up_bias: Array | None = None
    down_bias: Array | None = None

    def __call__(self, config: TransformerConfig, x: Hidden, runtime: Runtime) -> tuple[Hidden, Auxiliary]:
        up, activation = _project(runtime, x, self.up, self.up_bias), _ACTIVATIONS[config.architecture.activation]
        hidden = activation(up) if self.gate is None else activation(_project(runtime, x, self.gate)) * up
        return _project(
            runtime, runtime.constrain(hidden, "batch", "seq", "mlp"), self.down, self.down_bias
        ), no_auxiliary()


class Experts(eqx.Module):
    router: Float[Array, "width experts"]
    router_bias: Float[Array, " experts"] | None = None
    routed: Mlp = eqx.field(kw_only=True)
    shared: Mlp | None = None

    def __call__(self, config: TransformerConfig, x: Hidden, runtime: Runtime) -> tuple[Hidden, Auxiliary]:
        assert self.routed.gate is not None and config.architecture.routing is not None
        logits = jnp.matmul(x.astype(jnp.float32), self.router, precision="highest")
        chosen, weights, auxiliary = route(logits, self.router_bias, config.architecture.routing)
        routed = apply_experts(x, chosen, weights, (self.routed.gate, self.routed.up, self.routed.down), runtime)
        return routed if self.shared is None else routed + self.shared(config, x, runtime)[0], auxiliary


class Block(eqx.Module):
    attention_norm: Float[Array, " width"] | None = None
    attention: Attention | LatentAttention = eqx.field(kw_only=True)
    mlp_norm: Float[Array, " width"] | None = None
    mlp: Mlp | Experts = eqx.field(kw_only=True)
    attention_norm_bias: Array | None = None
    mlp_norm_bias: Array | None = None
    attention_output_norm: Array | None = None
    mlp_output_norm: Array | None = None

    @classmethod
    def from_weights(cls, weights: dict[str, Array]) -> "Block":
        """`weights` has the paths of `layer_shapes`."""

        def under(prefix: str) -> dict[str, Any]:
            parts = ((*path.rpartition(".")[::2], weight) for path, weight in weights.items())
            return {name: weight for parent, name, weight in parts if parent == prefix}

        attention = (LatentAttention if "attention.latent_up" in weights else Attention)(**under("attention"))
        if "mlp.router" not in weights:
            return cls(**under(""), attention=attention, mlp=Mlp(**under("mlp")))
        shared = Mlp(**under("mlp.shared")) if under("mlp.shared") else None
        experts = Experts(**under("mlp"), routed=Mlp(**under("mlp.routed")), shared=shared)
        return cls(**under(""), attention=attention, mlp=experts)

    def __call__(
        self,
        config: TransformerConfig,
        x: Hidden,
        positions: Positions,
        layer: LayerKind,
        mix: Mix,
        memory: Any,
        runtime: Runtime,
    ) -> tuple[tuple[Hidden, Any], Auxiliary]:
        normed = norm(config, x, self.attention_norm, self.attention_norm_bias)
        query, key, value = self.attention.heads(config, normed, positions, layer, runtime)
        if (multiplier := config.architecture.score_multiplier) != 1:
            query *= multiplier
        mixed, memory = mix(query, key, value, layer, memory)
        update = _project(runtime, mixed.reshape(*x.shape[:2], -1), self.attention.output, self.attention.output_bias)
        x = runtime.constrain(x + norm(config, update, self.attention_output_norm), "batch", "seq", None)
        update, auxiliary = self.mlp(config, norm(config, x, self.mlp_norm, self.mlp_norm_bias), runtime)
        x = runtime.constrain(x + norm(config, update, self.mlp_output_norm), "batch", "seq", None)
        return (x, memory), auxiliary
