"""One forward pass of any model, and what losses take from it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marin_assets.lm import loss
from marin_assets.lm.any_model import Model
from marin_assets.lm.cpu.operations import matmul
from marin_assets.lm.model import Transformer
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


def inference_logits(output: Array, head: Array | None, runtime: Runtime) -> Array:
    """`to_logits` where no gradient is needed, so that our CPU kernels can read the head as it is stored."""
    if head is None or not runtime.kernels or output.dtype != jnp.float32:
        return to_logits(output, head)
    return matmul(output.reshape(-1, output.shape[-1]), head, b_transposed=True).reshape(*output.shape[:-1], -1)


class ForwardPass:
    """With `Runtime.skips_targets`, a negative target marks a position that is not scored."""

    def __init__(self, model: Model, inputs: Tokens, segments: Tokens, runtime: Runtime) -> None:
        self._output, self.auxiliary = model(inputs, segments, runtime)
        self._head, self._runtime = model.output_head, runtime

    def _regrouped(self, x: Array) -> Array:
        """From the order of the rows to that of the devices, so that no token has to move, or for a flat array back."""
        rows, length = self._output.shape[:2]
        shards, parts = self._runtime.shards("batch"), self._runtime.shards("seq")
        if parts == 1 or rows % shards or length % parts:
            return x
        sides = (parts, rows // shards) if x.ndim == 1 else (rows // shards, parts)
        return x.reshape(shards, *sides, length // parts, -1).swapaxes(1, 2)

    def _by_token(self, x: Array) -> Array:
        return self._regrouped(x).reshape(-1, *x.shape[2:])

    def logits(self) -> Float[Array, "batch seq vocab"]:
        return self._runtime.constrain(to_logits(self._output, self._head), "batch", "seq", "vocab")

    def log_probs(self, targets: Tokens) -> PerToken:
        if self._head is None:
            flat = jnp.subtract(*self._from_own_logits(self._by_token(targets)))
        else:
            flat = loss.log_probs(self._runtime, self._by_token(self._output), self._head, self._by_token(targets))
        return self._regrouped(flat).reshape(targets.shape)

    def cross_entropy(self, targets: Tokens, weights: PerToken, terms: loss.Terms) -> loss.Scalar:
        """The weighted sum over tokens. It is faster than weighting `log_probs`."""
        targets, weights = self._by_token(targets), self._by_token(weights)
        if self._head is None:
            return terms.total(*self._from_own_logits(targets), weights)
        return loss.cross_entropy(terms, self._runtime, self._by_token(self._output), self._head, targets, weights)

    def _from_own_logits(self, targets: Int[Array, " tokens"]) -> tuple[Array, Array]:
        logits = to_logits(self._by_token(self._output), None)
        log_total = jax.nn.logsumexp(logits, axis=-1)
        target_logits = jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
        if not self._runtime.skips_targets:
            return target_logits, log_total
        return jnp.where(targets >= 0, target_logits, 0), jnp.where(targets >= 0, log_total, 0)


class Sequences(NamedTuple):
    """Whole sequences, and the predictions that are asked of them. Each array is `[rows, lanes, length]`.

    A lane holds either prefix trees, in which sequences share whatever they start with, or one sequence alone.
    """

    tokens: Array
    positions: Array
    ends: Array
    """For each token, the index after its last descendant."""
    sources: Array
    """For each prediction, the index of the token that makes it."""
    targets: Array
    """The token that it should predict, or -1 after the lane's last prediction."""
    owners: Array
    """The number, within its row, of the sequence that it belongs to."""


class SequencePass(ForwardPass):
    """Its positions are the predictions of some `Sequences`, with the lanes of a row end to end."""

    def __init__(
        self, model: Model, sequences: Sequences, are_trees: bool, runtime: Runtime, temperature: float = 1.0
    ) -> None:
        lanes = Sequences._make(each.reshape(-1, each.shape[-1]) for each in sequences)
        if are_trees:
            assert isinstance(model, Transformer)
            output = model.on_trees(lanes.tokens, lanes.positions, lanes.ends, runtime)[0]
        else:
            output = model(lanes.tokens, jnp.zeros_like(lanes.tokens), runtime)[0]
        output = jax.vmap(lambda lane, sources: lane[sources])(output, lanes.sources)
        self.targets, self.owners = (each.reshape(len(each), -1) for each in (sequences.targets, sequences.owners))
        # The head is linear, so this divides the logits.
        self._output = (output / temperature).reshape(*self.targets.shape, -1)
        self._head, self._runtime = model.output_head, dataclasses.replace(runtime, skips_targets=True)

    def sums(self, values: PerToken, count: int) -> Float[Array, "rows count"]:
        """Over the predictions of each of a row's `count` sequences."""
        is_own = (self.owners[:, None] == jnp.arange(count)[None, :, None]) & (self.targets >= 0)[:, None]
        return jnp.where(is_own, values[:, None], 0).sum(axis=-1)

    def spread(self, values: Float[Array, "rows count"]) -> PerToken:
        """Each sequence's value, for each of its predictions."""
        return jnp.where(self.targets >= 0, jnp.take_along_axis(values, self.owners, axis=1), 0)
