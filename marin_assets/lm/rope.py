"""Rotary positions."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from marin_assets.lm.config.architecture import Rope
from marin_assets.lm.config.rope_scaling import Llama3RopeScaling, YarnRopeScaling

Heads = Float[Array, "batch seq heads size"]
Positions = Int[Array, "#batch seq"]


def _frequencies(size: int, rope: Rope) -> np.ndarray:
    # Rounded where transformers rounds: far into a sequence, the last bit of a frequency shows in the logits.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if (scaling := rope.scaling) is None:
        return frequencies
    # Waves that turn often within the original context stay, slow ones are stretched, and those between are blended.
    kept = np.zeros(size // 2)
    if isinstance(scaling, Llama3RopeScaling):
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    elif isinstance(scaling, YarnRopeScaling):
        kept = _kept_by_yarn(size, rope.theta, scaling)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def _kept_by_yarn(size: int, theta: float, scaling: YarnRopeScaling) -> np.ndarray:
    """YaRN blends by a wave's index, between the indices of the waves that turn `beta_fast` and `beta_slow` times."""
    first, last = (
        size / 2 * math.log(scaling.original_max_position_embeddings / (2 * math.pi * turns), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return 1 - np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)


def rotate(x: Heads, positions: Positions, rope: Rope | None, *, interleaved: bool = False) -> Heads:
    """Rotate the two halves of each head against each other or, if `interleaved`, its even and odd features."""
    if rope is None:
        return x
    frequencies = jnp.asarray(_frequencies(x.shape[-1], rope), jnp.float32)
    angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies[None, None, None]
    cos, sin, wide = jnp.cos(angles), jnp.sin(angles), x.astype(jnp.float32)
    if isinstance(rope.scaling, YarnRopeScaling):
        wide *= rope.scaling.rotated_multiplier
    first, second = (wide[..., ::2], wide[..., 1::2]) if interleaved else jnp.split(wide, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
