"""Choosing the experts of each token, and keeping their loads even. No token is ever dropped."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marin_assets.lm.auxiliary import AfterStep, Auxiliary
from marin_assets.lm.config.architecture import Routing


def route(
    logits: Float[Array, "batch seq experts"], bias: Float[Array, " experts"] | None, routing: Routing
) -> tuple[Int[Array, "batch seq chosen"], Float[Array, "batch seq chosen"], Auxiliary]:
    """Each token's experts and their weights. The bias sways the choice, and never the weights."""
    scores = jax.nn.sigmoid(logits) if routing.scoring == "sigmoid" else jax.nn.softmax(logits)
    preferences = scores if bias is None else scores + bias[None, None]
    if routing.groups_per_token < routing.groups:
        grouped = preferences.reshape(*scores.shape[:2], routing.groups, -1)
        _, groups = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=-1), routing.groups_per_token)
        is_open = jax.nn.one_hot(groups, routing.groups).sum(axis=-2) > 0
        preferences = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)
    _, chosen = jax.lax.top_k(preferences, routing.experts_per_token)
    weights = jnp.take_along_axis(scores, chosen, axis=-1)
    if routing.normalizes:
        weights /= weights.sum(axis=-1, keepdims=True) + 1e-20

    counts = jax.nn.one_hot(chosen, routing.experts).sum(axis=(1, 2))
    relative_load = counts / counts.mean(axis=-1, keepdims=True)
    mean_score = jnp.mean(scores / (scores.sum(axis=-1, keepdims=True) + 1e-20), axis=1)
    penalty = routing.loss_weight * jnp.sum(relative_load * mean_score)
    return chosen, routing.scale * weights, Auxiliary(penalty, {"expert_loads": counts.sum(axis=0)})


def rebalance(counts: dict[str, Array], routing: Routing | None) -> AfterStep:
    """The routing bias has no gradient. It moves toward the experts that had too few of the step's tokens."""
    if routing is None or not counts:
        return AfterStep({}, {})
    loads = counts["expert_loads"]
    mean = loads.mean(axis=-1, keepdims=True)
    updates = (
        {} if routing.bias_rate is None else {"sparse.mlp.router_bias": routing.bias_rate * jnp.sign(mean - loads)}
    )
    return AfterStep(updates, {"expert_overload": jnp.max(loads / mean)})
