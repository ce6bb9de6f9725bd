"""Optimizers and their learning-rate schedules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from marin_assets.fields import check_call, check_choice, check_integers, check_numbers, check_steps_or_share, reject


def in_steps(steps_or_share: float, total: int) -> int:
    """Below 1, a number is a share of the run."""
    return min(int(steps_or_share if steps_or_share >= 1 else steps_or_share * total + 1e-9), total)


@dataclass(frozen=True, kw_only=True)
class AdamConfig:
    """AdamW. Norms, biases and embeddings get no weight decay."""

    name: ClassVar[str] = "AdamW"

    learning_rate: float = 6e-4
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    max_grad_norm: float | None = 1.0
    lr_schedule: str = "cosine"
    warmup: float = 0.01
    """A number of steps, or below 1 a share of the run."""
    decay: float | None = None
    """The same for the decay, which ends with the run. By default it follows the warm-up; for `wsd` it is 0.1."""
    min_lr_ratio: float = 0.1

    def __post_init__(self) -> None:
        check_numbers(self, "learning_rate", "epsilon")
        check_numbers(self, "max_grad_norm", optional=True)
        check_numbers(self, "weight_decay", "min_lr_ratio", zero=True)
        check_numbers(self, "beta1", "beta2", zero=True, below=1)
        check_choice(self, "lr_schedule", ("cosine", "linear", "constant", "wsd"))
        check_steps_or_share(self, "warmup")
        if self.decay is not None:
            check_steps_or_share(self, "decay")
        if self.decay is not None and self.lr_schedule == "constant":
            reject("decay", self.decay, "None with a constant schedule")
        if self.min_lr_ratio > 1:
            reject("min_lr_ratio", self.min_lr_ratio, "at most 1")


@dataclass(frozen=True, kw_only=True)
class MuonConfig(AdamConfig):
    """Muon for the layers' matrices, and AdamW at `adam_lr` for everything else. Both follow one schedule."""

    name = "Muon"

    learning_rate: float = 0.02
    adam_lr: float = 6e-4
    momentum: float = 0.95
    newton_schulz_steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, "adam_lr")
        check_numbers(self, "momentum", zero=True, below=1)
        check_integers(self, "newton_schulz_steps")


@dataclass(frozen=True)
class CustomOptimizer:
    """The user's own Optax transformation, made by `build(**arguments)`.

    If `build` has a parameter `num_train_steps`, it also gets the length of the run.
    """

    build: Callable[..., Any]
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_call(self, supplied="num_train_steps")

    @property
    def name(self) -> str:
        return self.build.__name__


OptimizerConfig = AdamConfig | CustomOptimizer
