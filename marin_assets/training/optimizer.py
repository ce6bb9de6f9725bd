"""Optimizer configs as Optax transformations."""

import inspect
from typing import Any

import jax
import optax
import optax.contrib

from marin_assets.errors import MarinError
from marin_assets.training.muon import Shardings, scale_by_split_muon
from marin_assets.training.optimizer_config import AdamConfig, CustomOptimizer, MuonConfig, OptimizerConfig, in_steps

_WSD_DECAY = 0.1


def learning_rate_schedule(config: AdamConfig, steps: int, peak: float | None = None) -> optax.Schedule:
    """The rate of each step, counted from 0. Warm-up starts above zero, so that no step is wasted."""
    peak = peak or config.learning_rate
    warmup = in_steps(config.warmup, steps)
    default_decay = {"wsd": _WSD_DECAY, "constant": 0}.get(config.lr_schedule, steps)
    decay = min(in_steps(default_decay if config.decay is None else config.decay, steps), steps - warmup)
    if config.lr_schedule == "cosine":
        falling = optax.cosine_decay_schedule(peak, max(decay, 1), alpha=config.min_lr_ratio)
    else:
        falling = optax.linear_schedule(peak, peak * config.min_lr_ratio, max(decay, 1))
    phases = [lambda step: peak * (step + 1) / (warmup + 1), optax.constant_schedule(peak), falling]
    return optax.join_schedules(phases, [warmup, steps - decay])


def _matrices(model: Any, excluded: tuple[str, ...]) -> Any:
    """By name as well as by rank: stacking the layers makes matrices of the norm gains and biases."""

    def is_wanted(path: tuple[Any, ...], weight: Any) -> bool:
        return weight.ndim > 1 and not any(word in jax.tree_util.keystr(path).lower() for word in excluded)

    return jax.tree.map_with_path(is_wanted, model)


def decay_mask(model: Any) -> Any:
    return _matrices(model, ("embed", "norm", "bias"))


def _muon_labels(model: Any) -> Any:
    is_hidden = _matrices(model, ("embed", "norm", "bias", "head", "router"))
    return jax.tree.map(lambda is_muon: "muon" if is_muon else "adam", is_hidden)


def _adamw(config: AdamConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.adamw(
        schedule, config.beta1, config.beta2, config.epsilon, weight_decay=config.weight_decay, mask=decay_mask
    )


def _muon(config: MuonConfig, steps: int, shardings: Shardings | None) -> optax.GradientTransformation:
    def each_matrix(model: Any) -> Any:
        """Leading axes are layers and experts, and each is orthogonalized by itself."""
        return jax.tree.map(lambda x: optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1), model)

    def scale_by_shape(updates: Any, _: Any) -> Any:
        return jax.tree.map(lambda x: x * max(1, x.shape[-1] / x.shape[-2]) ** 0.5, updates)

    muon = optax.chain(
        scale_by_split_muon(config.newton_schulz_steps, config.momentum, shardings)
        if shardings
        else optax.contrib.scale_by_muon(
            ns_steps=config.newton_schulz_steps, beta=config.momentum, weight_dimension_numbers=each_matrix
        ),
        optax.stateless(scale_by_shape),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(learning_rate_schedule(config, steps)),
    )
    adam = _adamw(config, learning_rate_schedule(config, steps, peak=config.adam_lr))
    return optax.partition({"muon": muon, "adam": adam}, _muon_labels)


def _custom(config: CustomOptimizer, steps: int) -> optax.GradientTransformation:
    length = {"num_train_steps": steps} if "num_train_steps" in inspect.signature(config.build).parameters else {}
    optimizer = config.build(**length, **(config.arguments or {}))
    if not isinstance(optimizer, optax.GradientTransformation):
        raise MarinError(f"{config.build.__name__} returned a {type(optimizer).__name__}, not an Optax optimizer")
    return optimizer


def build_optimizer(
    config: OptimizerConfig, steps: int, shardings: Shardings | None = None
) -> optax.GradientTransformation:
    """With the `shardings` of the weights by path, Muon moves each matrix only once. Its state is the same."""
    if isinstance(config, CustomOptimizer):
        return _custom(config, steps)
    clip = optax.identity() if config.max_grad_norm is None else optax.clip_by_global_norm(config.max_grad_norm)
    if isinstance(config, MuonConfig):
        return optax.chain(clip, _muon(config, steps, shardings))
    return optax.chain(clip, _adamw(config, learning_rate_schedule(config, steps)))
