"""One forward pass of any model, and what losses take from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marin_assets.lm import loss
from marin_assets.lm.any_model import Model
from marin_assets.lm.sharding import Runtime

Tokens = Int[Array, "batch seq"]
PerToken = Float[Array, "batch seq"]


class Batch(NamedTuple):
    inputs: Tokens
    targets: Tokens
    """The token that follows each input."""
    segments: Tokens
    """Attention stays among positions with the same number."""
    weights: PerToken
    """1 for a target that is learned, and 0 for one that is not."""


def to_logits(output: Array, head: Array | None) -> Array:
    """In f32. A model without a `head` has computed them itself."""
    if head is None:
        return output.astype(jnp.float32)
    return jnp.einsum("...d,vd->...v", output, head.astype(output.dtype), preferred_element_type=jnp.float32)


class ForwardPass:
    def __init__(self, model: Model, inputs: Tokens, segments: Tokens, runtime: Runtime) -> None:
        self._output, self.auxiliary = model(inputs, segments, runtime)
        self._rows, self._head = self._output.reshape(-1, self._output.shape[-1]), model.output_head
        self._runtime = runtime

    def logits(self) -> Float[Array, "batch seq vocab"]:
        return self._runtime.constrain(to_logits(self._output, self._head), "batch", None, "vocab")

    def log_probs(self, targets: Tokens) -> PerToken:
        if self._head is None:
            return jnp.subtract(*self._from_own_logits(targets)).reshape(targets.shape)
        return loss.log_probs(self._runtime, self._rows, self._head, targets.ravel()).reshape(targets.shape)

    def cross_entropy(self, targets: Tokens, weights: PerToken, terms: loss.Terms) -> loss.Scalar:
        """The weighted sum over tokens. It is faster than weighting `log_probs`."""
        if self._head is None:
            return terms.total(*self._from_own_logits(targets), weights.ravel())
        return loss.cross_entropy(terms, self._runtime, self._rows, self._head, targets.ravel(), weights.ravel())

    def _from_own_logits(self, targets: Tokens) -> tuple[Array, Array]:
        logits = to_logits(self._rows, None)
        log_total = jax.nn.logsumexp(logits, axis=-1)
        return jnp.take_along_axis(logits, targets.ravel()[:, None], axis=-1)[:, 0], log_total
