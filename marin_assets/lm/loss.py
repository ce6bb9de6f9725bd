"""Cross-entropy through the output head, a chunk of tokens at a time.

The head is most of a small model's work, and full logits can take tens of gigabytes. Each chunk's loss and both its
gradients are computed in one pass, so logits are neither stored nor computed twice. Each device works on its own tokens
and its own part of the vocabulary, and exchanges only a few numbers for each token.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from marin_assets.lm.estimates import loss_chunk_tokens
from marin_assets.lm.sharding import SHARDING, Runtime

Scalar = Float[Array, ""]

# Past this, dividing by a sum of exponentials would leave too little of float32's range for the gradients.
_LARGEST_TOTAL = 1e20

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class _Shard:
    """The work of one device."""

    runtime: Runtime
    vocab_size: int
    z_loss_weight: float

    def _own_rows(self, head: Array, targets: Array) -> tuple[Array, Array]:
        """The targets as rows of this device's part of the head, and 1 where they are in that part."""
        if self.runtime.shards("vocab") == 1:
            return targets, jnp.ones(targets.shape)
        rows = targets - jax.lax.axis_index(SHARDING["vocab"]) * len(head)
        return jnp.clip(rows, 0, len(head) - 1), ((rows >= 0) & (rows < len(head))).astype(jnp.float32)

    def _chunks(self, head: Array, hidden: Array, targets: Array, weights: Array) -> tuple[Array, ...]:
        """Hidden states, target logits and weights, padded with tokens of weight zero and split."""
        rows, is_own = self._own_rows(head, targets)
        target_logits = self.runtime.sum_over("vocab", is_own * _einsum("td,td->t", hidden, head[rows]))
        size = min(loss_chunk_tokens(self.runtime.platform, len(head)), len(hidden))
        padding = -len(hidden) % size
        padded = (jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1)) for x in (hidden, target_logits, weights))
        return tuple(x.reshape(-1, size, *x.shape[1:]) for x in padded)

    def _softmax(self, head: Array, chunk: tuple[Array, ...], is_safe: bool) -> tuple[Scalar, Array, Array, Array]:
        """Shifting by the target's logit spares a pass to find the largest, but overflows on a hopeless prediction."""
        hidden, target_logits, weights = chunk
        logits, shards = _einsum("td,vd->tv", hidden, head), self.runtime.shards("vocab")
        if len(head) * shards > self.vocab_size:
            ids = jax.lax.axis_index(SHARDING["vocab"]) * len(head) + jnp.arange(len(head))
            logits = jnp.where(ids[None] < self.vocab_size, logits, -jnp.inf)
        shift = logits.max(axis=-1) if is_safe else target_logits
        shift = shift if shards == 1 else jax.lax.pmax(shift, SHARDING["vocab"])
        exponentials = jnp.exp(logits - shift[:, None])
        total = self.runtime.sum_over("vocab", exponentials.sum(axis=-1))
        log_total = shift + jnp.log(total)
        loss = jnp.sum(weights * (log_total - target_logits + self.z_loss_weight * log_total**2))
        return loss, exponentials, total, log_total

    def loss(self, hidden: Array, head: Array, targets: Array, weights: Array) -> Scalar:
        chunks = self._chunks(head, hidden, targets, weights)
        losses = jax.lax.map(lambda chunk: self._softmax(head, chunk, is_safe=True)[0], chunks)
        return self.runtime.sum_over("batch", losses.sum())

    def loss_and_gradients(self, hidden: Array, head: Array, targets: Array, weights: Array) -> tuple[Array, ...]:
        def chunk_step(head_gradient: Array, chunk: tuple[Array, ...], is_safe: bool) -> Any:
            hidden, _, weights = chunk
            loss, exponentials, total, log_total = self._softmax(head, chunk, is_safe)
            # Scaling the narrow operands instead of the exponentials saves a pass over the widest array.
            scale = (weights * (1 + 2 * self.z_loss_weight * log_total) / total)[:, None]
            exponentials = exponentials.astype(hidden.dtype)
            head_gradient += _einsum("tv,td->vd", exponentials, (scale * hidden).astype(hidden.dtype))
            return head_gradient, (loss, scale * _einsum("tv,vd->td", exponentials, head), total)

        # The targets' own terms are sparse, so they stay out of the loop.
        rows, is_own = self._own_rows(head, targets)
        pull, chunks = -(weights * is_own)[:, None], self._chunks(head, hidden, targets, weights)

        def all_chunks(is_safe: bool) -> Any:
            start = jnp.zeros(head.shape, jnp.float32).at[rows].add(pull * hidden)
            return jax.lax.scan(partial(chunk_step, is_safe=is_safe), start, chunks)

        if self.runtime.platform == "cpu" and self.runtime.shards("vocab") == 1:
            quick = all_chunks(is_safe=False)
            # A loop that runs once or never: `cond` would copy the head's gradient.
            start = ~jnp.all(quick[1][2] < _LARGEST_TOTAL), quick
            _, result = jax.lax.while_loop(
                lambda s: s[0], lambda _: (jnp.array(False), all_chunks(is_safe=True)), start
            )
        else:
            result = all_chunks(is_safe=True)
        head_gradient, (losses, expected, _) = result
        hidden_gradient = expected.reshape(-1, hidden.shape[1])[: len(hidden)] + pull * head[rows]
        loss, head_gradient = self.runtime.sum_over("batch", (losses.sum(), head_gradient))
        return loss, self.runtime.sum_over("vocab", hidden_gradient).astype(hidden.dtype), head_gradient


