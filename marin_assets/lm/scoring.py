"""How well a model predicts held-out text."""

from collections.abc import Iterable

import jax

from marin_assets.lm.model import Llama
from marin_assets.lm.step import Batch, summed_loss

_summed_loss = jax.jit(summed_loss, static_argnames="precision")


def total_loss(model: Llama, batches: Iterable[Batch], precision: str = "f32") -> tuple[float, int]:
    """The summed loss in nats, and the number of tokens that it covers."""
    nats, tokens = 0.0, 0
    for batch in batches:
        nats += float(_summed_loss(model, batch, precision))
        tokens += int(batch.weights.sum())
    return nats, tokens
