"""Rotary positions, and causal attention that stays inside a document."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Heads = Float[Array, "batch seq heads size"]

_QUERY_BLOCK = 256


def rotations(length: int, size: int, theta: float) -> Float[Array, "seq size/2"]:
    frequencies = (1 / theta ** (np.arange(0, size, 2) / size)).astype(np.float32)
    return jnp.outer(jnp.arange(length, dtype=jnp.float32), jnp.asarray(frequencies))


def rotate(x: Heads, angles: Float[Array, "seq size/2"]) -> Heads:
    """Rotate the two halves of each head against each other, as `transformers` does."""
    cos, sin = jnp.cos(angles)[None, :, None], jnp.sin(angles)[None, :, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def attend(query: Heads, key: Heads, value: Heads, segments: Int[Array, "batch seq"]) -> Heads:
    """Each block of queries meets only the keys up to its end, which skips almost half of the square."""
    length, repeats = query.shape[1], query.shape[2] // key.shape[2]
    query = query.swapaxes(1, 2) / math.sqrt(query.shape[-1])
    key, value = (jnp.repeat(x.swapaxes(1, 2), repeats, axis=1) for x in (key, value))
    blocks = []
    for start in range(0, length, _QUERY_BLOCK):
        end = min(start + _QUERY_BLOCK, length)
        is_earlier = jnp.arange(start, end)[None, :, None] >= jnp.arange(end)[None, None, :]
        is_visible = is_earlier & (segments[:, start:end, None] == segments[:, None, :end])
        scores = jnp.einsum("bhqd,bhkd->bhqk", query[:, :, start:end], key[:, :, :end]).astype(jnp.float32)
        weights = jax.nn.softmax(jnp.where(is_visible[:, None], scores, -1e30), axis=-1).astype(value.dtype)
        blocks.append(jnp.einsum("bhqk,bhkd->bhqd", weights, value[:, :, :end]))
    return jnp.concatenate(blocks, axis=2).swapaxes(1, 2)
