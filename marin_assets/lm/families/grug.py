"""Grug."""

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
class GrugConfig(TransformerConfig):
    """Marin's plainest model: a Llama with an ungated ReLU MLP, whose weights start at a scale of 0.02.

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
        GrugConfig(1024, 256, 896, num_heads=4, num_kv_heads=4, num_layers=8)
    """

    # It has no class of its own in transformers, but is an Arcee with another activation.
    hf = HfFormat("arcee", "ArceeForCausalLM", defaults={"rms_norm_eps": 1e-5}, activation=("hidden_act", "relu"))
    is_gated = False
    init_scale = 0.02


grug_30m = GrugConfig(1024, 128, 448, num_heads=2, num_kv_heads=2, num_layers=4)
