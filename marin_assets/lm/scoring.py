"""How well a model predicts held-out text."""

from collections.abc import Iterable
from functools import partial

import jax

from marin_assets.lm.custom import Model
from marin_assets.lm.sharding import Runtime
from marin_assets.lm.step import Batch, full_precision, summed_loss


@partial(jax.jit, static_argnames="runtime")
def _score(model: Model, batch: Batch, runtime: Runtime) -> tuple[jax.Array, jax.Array]:
    with full_precision(runtime):
        return summed_loss(model, batch, runtime)[0], batch.weights.sum()


def total_loss(model: Model, batches: Iterable[Batch], runtime: Runtime) -> tuple[float, int]:
    """The summed loss in nats, and the number of tokens that it covers."""
    scores = [jax.device_get(_score(model, batch, runtime)) for batch in batches]
    return sum(float(nats) for nats, _ in scores), sum(int(tokens) for _, tokens in scores)