def _on_devices(with_gradients: bool, arrays: tuple[Array, ...], z_loss_weight: float, runtime: Runtime) -> Any:
    hidden, head, targets, weights = arrays
    shard = _Shard(runtime, len(head), z_loss_weight)
    head = jnp.pad(head.astype(hidden.dtype), [(0, -len(head) % runtime.shards("vocab")), (0, 0)])
    tokens, vocabulary = PartitionSpec(SHARDING["batch"]), PartitionSpec(SHARDING["vocab"])
    function = shard.loss_and_gradients if with_gradients else shard.loss
    outputs = (PartitionSpec(), tokens, vocabulary) if with_gradients else PartitionSpec()
    return runtime.per_device(function, (tokens, vocabulary, tokens, tokens), outputs)(hidden, head, targets, weights)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def cross_entropy(
    hidden: Float[Array, "tokens width"],
    head: Float[Array, "vocab width"],
    targets: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
    z_loss_weight: float,
    runtime: Runtime,
) -> Scalar:
    """The weighted sum over tokens of the negative log-likelihood, plus `z_loss_weight * logsumexp(logits) ** 2`."""
    return _on_devices(False, (hidden, head, targets, weights), z_loss_weight, runtime)


def _forward(
    hidden: Array, head: Array, targets: Array, weights: Array, z_loss_weight: float, runtime: Runtime
) -> tuple[Scalar, tuple[Array, Array]]:
    loss, hidden_gradient, head_gradient = _on_devices(True, (hidden, head, targets, weights), z_loss_weight, runtime)
    head_gradient = runtime.constrain(head_gradient[: len(head)].astype(head.dtype), "vocab", "width")
    return loss, (hidden_gradient, head_gradient)


def _backward(_: float, __: Runtime, gradients: tuple[Array, Array], upstream: Scalar) -> tuple[Array | None, ...]:
    return *(upstream.astype(gradient.dtype) * gradient for gradient in gradients), None, None


cross_entropy.defvjp(_forward, _backward)


def cross_entropy_of_logits(
    logits: Float[Array, "tokens vocab"], targets: Array, weights: Array, z_loss_weight: float
) -> Scalar:
    """The same, for a model that computes its own logits."""
    logits = logits.astype(jnp.float32)
    log_total = jax.nn.logsumexp(logits, axis=-1)
    target_logits = jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
    return jnp.sum(weights * (log_total - target_logits + z_loss_weight * log_total**2))
