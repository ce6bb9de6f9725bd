"""Group relative policy optimization (Shao and others, 2024), as an objective.

Each batch is sampled from the current weights and makes one update, so the ratio of a token's probability to that at
sampling is 1 and is never clipped. The loss is a mean over all the step's completion tokens, as in DAPO.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from marin_assets.inference.packing import Scored
from marin_assets.lm.any_model import Model
from marin_assets.lm.auxiliary import no_auxiliary
from marin_assets.lm.forward import SequencePass, Sequences
from marin_assets.lm.loss import Terms
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime
from marin_assets.training.objective import Loss
from marin_assets.training.sequence_rows import OnSequences, RowLayout, count_inputs, tree_size

_DEVIATION_FLOOR = 1e-4


class Rollouts(NamedTuple):
    """A step's samples, one group after another."""

    samples: list[Scored]
    rewards: Float[np.ndarray, "prompts group"]
    metrics: dict[str, float]


class SampleBatch(NamedTuple):
    sequences: Sequences
    advantages: Float[Array, "rows samples"]
    weights: Float[Array, "rows samples"]
    """Each sample's number of tokens."""


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """Exactly zero in a group whose rewards are all equal, however their mean is rounded."""
    wide = rewards.astype(np.float64)
    scaled = (wide - wide.mean(axis=1, keepdims=True)) / (wide.std(axis=1, ddof=1, keepdims=True) + _DEVIATION_FLOOR)
    return np.where(np.ptp(wide, axis=1, keepdims=True) > 0, scaled, 0)


@dataclass(eq=False, kw_only=True)
class Grpo(OnSequences):
    rollouts: Callable[[int, Model], Rollouts]
    """Those of step `number + 1`, from the current weights."""
    layout: RowLayout
    runtime: Runtime
    temperature: float
    kl_weight: float = 0.0
    freeze: Sequence[str] = ()
    constants: Model | None = None
    """The reference for `kl_weight`. Without one, that is the model without its adapter."""
    samples = True

    def row_shapes(self) -> SampleBatch:
        per_sample: Any = jax.ShapeDtypeStruct((self.layout.capacity,), "float32")
        return SampleBatch(self.layout.row_shapes(), per_sample, per_sample)

    def read(self, number: int, rows: list[int]) -> tuple[()]:
        return ()

    def prepare(self, number: int, data: Any, model: Model) -> tuple[SampleBatch, dict[str, float]]:
        samples, rewards, metrics = self.rollouts(number, model)
        advantages = advantages_of(rewards).ravel()
        lengths = np.array([len(sample.tokens) - sample.given for sample in samples])
        # Without a KL term, a sample with no advantage has no gradient, and counts only in the number of tokens.
        is_needed = (advantages != 0) | (self.kl_weight > 0)
        advantages *= lengths[is_needed].sum() / lengths.sum()
        groups = np.arange(len(samples)).reshape(rewards.shape)
        parts = [part for group in groups for part in self._split(group[is_needed[group]].tolist(), samples)]
        arranged = self.layout.arrange([[samples[index] for index in part] for part in parts])

        def read(rows: list[int]) -> SampleBatch:
            members = [[index for part in arranged[row] for index in parts[part]] for row in rows]
            values = np.zeros((2, len(rows), self.layout.capacity), np.float32)
            for place, indices in enumerate(members):
                values[:, place, : len(indices)] = advantages[indices], lengths[indices]
            return SampleBatch(self.layout.fill([[samples[index] for index in row] for row in members]), *values)

        batch = self.runtime.place_rows(self.layout.rows, read)
        return batch, metrics | {
            "reward": float(rewards.mean(dtype=np.float64)),
            "reward_std": float(rewards.std(axis=1, ddof=1, dtype=np.float64).mean()),
            "equal_reward_share": float(np.mean(np.ptp(rewards, axis=1) == 0)),
            "completion_tokens": float(lengths.mean()),
            "tokens": float(lengths.sum() + count_inputs(batch.sequences)),
        }

    def _split(self, group: list[int], samples: list[Scored]) -> list[list[int]]:
        """As many of a group's samples together as fit a row, where they share their prompt."""
        parts: list[list[int]] = []
        for index in sorted(group, key=lambda index: samples[index]):
            grown = [samples[each] for each in (*parts[-1], index)] if parts and self.layout.are_trees else None
            if grown and tree_size(grown) <= self.layout.lengths[-1]:
                parts[-1].append(index)
            else:
                parts.append([index])
        return parts

    def loss(self, model: Model, batch: SampleBatch, shares: Array, constants: Any, runtime: Runtime) -> Loss:
        def forward_pass(model: Model) -> SequencePass:
            return SequencePass(model, batch.sequences, self.layout.are_trees, runtime, self.temperature)

        forward = forward_pass(model)
        shares, advantages = forward.spread(shares / jnp.maximum(batch.weights, 1)), forward.spread(batch.advantages)
        if not self.kl_weight:
            # It has the loss's gradient, and needs one pass through the head where `log_probs` needs two.
            weighted = forward.cross_entropy(forward.targets, shares * advantages, Terms())
            return Loss(weighted - jax.lax.stop_gradient(weighted) - jnp.sum(shares * advantages), {}, no_auxiliary())
        if constants is None:
            assert isinstance(model, Transformer)
            constants = model.with_adapter(None)
        log_probs = forward.log_probs(forward.targets)
        gap = forward_pass(constants).log_probs(forward.targets) - log_probs
        ratio, kl = jnp.exp(log_probs - jax.lax.stop_gradient(log_probs)), jnp.expm1(gap) - gap
        loss = jnp.sum(shares * ratio * (self.kl_weight * kl - advantages))
        return Loss(loss, {"kl": jnp.sum(shares * kl)}, no_auxiliary())
