"""How long a run is and how it draws from its caches, once their sizes are known. This imports no JAX."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from marin_assets.data.batches import count_windows
from marin_assets.data.mixture import Mixture
from marin_assets.steps.training.train_lm import TrainLm

# Past about four epochs, more of the same text helps little (Muennighoff and others, 2023).
MANY_EPOCHS = 4


@dataclass(frozen=True)
class DataSchedule:
    steps: int
    mixture: Mixture
    epochs: dict[str, float]

    @property
    def warnings(self) -> list[str]:
        return [
            f"{name} is repeated {epochs:,.1f} times" for name, epochs in self.epochs.items() if epochs > MANY_EPOCHS
        ]


def schedule_data(recipe: TrainLm, tokens: Sequence[int]) -> DataSchedule:
    """`tokens` has the size of each of the recipe's caches. An epoch is the tokens of all that are in use."""
    names = [str(cache) for cache in recipe.caches]
    weights = [
        [{str(c): w for c, w in mixture.items()}.get(name, 0.0) for name in names] for mixture in recipe.mixtures
    ]
    sizes = [count_windows(count, recipe.seq_len) for count in tokens]
    in_use = sum(size for size, *shares in zip(sizes, *weights, strict=True) if any(shares))
    steps = recipe.num_train_steps or math.ceil((recipe.num_train_epochs or 0) * in_use / recipe.batch_size)
    starts = [start * recipe.batch_size for start in recipe.stage_starts(steps)]
    mixture = Mixture(sizes, list(zip(starts, weights, strict=True)), recipe.seed)
    draws = mixture.counts(steps * recipe.batch_size)
    return DataSchedule(steps, mixture, {name: n / size for name, n, size in zip(names, draws, sizes, strict=True)})
