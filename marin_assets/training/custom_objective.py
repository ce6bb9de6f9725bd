"""The user's own loss on next-token batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from marin_assets.errors import MarinError
from marin_assets.fields import name_of
from marin_assets.lm.any_model import Model
from marin_assets.lm.forward import Batch, ForwardPass, PerToken
from marin_assets.lm.loss import Scalar, Terms
from marin_assets.lm.sharding import Runtime
from marin_assets.training.metrics import is_built_in_metric
from marin_assets.training.objective import Loss, NextToken


class ModelView:
    """A model as the user's function sees it. All calls with the step's own inputs share one forward pass."""

    def __init__(self, model: Model, batch: Batch, runtime: Runtime, vocab_size: int) -> None:
        self._model, self._batch, self._runtime, self._vocab_size = model, batch, runtime, vocab_size
        # Made here and not on first use, which may be inside a transformation of the user's that it would not outlive.
        self.forward = ForwardPass(model, batch.inputs, batch.segments, runtime)

    def _forward_on(self, batch: Batch) -> ForwardPass:
        if batch.inputs is self._batch.inputs and batch.segments is self._batch.segments:
            return self.forward
        return ForwardPass(self._model, batch.inputs, batch.segments, self._runtime)

    def log_probs(self, batch: Batch) -> PerToken:
        """Of the targets. The logits exist only a chunk at a time."""
        return self._forward_on(batch).log_probs(batch.targets)

    def logits(self, batch: Batch) -> Float[Array, "batch seq vocab"]:
        """Models that share a tokenizer may pad their vocabularies differently, so all get the trained one's size."""
        logits = self._forward_on(batch).logits()[..., : self._vocab_size]
        return jnp.pad(logits, [(0, 0), (0, 0), (0, self._vocab_size - logits.shape[-1])], constant_values=-1e9)


@dataclass(eq=False, kw_only=True)
class UserLoss(NextToken):
    function: Callable[..., Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    constants: dict[str, Model] = field(default_factory=dict)
    """The frozen models among the function's arguments."""

    def loss(self, model: Model, batch: Batch, shares: Array, constants: Any, runtime: Runtime) -> Loss:
        view = ModelView(model, batch, runtime, model.vocab_size)
        frozen = {name: ModelView(other, batch, runtime, model.vocab_size) for name, other in constants.items()}
        result = self.function(view, batch, **self.arguments, **frozen)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        losses, metrics = result if is_pair else (result, {})
        if taken := [name for name in metrics if not isinstance(name, str) or is_built_in_metric(name)]:
            raise MarinError(f"{name_of(self.function)} cannot log a metric called {taken[0]!r}. Give it another name.")
        value = self._mean("a loss", losses, shares)
        if self.z_loss_weight:
            value += view.forward.cross_entropy(batch.targets, shares, Terms(self.z_loss_weight, likelihood=0))
        means = {name: self._mean(f"the metric {name!r}", values, shares) for name, values in metrics.items()}
        return Loss(value, means, view.forward.auxiliary)

    def _mean(self, what: str, values: Any, shares: PerToken) -> Scalar:
        if (shape := getattr(values, "shape", None)) != shares.shape:
            found = f"of shape {shape}" if shape is not None else f"of type {type(values).__name__}"
            raise MarinError(
                f"{name_of(self.function)} returned {what} {found}, not one value for each token, {shares.shape}. "
                "It must return the tokens' losses, or those and a dict of metrics. The loop takes the means."
            )
        return jnp.sum(shares * jnp.where(shares == 0, 0, values.astype(jnp.float32)))
