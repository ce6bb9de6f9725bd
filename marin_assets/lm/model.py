"""The Llama. Its layers are stacked along a leading axis and scanned, so compile time does not grow with depth."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from marin_assets.lm.attention import attend, rotate, rotations
from marin_assets.lm.config import LlamaConfig

Hidden = Float[Array, "batch seq width"]


def _normal(key: PRNGKeyArray, shape: tuple[int, ...], scale: float) -> Array:
    return scale * jax.random.truncated_normal(key, -3, 3, shape, jnp.float32)


def _linear(key: PRNGKeyArray, inputs: int, outputs: int) -> Array:
    return _normal(key, (inputs, outputs), 1 / math.sqrt(inputs))


def rms_norm(x: Array, gain: Array, epsilon: float) -> Array:
    wide = x.astype(jnp.float32)
    scaled = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return (scaled * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)


def project(x: Array, weight: Array) -> Array:
    return x @ weight.astype(x.dtype)


class Block(eqx.Module):
    attention_norm: Float[Array, " width"]
    query: Float[Array, "width heads*size"]
    key: Float[Array, "width kv_heads*size"]
    value: Float[Array, "width kv_heads*size"]
    output: Float[Array, "heads*size width"]
    mlp_norm: Float[Array, " width"]
    gate: Float[Array, "width mlp"]
    up: Float[Array, "width mlp"]
    down: Float[Array, "mlp width"]

    def __init__(self, config: LlamaConfig, key: PRNGKeyArray) -> None:
        keys = iter(jax.random.split(key, 7))
        width, kv_width = config.hidden_dim, config.num_kv_heads * config.head_dim
        self.attention_norm, self.mlp_norm = jnp.ones(width), jnp.ones(width)
        self.query, self.output = _linear(next(keys), width, width), _linear(next(keys), width, width)
        self.key, self.value = _linear(next(keys), width, kv_width), _linear(next(keys), width, kv_width)
        self.gate = _linear(next(keys), width, config.intermediate_dim)
        self.up = _linear(next(keys), width, config.intermediate_dim)
        self.down = _linear(next(keys), config.intermediate_dim, width)

    def __call__(self, x: Hidden, segments: Int[Array, "batch seq"], config: LlamaConfig) -> Hidden:
        normed = rms_norm(x, self.attention_norm, config.layer_norm_epsilon)
        query, key, value = (
            project(normed, weight).reshape(*x.shape[:2], -1, config.head_dim)
            for weight in (self.query, self.key, self.value)
        )
        angles = rotations(x.shape[1], config.head_dim, config.rope_theta)
        attended = attend(rotate(query, angles), rotate(key, angles), value, segments)
        x = x + project(attended.reshape(x.shape), self.output)
        normed = rms_norm(x, self.mlp_norm, config.layer_norm_epsilon)
        return x + project(jax.nn.silu(project(normed, self.gate)) * project(normed, self.up), self.down)


class Llama(eqx.Module):
    config: LlamaConfig = eqx.field(static=True)
    embedding: Float[Array, "vocab width"]
    blocks: Block
    final_norm: Float[Array, " width"]
    head: Float[Array, "vocab width"]

    def __init__(self, config: LlamaConfig, vocab_size: int, key: PRNGKeyArray) -> None:
        embedding_key, blocks_key, head_key = jax.random.split(key, 3)
        self.config = config
        self.embedding = _normal(embedding_key, (vocab_size, config.hidden_dim), 0.02)
        self.blocks = jax.vmap(lambda key: Block(config, key))(jax.random.split(blocks_key, config.num_layers))
        self.final_norm = jnp.ones(config.hidden_dim)
        self.head = _normal(head_key, (vocab_size, config.hidden_dim), 1 / math.sqrt(config.hidden_dim))

    def __call__(
        self, tokens: Int[Array, "batch seq"], segments: Int[Array, "batch seq"], dtype: DTypeLike = jnp.float32
    ) -> Hidden:
        """The final hidden states. The loss applies the head itself, so that full logits never exist."""
        x = self.embedding[tokens].astype(dtype)
        is_shallow = self.config.num_layers <= 4  # Unrolled, so few layers both compile and run faster.
        x, _ = jax.lax.scan(lambda x, block: (block(x, segments, self.config), None), x, self.blocks, unroll=is_shallow)
        return rms_norm(x, self.final_norm, self.config.layer_norm_epsilon)

    def logits(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        return self(tokens, jnp.zeros_like(tokens)) @ self.head.T
