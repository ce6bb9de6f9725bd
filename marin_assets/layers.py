"""Parts for a `CustomModel`, with the document masks, fused kernels and sharding of the built-in models."""

import jax.numpy as jnp
from jaxtyping import Array

from marin_assets.errors import MarinError
from marin_assets.fields import reject, suggests_keywords, to_integer
from marin_assets.lm import blocks
from marin_assets.lm.config.architecture import Rope
from marin_assets.lm.config.rope_scaling import RopeScaling
from marin_assets.lm.custom import attend_for_user
from marin_assets.lm.rope import rotate

__all__ = ["attention", "rms_norm", "rope"]


@suggests_keywords
def attention(query: Array, key: Array, value: Array, segments: Array, *, sliding_window: int | None = None) -> Array:
    """Causal attention that stays inside each document, with scores divided by the square root of a head's size.

    In a run, it uses the run's kernel and splits sequences and heads over its devices.

    Args:
        query: `[batch, seq, heads, size]`.
        key: `[batch, seq, kv_heads, size]`, where `kv_heads` divides `heads`.
        value: `[batch, seq, kv_heads, value_size]`.
        segments: The document numbers that the model was called with, `[batch, seq]`.
        sliding_window: How many keys a query sees, its own included. By default all before it.

    Returns:
        The mixed values, `[batch, seq, heads, value_size]`.

    Example:
        mixed = attention(rope(query), rope(key), value, segments)
    """
    has_ranks = (query.ndim, key.ndim, value.ndim) == (4, 4, 4)
    is_aligned = query.shape[:2] == key.shape[:2] == segments.shape and key.shape[:3] == value.shape[:3]
    if not (has_ranks and is_aligned and query.shape[3] == key.shape[3] and query.shape[2] % key.shape[2] == 0):
        raise MarinError(
            "attention takes a query [batch, seq, heads, size], a key and a value [batch, seq, kv_heads, size] where "
            f"kv_heads divides heads, and segments [batch, seq]. It got {query.shape}, {key.shape}, {value.shape} and "
            f"{segments.shape}."
        )
    window = to_integer(sliding_window)
    if sliding_window is not None and (window or 0) < 1:
        reject("sliding_window", sliding_window, "None or an integer of at least 1")
    return attend_for_user(query, key.astype(query.dtype), value.astype(query.dtype), segments, window)


@suggests_keywords
def rms_norm(x: Array, gain: Array | None = None, epsilon: float = 1e-5) -> Array:
    """Divide by the root mean square of the last axis, computed in f32 whatever the type of `x`.

    Args:
        x: `[..., features]`.
        gain: Multiplies the result, `[features]`. With `norm` in its name, it gets no weight decay. By default 1.
        epsilon: Added to the mean square.

    Returns:
        An array of the shape and type of `x`.

    Example:
        normed = rms_norm(x, self.mlp_norm)
    """
    return blocks.rms_norm(x, jnp.ones(()) if gain is None else gain, epsilon)


@suggests_keywords
def rope(
    x: Array, positions: Array | None = None, *, theta: float = 10_000.0, scaling: RopeScaling | None = None
) -> Array:
    """Rotary positions, as in Llama: the two halves of each head are rotated against each other.

    Args:
        x: Queries or keys, `[batch, seq, heads, size]`, with an even `size`.
        positions: `[seq]` or `[batch, seq]`. By default 0, 1, 2 and so on. Attention depends only on distances, so
            they need not start anew in each document.
        theta: The base of the wavelengths.
        scaling: A `Llama3RopeScaling`, `YarnRopeScaling` or `LinearRopeScaling`, for a longer context.

    Returns:
        An array of the shape and type of `x`.

    Example:
        query, key = rope(query, theta=500_000), rope(key, theta=500_000)
    """
    if x.ndim != 4 or x.shape[3] % 2:
        raise MarinError(f"rope takes [batch, seq, heads, size] with an even size. It got {x.shape}.")
    positions = jnp.arange(x.shape[1]) if positions is None else jnp.asarray(positions)
    return rotate(x, jnp.atleast_2d(positions), Rope(theta, scaling))
