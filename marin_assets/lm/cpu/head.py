"""The fused output head as a JAX function. `head.h` says how it works, and `lm.loss` gives it its gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marin_assets.lm.cpu.operations import kernel_call

_WIDEST_VECTOR, _CHUNK_TOKENS = 16, 96
_MOST_SLICES, _SMALLEST_SLICE = 32, 192
"""Of the vocabulary. Threads share them out, and their number decides the order of some sums."""


class HeadResult(NamedTuple):
    target_logits: Float[Array, " tokens"]
    log_totals: Float[Array, " tokens"]
    """Each token's logsumexp."""
    hidden_gradient: Float[Array, "tokens width"]
    head_gradient: Float[Array, "vocab width"]
    """A gradient that was not asked for has no rows."""


def fused_head(
    hidden: Float[Array, "tokens width"],
    head: Float[Array, "vocab width"],
    targets: Int[Array, " tokens"],
    weights: Float[Array, " tokens"] | None = None,
    *,
    z_loss: float = 0.0,
    likelihood: float = 1.0,
    trains_head: bool = False,
) -> HeadResult:
    """With `weights`, also the gradients of the loss of `loss.Terms`. A token with a negative target gets zeros."""
    (tokens, own_width), vocab_size = hidden.shape, len(head)
    hidden, head = (jnp.pad(x.astype(jnp.float32), [(0, 0), (0, -own_width % _WIDEST_VECTOR)]) for x in (hidden, head))
    width, trained_rows = hidden.shape[1], vocab_size * trains_head
    slices = min(max(vocab_size // _SMALLEST_SLICE, 1), _MOST_SLICES)
    results = [(tokens,), (tokens,), (0 if weights is None else tokens, width), (trained_rows, width)]
    scratch = [(trained_rows, _CHUNK_TOKENS), (slices, _CHUNK_TOKENS, width + 2)]
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in results + scratch]
    target_logits, log_totals, of_hidden, of_head, *_ = kernel_call("marin_head", shapes)(
        hidden,
        head,
        targets.astype(jnp.int32),
        (jnp.zeros(0) if weights is None else weights).astype(jnp.float32),
        jnp.array([z_loss, likelihood], jnp.float32),
    )
    return HeadResult(target_logits, log_totals, of_hidden[:, :own_width], of_head[:, :own_width])
