"""A run's length, and its mixtures of token caches. This imports no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets.errors import ConfigError
from marin_assets.fields import as_number, check_integers, check_numbers, check_steps_or_share, normalize, reject

Cache = Any
"""A token cache's path, or anything else that names it as a string, such as a handle."""


def _checked_weights(datasets: object) -> dict[Cache, float]:
    """In the order of their names, so that the order in which they are written changes nothing."""
    if not isinstance(datasets, Mapping) or not datasets:
        reject("datasets", datasets, "a dict from token caches to weights, or a list of (start, dict) stages")
    weights = {}
    for cache in sorted(datasets, key=str):
        weights[cache] = as_number(f"datasets: the weight of {cache}", datasets[cache], zero=True)
    if not any(weights.values()) or len(set(map(str, weights))) < len(weights):
        reject("datasets", datasets, "distinct caches with at least one weight above zero")
    return weights


@dataclass(frozen=True)
class Stage:
    """A later mixture, which takes over after `start` steps or, below 1, that share of the run."""

    start: float
    datasets: dict[Cache, float]

    def __post_init__(self) -> None:
        check_steps_or_share(self, "start")
        normalize(self, "datasets", _checked_weights(self.datasets))


@dataclass(frozen=True, kw_only=True)
class RunLength:
    num_train_steps: int | None = None
    num_train_epochs: float | None = None

    def __post_init__(self) -> None:
        if (self.num_train_steps is None) == (self.num_train_epochs is None):
            raise ConfigError("give the run's length as either num_train_steps or num_train_epochs")
        check_integers(self, "num_train_steps", optional=True)
        check_numbers(self, "num_train_epochs", optional=True)

    def describe_length(self) -> str:
        return f"{self.num_train_steps:,} steps" if self.num_train_steps else f"{self.num_train_epochs:g} epochs"


@dataclass(frozen=True, kw_only=True)
class DataSettings(RunLength):
    datasets: dict[Cache, float]
    stages: tuple[Stage, ...] = ()
    shuffle_block: int | None = None

    def __post_init__(self) -> None:
        RunLength.__post_init__(self)
        normalize(self, "datasets", _checked_weights(self.datasets))
        normalize(self, "stages", tuple(self.stages))
        check_integers(self, "shuffle_block", optional=True)

    @property
    def mixtures(self) -> list[dict[Cache, float]]:
        return [self.datasets, *(stage.datasets for stage in self.stages)]

    @property
    def caches(self) -> list[Cache]:
        """Those of every stage, each once."""
        by_name = {str(cache): cache for mixture in self.mixtures for cache in mixture}
        return [by_name[name] for name in sorted(by_name)]
