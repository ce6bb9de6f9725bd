"""The transformer, for every family. Like layers are stacked and scanned, so compile time does not grow with depth."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from marin_assets.lm.attention import Segments, attend
from marin_assets.lm.auxiliary import AfterStep, Auxiliary, no_auxiliary
from marin_assets.lm.config.models import DeepSeekConfig, TransformerConfig
from marin_assets.lm.rope import Heads, Positions, rotate
from marin_assets.lm.routing import apply_experts, rebalance, route
from marin_assets.lm.sharding import Runtime

Hidden = Float[Array, "batch seq width"]
Linear = Callable[..., Array]
"""Makes a new matrix `[..., inputs, outputs]` of the shape that it is given."""
Mix = Callable[[Heads, Heads, Heads, Any], tuple[Heads, Any]]
"""Attention proper: from queries, keys, values and a memory to the mixed values and the new memory."""

_EMBEDDING_SCALE = 0.02
_LATENT_NORM_EPSILON = 1e-6
_UNROLLED_LAYERS = 4  # So few layers both compile and run faster without a loop.


def _initializer(config: TransformerConfig, key: PRNGKeyArray) -> Linear:
    numbers = itertools.count()

    def linear(*shape: int, scale: float | None = None) -> Array:
        noise = jax.random.truncated_normal(jax.random.fold_in(key, next(numbers)), -3, 3, shape, jnp.float32)
        return noise * (scale or config.init_scale or 1 / math.sqrt(shape[-2]))

    return linear


def rms_norm(x: Array, gain: Array | None, epsilon: float) -> Array:
    if gain is None:
        return x
    wide = x.astype(jnp.float32)
    scaled = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return (scaled * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)


def project(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = x @ weight.astype(x.dtype)
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape).astype(x.dtype)


def _heads(x: Hidden, count: int) -> Array:
    return x.reshape(*x.shape[:2], count, -1)


class Attention(eqx.Module):
    config: TransformerConfig = eqx.field(static=True)
    query: Float[Array, "width heads*size"]
    key: Float[Array, "width kv_heads*size"]
    value: Float[Array, "width kv_heads*size"]
    output: Float[Array, "heads*size width"]
    query_bias: Array | None
    key_bias: Array | None
    value_bias: Array | None
    query_norm: Array | None
    key_norm: Array | None

    def __init__(self, config: TransformerConfig, linear: Linear) -> None:
        self.config = config
        width, size = config.hidden_dim, config.head_size
        queries, keys = config.num_heads * size, config.num_kv_heads * size
        self.query, self.key, self.value = linear(width, queries), linear(width, keys), linear(width, keys)
        self.output = linear(queries, width)
        biases = (jnp.zeros(features) if config.has_qkv_bias else None for features in (queries, keys, keys))
        self.query_bias, self.key_bias, self.value_bias = biases
        self.query_norm, self.key_norm = (jnp.ones(size) if config.has_qk_norm else None for _ in range(2))

    def heads(self, x: Hidden, positions: Positions) -> tuple[Heads, Heads, Heads]:
        config = self.config
        query = _heads(project(x, self.query, self.query_bias), config.num_heads)
        key = _heads(project(x, self.key, self.key_bias), config.num_kv_heads)
        value = _heads(project(x, self.value, self.value_bias), config.num_kv_heads)
        query = rotate(rms_norm(query, self.query_norm, config.layer_norm_epsilon), positions, config)
        key = rotate(rms_norm(key, self.key_norm, config.layer_norm_epsilon), positions, config)
        return query, key, value


class LatentAttention(eqx.Module):
    """Keys and values come from one narrow vector for each token, and all heads share the key's rotated part."""

    config: DeepSeekConfig = eqx.field(static=True)
    query_up: Float[Array, "query_rank heads*size"]
    latent_down: Float[Array, "width kv_rank+rope"]
    latent_norm: Float[Array, " kv_rank"]
    latent_up: Float[Array, "kv_rank heads*(size+value_size)"]
    output: Float[Array, "heads*value_size width"]
    query_down: Array | None
    query_down_norm: Array | None

    def __init__(self, config: DeepSeekConfig, linear: Linear) -> None:
        self.config = config
        width, heads = config.hidden_dim, config.num_heads
        self.query_down = linear(width, config.query_rank) if config.query_rank else None
        self.query_down_norm = jnp.ones(config.query_rank) if config.query_rank else None
        self.query_up = linear(config.query_rank or width, heads * (config.head_size + config.rope_dim))
        self.latent_down, self.latent_norm = linear(width, config.kv_rank + config.rope_dim), jnp.ones(config.kv_rank)
        self.latent_up = linear(config.kv_rank, heads * (config.head_size + config.value_size))
        self.output = linear(heads * config.value_size, width)

    def heads(self, x: Hidden, positions: Positions) -> tuple[Heads, Heads, Heads]:
        config = self.config
        narrow = x if self.query_down is None else project(x, self.query_down)
        query = _heads(
            project(rms_norm(narrow, self.query_down_norm, _LATENT_NORM_EPSILON), self.query_up), config.num_heads
        )
        query, query_position = jnp.split(query, [config.head_size], axis=-1)
        latent, key_position = jnp.split(project(x, self.latent_down), [config.kv_rank], axis=-1)
        expanded = project(rms_norm(latent, self.latent_norm, _LATENT_NORM_EPSILON), self.latent_up)
        key, value = jnp.split(_heads(expanded, config.num_heads), [config.head_size], axis=-1)
        key_position = jnp.broadcast_to(
            rotate(key_position[:, :, None], positions, config, interleaved=True), query_position.shape
        )
        query = jnp.concatenate([query, rotate(query_position, positions, config, interleaved=True)], axis=-1)
        return query, jnp.concatenate([key, key_position], axis=-1), value


