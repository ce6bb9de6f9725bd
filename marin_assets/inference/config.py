"""How text is scored and sampled. This imports no JAX."""

from dataclasses import dataclass
from typing import Any

from marin_assets.fields import check_integers, check_numbers, check_seed, check_text_list, reject

LONGEST_SCORED = 8192
"""The context that evaluations use at most unless they are told otherwise. Memory grows with its square."""


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    max_tokens: int = 100
    temperature: float = 0.8
    """0 takes the likeliest token."""
    top_p: float = 1.0
    stop: Any = ()
    seed: int = 0

    def __post_init__(self) -> None:
        check_integers(self, "max_tokens")
        check_numbers(self, "temperature", zero=True)
        check_numbers(self, "top_p")
        check_text_list(self, "stop")
        check_seed(self)
        if self.top_p > 1:
            reject("top_p", self.top_p, "above 0 and at most 1")
