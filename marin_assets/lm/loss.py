"""Log-probabilities and cross-entropy through the output head, a chunk of tokens at a time.

The head is most of a small model's work, and full logits can take tens of gigabytes. Each device works on its own
tokens and its own part of the vocabulary, and exchanges only a few numbers for each token.

`cross_entropy` knows each token's weight in advance, so it computes a chunk's loss and gradients in one pass.
`log_probs` learns the weights only from what is done with its result, so its backward pass computes the logits again.

With `Runtime.skips_targets`, each device moves its scored tokens to the front, and stops after the last chunk of those.
With `Runtime.kernels`, one fused kernel does all of this.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from marin_assets.lm.config.mesh import SHARDING
from marin_assets.lm.cpu.head import fused_head
from marin_assets.lm.estimates import loss_chunk_tokens
from marin_assets.lm.sharding import Runtime

Scalar = Float[Array, ""]
PerToken = Float[Array, " tokens"]
Targets = Int[Array, " tokens"]
Hidden = Float[Array, "tokens width"]
Head = Float[Array, "vocab width"]

# Past this, dividing by a sum of exponentials would leave too little of float32's range for the gradients.
_LARGEST_TOTAL = 1e20
_BY_TOKEN, _BY_VOCABULARY = PartitionSpec(SHARDING["tokens"]), PartitionSpec(SHARDING["vocab"])

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


class Terms(NamedTuple):
    """A token's loss is `z_loss * logsumexp(logits) ** 2` plus `likelihood` times its negative log-likelihood."""

    z_loss: float = 0.0
    likelihood: float = 1.0

    def total(self, target_logits: PerToken, log_total: PerToken, weights: PerToken) -> Scalar:
        return jnp.sum(weights * (self.likelihood * (log_total - target_logits) + self.z_loss * log_total**2))


def _scored_first(targets: Targets) -> tuple[Array, Array]:
    """An order of the tokens, and how many of them are scored."""
    return jnp.argsort(targets < 0, stable=True), jnp.sum(targets >= 0)


