"""Cross-entropy through the output head, a chunk of tokens at a time.

The head is most of a small model's work, and full logits can take tens of gigabytes. Each chunk's loss and both its
gradients are computed in one pass, so logits are neither stored nor computed twice.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Scalar = Float[Array, ""]

_CHUNK_TOKENS = 256
# Past this, dividing by a sum of exponentials would leave too little of float32's range for the gradients.
_LARGEST_TOTAL = 1e20


def _in_chunks(*arrays: Array) -> tuple[Array, ...]:
    """Pad with tokens of weight zero, and split."""
    padding = -len(arrays[0]) % _CHUNK_TOKENS
    padded = (jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1)) for array in arrays)
    return tuple(array.reshape(-1, _CHUNK_TOKENS, *array.shape[1:]) for array in padded)


def _softmax_parts(hidden: Array, head: Array, targets: Array, is_safe: bool) -> tuple[Array, Array, Array, Array]:
    """Shifting by the target's logit spares a pass to find the largest, but overflows on a hopeless prediction."""
    logits = jnp.einsum("td,vd->tv", hidden, head, preferred_element_type=jnp.float32)
    target_logits = jnp.einsum("td,td->t", hidden, head[targets], preferred_element_type=jnp.float32)
    shift = logits.max(axis=-1) if is_safe else target_logits
    exponentials = jnp.exp(logits - shift[:, None])
    total = exponentials.sum(axis=-1)
    log_total = shift + jnp.log(total)
    return exponentials, total, log_total, log_total - target_logits


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def cross_entropy(
    hidden: Float[Array, "tokens width"],
    head: Float[Array, "vocab width"],
    targets: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
    z_loss_weight: float = 0.0,
) -> Scalar:
    """The weighted sum over tokens of the negative log-likelihood, plus `z_loss_weight * logsumexp(logits) ** 2`."""
    head = head.astype(hidden.dtype)

    def chunk_loss(chunk: tuple[Array, ...]) -> Scalar:
        hidden, targets, weights = chunk
        _, _, log_total, losses = _softmax_parts(hidden, head, targets, is_safe=True)
        return jnp.sum(weights * (losses + z_loss_weight * log_total**2))

    return jax.lax.map(chunk_loss, _in_chunks(hidden, targets, weights)).sum()


def _forward(
    hidden: Array, head: Array, targets: Array, weights: Array, z_loss_weight: float
) -> tuple[Scalar, tuple[Array, Array]]:
    narrow_head = head.astype(hidden.dtype)

    def chunk_step(head_gradient: Array, chunk: tuple[Array, ...], is_safe: bool) -> Any:
        hidden, targets, weights = chunk
        exponentials, total, log_total, losses = _softmax_parts(hidden, narrow_head, targets, is_safe)
        # Scaling the narrow operands instead of the exponentials saves a pass over the widest array.
        scale = (weights * (1 + 2 * z_loss_weight * log_total) / total)[:, None]
        exponentials = exponentials.astype(hidden.dtype)
        expected = jnp.einsum("tv,vd->td", exponentials, narrow_head, preferred_element_type=jnp.float32)
        scaled = (scale * hidden.astype(jnp.float32)).astype(hidden.dtype)
        head_gradient += jnp.einsum("tv,td->vd", exponentials, scaled, preferred_element_type=jnp.float32)
        return head_gradient, (jnp.sum(weights * (losses + z_loss_weight * log_total**2)), scale * expected, total)

    def all_chunks(is_safe: bool) -> Any:
        # The targets' own terms are sparse, so they stay out of the loop.
        start = jnp.zeros(head.shape, jnp.float32).at[targets].add(-weights[:, None] * hidden.astype(jnp.float32))
        return jax.lax.scan(partial(chunk_step, is_safe=is_safe), start, _in_chunks(hidden, targets, weights))

    quick = all_chunks(is_safe=False)
    is_in_range = jnp.all(quick[1][2] < _LARGEST_TOTAL)
    head_gradient, (losses, expected, _) = jax.lax.cond(is_in_range, lambda: quick, lambda: all_chunks(is_safe=True))
    hidden_gradient = expected.reshape(-1, hidden.shape[1])[: len(hidden)] - weights[:, None] * head[targets]
    return losses.sum(), (hidden_gradient.astype(hidden.dtype), head_gradient.astype(head.dtype))


def _backward(_: float, gradients: tuple[Array, Array], upstream: Scalar) -> tuple[Array | None, ...]:
    return *(upstream.astype(gradient.dtype) * gradient for gradient in gradients), None, None


cross_entropy.defvjp(_forward, _backward)
