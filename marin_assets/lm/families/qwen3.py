"""Qwen3."""

from dataclasses import dataclass

from marin_assets.fields import (
    suggests_keywords,
)
from marin_assets.lm.config.hf_format import (
    HfFormat,
)
from marin_assets.lm.config.models import TransformerConfig


@suggests_keywords
@dataclass(frozen=True)
class Qwen3Config(TransformerConfig):
    """A Llama with a norm on each query and key head.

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

    Example:
        Qwen3Config(1024, 256, 896, num_heads=4, num_kv_heads=2, num_layers=8, head_dim=128)
    """

    hf = HfFormat("qwen3", "Qwen3ForCausalLM", defaults={"rms_norm_eps": 1e-6, "head_dim": 128}, takes_any_width=True)
    has_qk_norm = True
