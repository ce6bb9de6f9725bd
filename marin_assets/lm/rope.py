"""Rotary positions."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from marin_assets.lm.config.models import TransformerConfig

Heads = Float[Array, "batch seq heads size"]
Positions = Int[Array, "#batch seq"]


def _frequencies(size: int, config: TransformerConfig) -> np.ndarray:
    # Rounded where transformers rounds: far into a sequence, the last bit of a frequency shows in the logits.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies = 1 / (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if (scaling := config.rope_scaling) is None:
        return frequencies
    # Waves that turn often within the original context stay, slow ones are stretched, and those between are blended.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return frequencies * (kept + (1 - kept) / scaling.factor)


def rotate(x: Heads, positions: Positions, config: TransformerConfig, *, interleaved: bool = False) -> Heads:
    """Rotate the two halves of each head against each other or, if `interleaved`, its even and odd features."""
    frequencies = jnp.asarray(_frequencies(x.shape[-1], config), jnp.float32)
    angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies[None, None, None]
    cos, sin, wide = jnp.cos(angles), jnp.sin(angles), x.astype(jnp.float32)
    first, second = (wide[..., ::2], wide[..., 1::2]) if interleaved else jnp.split(wide, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
