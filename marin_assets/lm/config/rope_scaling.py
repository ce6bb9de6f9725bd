"""Ways to stretch rotary positions over a longer context. Fields have the names that `transformers` gives them."""

import math
from dataclasses import dataclass
from typing import ClassVar

from marin_assets.fields import check_choice, check_integers, check_numbers, suggests_keywords


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class Llama3RopeScaling:
    """Slows the long wavelengths of RoPE, as Llama 3.1 does.

    Args:
        factor: How much the longest wavelengths are stretched.
        low_freq_factor: Waves that turn fewer times than this in the original context are stretched in full.
        high_freq_factor: Waves that turn more often than this stay as they are. Those between are blended.
        original_max_position_embeddings: The context that the model was first trained on.

    Example:
        LlamaConfig(65536, 512, 1792, 8, 8, 6, rope_theta=500_000, rope_scaling=Llama3RopeScaling(factor=8))
    """

    rope_type: ClassVar[str] = "llama3"

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        check_numbers(self, "factor", "high_freq_factor")
        check_numbers(self, "low_freq_factor", below=self.high_freq_factor)
        check_integers(self, "original_max_position_embeddings")


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class YarnRopeScaling:
    """YaRN: slows the long wavelengths of RoPE and sharpens attention, as Qwen and DeepSeek do for long contexts.

    Args:
        factor: The new context over the original one.
        original_max_position_embeddings: The context that the model was first trained on.
        beta_fast: Waves that turn more often than this in the original context stay as they are.
        beta_slow: Waves that turn fewer times than this are stretched in full. Those between are blended.
        attention_factor: Multiplies the rotated queries and keys. By default `0.1 * log(factor) + 1`.
        mscale: With `mscale_all_dim`, DeepSeek's way to give `attention_factor`: the weight of the logarithm in its
            numerator.
        mscale_all_dim: The same for its denominator. In a DeepSeek, that also multiplies whole queries and keys.
        truncate: Whether the blend starts and ends at whole features.

    Example:
        yarn = YarnRopeScaling(factor=4, original_max_position_embeddings=1024)
        Qwen3Config(4096, 512, 1792, 8, 4, 6, rope_scaling=yarn)
    """

    rope_type: ClassVar[str] = "yarn"

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        check_numbers(self, "factor", "beta_fast", "beta_slow")
        check_numbers(self, "attention_factor", optional=True)
        check_numbers(self, "mscale", "mscale_all_dim", zero=True, optional=True)
        check_integers(self, "original_max_position_embeddings")
        check_choice(self, "truncate", (False, True))

    def _magnitude(self, weight: float | None) -> float:
        return 1 + 0.1 * (weight or 0) * math.log(max(self.factor, 1))

    @property
    def rotated_multiplier(self) -> float:
        """Of the features of queries and keys that are rotated."""
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)
        return self.attention_factor or self._magnitude(1)

    @property
    def latent_score_multiplier(self) -> float:
        """Of the scores of latent attention, where only some features are rotated."""
        return self._magnitude(self.mscale_all_dim) ** 2


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class LinearRopeScaling:
    """Slows every wavelength of RoPE alike, as the larger Gemma 3 models do.

    Args:
        factor: What positions are divided by.

    Example:
        Gemma3Config(8192, 512, 2048, 4, 1, 6, rope_scaling=LinearRopeScaling(factor=8))
    """

    rope_type: ClassVar[str] = "linear"

    factor: float

    def __post_init__(self) -> None:
        check_numbers(self, "factor")


RopeScaling = Llama3RopeScaling | YarnRopeScaling | LinearRopeScaling