class Mlp(eqx.Module):
    gate: Float[Array, "... width mlp"] | None
    up: Float[Array, "... width mlp"]
    down: Float[Array, "... mlp width"]

    def __init__(self, config: TransformerConfig, linear: Linear, size: int, copies: tuple[int, ...] = ()) -> None:
        self.gate = linear(*copies, config.hidden_dim, size) if config.is_gated else None
        self.up, self.down = linear(*copies, config.hidden_dim, size), linear(*copies, size, config.hidden_dim)

    def __call__(self, x: Hidden, runtime: Runtime) -> tuple[Hidden, Auxiliary]:
        up = project(x, self.up)
        hidden = jax.nn.relu(up) if self.gate is None else jax.nn.silu(project(x, self.gate)) * up
        return project(runtime.constrain(hidden, "batch", None, "mlp"), self.down), no_auxiliary()


class Experts(eqx.Module):
    config: DeepSeekConfig = eqx.field(static=True)
    router: Float[Array, "width experts"]
    router_bias: Float[Array, " experts"]
    routed: Mlp
    shared: Mlp

    def __init__(self, config: DeepSeekConfig, linear: Linear) -> None:
        self.config = config
        self.router, self.router_bias = linear(config.hidden_dim, config.num_experts), jnp.zeros(config.num_experts)
        self.routed = Mlp(config, linear, config.expert_dim, copies=(config.num_experts,))
        self.shared = Mlp(config, linear, config.expert_dim * config.num_shared_experts)

    def __call__(self, x: Hidden, runtime: Runtime) -> tuple[Hidden, Auxiliary]:
        assert self.routed.gate is not None
        logits = jnp.matmul(x.astype(jnp.float32), self.router, precision="highest")
        chosen, weights, balance = route(logits, self.router_bias, self.config)
        routed = apply_experts(x, chosen, weights, (self.routed.gate, self.routed.up, self.routed.down), runtime)
        return routed + self.shared(x, runtime)[0], balance


