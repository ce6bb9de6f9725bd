"""What a model's layers give the training loop beside their output. The loop does not look inside it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Auxiliary(NamedTuple):
    loss: Float[Array, ""]
    """Summed over sequences. It is trained on, and is no part of the loss that is logged."""
    counts: dict[str, Array]
    """Summed over the whole batch, and then handed to the model's `after_step`."""


class AfterStep(NamedTuple):
    updates: dict[str, Array]
    """By weight path. Each takes the place of the optimizer's update."""
    metrics: dict[str, Array]


def no_auxiliary() -> Auxiliary:
    return Auxiliary(jnp.zeros(()), {})
