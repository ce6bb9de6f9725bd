"""Mistral."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets.fields import (
    check_integers,
    suggests_keywords,
)
from marin_assets.lm.config.architecture import Architecture
from marin_assets.lm.config.hf_format import (
    LLAMA_KEYS,
    HfFormat,
)
from marin_assets.lm.config.models import TransformerConfig


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class MistralConfig(TransformerConfig):
    """A Llama whose attention has a sliding window.

    Args:
        max_seq_len: The longest sequence that the model takes, and the default `seq_len` of a run.
        hidden_dim: The model's width.
        intermediate_dim: The width inside the MLP.
        num_heads: Query heads.
        num_kv_heads: Key and value heads, a divisor of `num_heads`.
        num_layers: The model's depth.
        head_dim: The features of a head. By default `hidden_dim // num_heads`.
        tie_word_embeddings: Whether the embedding is also the output head.
        rope_theta: The base of RoPE's wavelengths.
        rope_scaling: A `Llama3RopeScaling`, `YarnRopeScaling` or `LinearRopeScaling`, for a longer context.
        layer_norm_epsilon: Added to the variance in each norm.
        sliding_window: How many keys a query sees, its own included. None for all.

    Example:
        MistralConfig(4096, 256, 896, num_heads=4, num_kv_heads=2, num_layers=8, sliding_window=512)
    """

    hf = HfFormat(
        "mistral",
        "MistralForCausalLM",
        keys=LLAMA_KEYS | {"sliding_window": "sliding_window"},
        defaults={
            "rms_norm_eps": 1e-6,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
        },
        only={"layer_types": None},
        takes_any_width=True,
    )
    adjustable = (*TransformerConfig.adjustable, "sliding_window")

    sliding_window: int | None = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integers(self, "sliding_window", optional=True)

    @property
    def architecture(self) -> Architecture:
        return self._like_llama(self.sliding_window)

    @classmethod
    def _from_hf(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super()._from_hf(stored) | {"sliding_window": stored["sliding_window"]}  # Null means no window.
