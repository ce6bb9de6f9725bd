"""Qwen2 and Qwen2.5."""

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
class Qwen2Config(TransformerConfig):
    """A Llama with biases on queries, keys and values.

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
        Qwen2Config(1024, 256, 896, num_heads=4, num_kv_heads=2, num_layers=8, tie_word_embeddings=True)
    """

    hf = HfFormat("qwen2", "Qwen2ForCausalLM")
    has_qkv_bias = True
