"""Optimizer configs as Optax transformations."""

from typing import Any

import jax
import optax

from marin_assets.lm.config import AdamConfig


def learning_rate_schedule(config: AdamConfig, steps: int) -> optax.Schedule:
    """The rate of each step, counted from 0. Warm-up starts above zero, so that no step is wasted."""
    warmup = min(int(config.warmup if config.warmup >= 1 else config.warmup * steps), steps)
    peak = config.learning_rate
    decay = optax.cosine_decay_schedule(peak, max(steps - warmup, 1), alpha=config.min_lr_ratio)
    return optax.join_schedules([lambda step: peak * (step + 1) / (warmup + 1), decay], [warmup])


def decay_mask(model: Any) -> Any:
    """By name and not by rank: stacking the layers makes matrices of the norm gains."""

    def decays(path: tuple[Any, ...], _: Any) -> bool:
        name = path[-1].name
        return name != "embedding" and not name.endswith("norm")

    return jax.tree.map_with_path(decays, model)


def build_optimizer(config: AdamConfig, steps: int) -> optax.GradientTransformation:
    adam = optax.adamw(
        learning_rate_schedule(config, steps),
        b1=config.beta1,
        b2=config.beta2,
        eps=config.epsilon,
        weight_decay=config.weight_decay,
        mask=decay_mask,
    )
    clip = optax.identity() if config.max_grad_norm is None else optax.clip_by_global_norm(config.max_grad_norm)
    return optax.chain(clip, adam)