class Block(eqx.Module):
    attention_norm: Float[Array, " width"]
    attention: Attention | LatentAttention
    mlp_norm: Float[Array, " width"]
    mlp: Mlp | Experts

    def __init__(self, config: TransformerConfig, key: PRNGKeyArray, is_sparse: bool) -> None:
        linear = _initializer(config, key)
        self.attention_norm, self.mlp_norm = jnp.ones(config.hidden_dim), jnp.ones(config.hidden_dim)
        if isinstance(config, DeepSeekConfig):
            self.attention = LatentAttention(config, linear)
            self.mlp = Experts(config, linear) if is_sparse else Mlp(config, linear, config.intermediate_dim)
        else:
            self.attention, self.mlp = Attention(config, linear), Mlp(config, linear, config.intermediate_dim)

    def __call__(
        self, x: Hidden, positions: Positions, mix: Mix, memory: Any, runtime: Runtime
    ) -> tuple[Any, Auxiliary]:
        epsilon = self.attention.config.layer_norm_epsilon
        mixed, memory = mix(*self.attention.heads(rms_norm(x, self.attention_norm, epsilon), positions), memory)
        x += project(mixed.reshape(*x.shape[:2], -1), self.attention.output)
        x = runtime.constrain(x, "batch", None, None)
        update, balance = self.mlp(rms_norm(x, self.mlp_norm, epsilon), runtime)
        return (runtime.constrain(x + update, "batch", None, None), memory), balance


class Transformer(eqx.Module):
    config: TransformerConfig = eqx.field(static=True)
    embedding: Float[Array, "vocab width"]
    dense: Block | None
    sparse: Block | None
    """Each holds its layers along a leading axis."""
    final_norm: Float[Array, " width"]
    head: Float[Array, "vocab width"] | None

    def __init__(self, config: TransformerConfig, vocab_size: int, key: PRNGKeyArray) -> None:
        def stack(keys: PRNGKeyArray, is_sparse: bool) -> Block | None:
            return jax.vmap(lambda key: Block(config, key, is_sparse))(keys) if len(keys) else None

        keys = jax.random.split(key, config.num_layers + 1)
        dense = config.num_dense_layers if isinstance(config, DeepSeekConfig) else config.num_layers
        linear, width = _initializer(config, keys[-1]), config.hidden_dim
        self.config = config
        self.embedding = linear(vocab_size, width, scale=_EMBEDDING_SCALE)
        self.dense, self.sparse = stack(keys[:dense], is_sparse=False), stack(keys[dense:-1], is_sparse=True)
        self.final_norm = jnp.ones(width)
        head_scale = config.init_scale or 1 / math.sqrt(width)
        self.head = None if config.tie_word_embeddings else linear(vocab_size, width, scale=head_scale)

    @property
    def output_head(self) -> Float[Array, "vocab width"]:
        return self.embedding if self.head is None else self.head

    def __call__(
        self, tokens: Int[Array, "batch seq"], segments: Segments, runtime: Runtime
    ) -> tuple[Hidden, Auxiliary]:
        """The final hidden states. The loss applies the head itself, so that full logits never exist."""

        def mix(query: Heads, key: Heads, value: Heads, _: None) -> tuple[Heads, None]:
            return attend(query, key, value, segments, runtime), None

        return self.run(tokens, jnp.arange(tokens.shape[1])[None], mix, None, runtime)[:2]

    def run(
        self, tokens: Int[Array, "batch seq"], positions: Positions, mix: Mix, memory: Any, runtime: Runtime
    ) -> tuple[Hidden, Auxiliary, Any]:
        """The layers, with the caller's own attention. `memory` passes through `mix` from each layer to the next."""

        def layer(carried: tuple[Hidden, Any], block: Block) -> tuple[Any, Auxiliary]:
            return block(carried[0], positions, mix, carried[1], runtime)

        x = runtime.constrain(self.embedding, "vocab", None)[tokens]
        x, balance = runtime.constrain(x.astype(runtime.dtype), "batch", None, None), no_auxiliary()
        unroll = self.config.num_layers <= _UNROLLED_LAYERS and not runtime.remat
        for blocks in (self.dense, self.sparse):
            if blocks is not None:
                body = jax.checkpoint(layer, prevent_cse=False) if runtime.remat else layer
                (x, memory), balances = jax.lax.scan(body, (x, memory), blocks, unroll=unroll)
                balance = Auxiliary(balance.loss + balances.loss.sum(), balances.counts)
        return rms_norm(x, self.final_norm, self.config.layer_norm_epsilon), balance, memory

    def after_step(self, counts: dict[str, Array]) -> AfterStep:
        return rebalance(counts, self.config) if isinstance(self.config, DeepSeekConfig) else AfterStep({}, {})

    def logits(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        """For one document in each row."""
        return self(tokens, jnp.zeros_like(tokens), Runtime())[0] @ self.output_head.T