@dataclass(frozen=True)
class _Shard:
    """The work of one device."""

    runtime: Runtime
    vocab_size: int

    def _own_rows(self, head: Array, targets: Array) -> tuple[Array, Array]:
        """The targets as rows of this device's part of the head, and 1 where they are in that part."""
        if self.runtime.shards("vocab") == 1:
            return targets, jnp.ones(targets.shape)
        rows = targets - jax.lax.axis_index(SHARDING["vocab"]) * len(head)
        return jnp.clip(rows, 0, len(head) - 1), ((rows >= 0) & (rows < len(head))).astype(jnp.float32)

    def _chunks(self, head: Array, hidden: Array, targets: Array, *more: Array) -> tuple[Array, ...]:
        """Hidden states, target logits and any `more` values for each token, padded with zeros and split."""
        rows, is_own = self._own_rows(head, targets)
        target_logits = self.runtime.sum_over("vocab", is_own * _einsum("td,td->t", hidden, head[rows]))
        size = min(loss_chunk_tokens(self.runtime.platform, len(head)), len(hidden))
        padding = -len(hidden) % size
        padded = (jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1)) for x in (hidden, target_logits, *more))
        return tuple(x.reshape(-1, size, *x.shape[1:]) for x in padded)

    def _scan(self, step: Callable[..., Any], carry: Any, chunks: tuple[Array, ...], used: Array | None) -> Any:
        """`jax.lax.scan`, over only the chunks that hold the first `used` tokens. The others' outputs are zeros."""
        if used is None:
            return jax.lax.scan(step, carry, chunks)

        def one(number: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            carry, output = step(state[0], tuple(each[number] for each in chunks))
            return carry, jax.tree.map(lambda outputs, new: outputs.at[number].set(new), state[1], output)

        outputs = jax.tree.map(jnp.zeros_like, jax.eval_shape(partial(jax.lax.scan, step), carry, chunks)[1])
        if self.runtime.shards("vocab") > 1:  # Devices that exchange numbers in the loop must all go round it alike.
            used = jax.lax.pmax(used, SHARDING["tokens"])
        return jax.lax.fori_loop(0, -(-used // chunks[0].shape[1]), one, (carry, outputs))

    def _softmax(self, head: Array, hidden: Array, shift: Array | None) -> tuple[Array, Array, Array]:
        """The exponentials, their total and the logsumexp. Without a `shift`, the largest logit is subtracted."""
        logits, shards = _einsum("td,vd->tv", hidden, head), self.runtime.shards("vocab")
        if len(head) * shards > self.vocab_size:
            ids = jax.lax.axis_index(SHARDING["vocab"]) * len(head) + jnp.arange(len(head))
            logits = jnp.where(ids[None] < self.vocab_size, logits, -jnp.inf)
        shift = logits.max(axis=-1) if shift is None else shift
        shift = shift if shards == 1 else jax.lax.pmax(shift, SHARDING["vocab"])
        exponentials = jnp.exp(logits - shift[:, None])
        total = self.runtime.sum_over("vocab", exponentials.sum(axis=-1))
        return exponentials, total, shift + jnp.log(total)

    def forward(self, hidden: Array, head: Array, targets: Array) -> tuple[Array, ...]:
        """Each token's target logit and logsumexp."""
        if not self.runtime.skips_targets:
            return self._forward(hidden, head, targets, None)
        order, used = _scored_first(targets)
        outputs = self._forward(hidden[order], head, jnp.maximum(targets[order], 0), used)
        return tuple(jnp.where(targets >= 0, each[jnp.argsort(order)], 0) for each in outputs)

    def _forward(self, hidden: Array, head: Array, targets: Array, used: Array | None) -> tuple[Array, Array]:
        chunks, target_logits = self._chunks(head, hidden, targets)
        _, log_totals = self._scan(lambda _, x: (None, self._softmax(head, x[0], None)[2]), None, (chunks,), used)
        return target_logits.ravel()[: len(hidden)], log_totals.ravel()[: len(hidden)]

    def loss_and_gradients(
        self, hidden: Array, head: Array, targets: Array, weights: Array, *, terms: Terms, trains_head: bool
    ) -> tuple[Scalar, Array, Array | None]:
        if not self.runtime.skips_targets:
            return self._loss_and_gradients(hidden, head, targets, weights, None, terms, trains_head)
        order, used = _scored_first(targets)
        targets, weights = jnp.maximum(targets, 0)[order], jnp.where(targets >= 0, weights, 0)[order]
        loss, hidden_gradient, head_gradient = self._loss_and_gradients(
            hidden[order], head, targets, weights, used, terms, trains_head
        )
        return loss, hidden_gradient[jnp.argsort(order)], head_gradient

    def _loss_and_gradients(
        self, hidden: Array, head: Array, targets: Array, weights: Array, used: Any, terms: Terms, trains_head: bool
    ) -> tuple[Scalar, Array, Array | None]:
        def chunk_step(head_gradient: Array | None, chunk: tuple[Array, ...], is_safe: bool) -> Any:
            hidden, target_logits, weights = chunk
            # Shifting by the target's logit spares a pass to find the largest, but overflows on a hopeless prediction.
            exponentials, total, log_total = self._softmax(head, hidden, None if is_safe else target_logits)
            loss = terms.total(target_logits, log_total, weights)
            # Scaling the narrow operands instead of the exponentials saves a pass over the widest array.
            scale = (weights * (terms.likelihood + 2 * terms.z_loss * log_total) / total)[:, None]
            exponentials = exponentials.astype(hidden.dtype)
            if head_gradient is not None:
                head_gradient += _einsum("tv,td->vd", exponentials, (scale * hidden).astype(hidden.dtype))
            return head_gradient, (loss, scale * _einsum("tv,vd->td", exponentials, head), total)

        # The targets' own terms are sparse, so they stay out of the loop.
        rows, is_own = self._own_rows(head, targets)
        pull, chunks = -(terms.likelihood * weights * is_own)[:, None], self._chunks(head, hidden, targets, weights)

        def all_chunks(is_safe: bool) -> Any:
            start = jnp.zeros(head.shape, jnp.float32).at[rows].add(pull * hidden) if trains_head else None
            return self._scan(partial(chunk_step, is_safe=is_safe), start, chunks, used)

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
        if head_gradient is not None and _scatters(self.runtime, head):
            head_gradient = jax.lax.psum_scatter(head_gradient, SHARDING["width"], scatter_dimension=1, tiled=True)
            loss, head_gradient = (
                self.runtime.sum_over("tokens", losses.sum()),
                self.runtime.sum_over("copies", head_gradient),
            )
        else:
            loss, head_gradient = self.runtime.sum_over("tokens", (losses.sum(), head_gradient))
        return loss, self.runtime.sum_over("vocab", hidden_gradient).astype(hidden.dtype), head_gradient


def _scatters(runtime: Runtime, head: Array) -> bool:
    """Whether each device gets only its own part of the head's gradient, so that only parts cross between hosts."""
    return runtime.platform != "cpu" and runtime.shards("width") > 1 and head.shape[1] % runtime.shards("width") == 0


def _on_devices(method: Any, outputs: Any, runtime: Runtime, hidden: Array, head: Array, *per_token: Array) -> Any:
    function = partial(method, _Shard(runtime, len(head)))
    head = jnp.pad(head.astype(hidden.dtype), [(0, -len(head) % runtime.shards("vocab")), (0, 0)])
    # A pass may be shorter than `seq_len`, which alone is known to divide. The tokens that fill it up have no weight.
    more = -len(hidden) % runtime.shards("tokens")
    padded = [jnp.pad(x, [(0, more)] + [(0, 0)] * (x.ndim - 1)) for x in (hidden, *per_token)]
    inputs = (_BY_TOKEN, _BY_VOCABULARY, *[_BY_TOKEN] * len(per_token))
    results = runtime.per_device(function, inputs, outputs)(padded[0], head, *padded[1:])
    return tuple(x[: len(hidden)] if spec is _BY_TOKEN else x for x, spec in zip(results, outputs, strict=True))


def _for_kernel(runtime: Runtime, head: Array, targets: Array) -> Array:
    """The kernel skips every negative target. Otherwise one counts from the end, as an index does."""
    return targets if runtime.skips_targets else jnp.where(targets < 0, jnp.maximum(targets + len(head), 0), targets)


def _forward(runtime: Runtime, hidden: Array, head: Array, targets: Array) -> tuple[Array, Array]:
    if runtime.kernels:
        return fused_head(hidden, head, _for_kernel(runtime, head, targets))[:2]
    return _on_devices(_Shard.forward, (_BY_TOKEN, _BY_TOKEN), runtime, hidden, head, targets)


def _by_kernel(arrays: tuple[Array, ...], terms: Terms, runtime: Runtime, trains_head: bool) -> Any:
    hidden, head, targets, weights = arrays
    targets = jnp.where(weights == 0, -1, _for_kernel(runtime, head, targets))
    result = fused_head(hidden, head, targets, weights, trains_head=trains_head, **terms._asdict())
    loss = terms.total(result.target_logits, result.log_totals, jnp.where(targets < 0, 0, weights))
    head_gradient = result.head_gradient.astype(head.dtype) if trains_head else None
    return loss, (result.hidden_gradient.astype(hidden.dtype), head_gradient)


def _loss_and_gradients(arrays: tuple[Array, ...], terms: Terms, runtime: Runtime, trains_head: bool) -> Any:
    if runtime.kernels:
        return _by_kernel(arrays, terms, runtime, trains_head)
    method, head = partial(_Shard.loss_and_gradients, terms=terms, trains_head=trains_head), arrays[1]
    of_head = PartitionSpec(SHARDING["vocab"], SHARDING["width"]) if _scatters(runtime, head) else _BY_VOCABULARY
    outputs = (PartitionSpec(), _BY_TOKEN, of_head if trains_head else None)
    loss, hidden_gradient, head_gradient = _on_devices(method, outputs, runtime, *arrays)
    if trains_head:
        head_gradient = runtime.constrain(head_gradient[: len(head)].astype(head.dtype), "vocab", "width")
    return loss, (hidden_gradient, head_gradient)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def cross_entropy(
    terms: Terms, runtime: Runtime, hidden: Hidden, head: Head, targets: Targets, weights: PerToken
) -> Scalar:
    """The weighted sum of the tokens' losses."""
    target_logits, log_total = _forward(runtime, hidden, head, targets)
    return terms.total(target_logits, log_total, weights)


def _cross_entropy_forward(terms: Terms, runtime: Runtime, *arguments: Any) -> Any:
    return _loss_and_gradients(tuple(each.value for each in arguments), terms, runtime, arguments[1].perturbed)


def _cross_entropy_backward(_: Terms, __: Runtime, gradients: Any, upstream: Any) -> tuple[Array | None, ...]:
    if isinstance(upstream, SymbolicZero):
        return None, None, None, None
    return *jax.tree.map(lambda gradient: upstream.astype(gradient.dtype) * gradient, gradients), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def log_probs(runtime: Runtime, hidden: Hidden, head: Head, targets: Targets) -> PerToken:
    """The log-probability of each target."""
    # The two terms are rounded separately, which could leave a certain target just above zero.
    return jnp.minimum(jnp.subtract(*_forward(runtime, hidden, head, targets)), 0)


def _log_probs_forward(runtime: Runtime, *arguments: Any) -> Any:
    arrays = tuple(each.value for each in arguments)
    # Only arrays can reach the backward pass, so whether the head is trained travels as the presence of a key.
    return log_probs(runtime, *arrays), (arrays, {"head": None} if arguments[1].perturbed else {})


def _log_probs_backward(runtime: Runtime, saved: Any, upstream: Any) -> tuple[Array | None, ...]:
    if isinstance(upstream, SymbolicZero):
        return None, None, None
    arrays, trained = saved
    return *_loss_and_gradients((*arrays, -upstream), Terms(), runtime, "head" in trained)[1], None


cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward, symbolic_zeros=True)
log_probs.defvjp(_log_probs_forward, _log_probs_backward, symbolic_zeros=True)
