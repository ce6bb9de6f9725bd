"""What a model's layers give the training loop beside their output. The loop does not look inside it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Auxiliary(NamedTuple):
    loss: Float[Array, ""]
    """Summed over sequences. It is trained on, and is no part of the loss that is logged."""
    counts: dict[str, Array]
    """Summed over the whole batch, and then handed to the model's `after_step`."""

    def followed_by(self, layers: "Auxiliary") -> "Auxiliary":
        """With that of more `layers`, whose arrays have them on a leading axis. Counts stay apart for each layer."""
        joined = {
            name: jnp.concatenate([self.counts[name], counts]) if name in self.counts else counts
            for name, counts in layers.counts.items()
        }
        return Auxiliary(self.loss + layers.loss.sum(), self.counts | joined)


class AfterStep(NamedTuple):
    updates: dict[str, Array]
    """By weight path. Each takes the place of the optimizer's update."""
    metrics: dict[str, Array]


def no_auxiliary() -> Auxiliary:
    return Auxiliary(jnp.zeros(()), {})
