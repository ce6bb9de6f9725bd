"""Llama, and Marin's presets."""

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
class LlamaConfig(TransformerConfig):
    """Llama 2 and 3, and models of their shape such as SmolLM2.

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
        LlamaConfig(max_seq_len=1024, hidden_dim=256, intermediate_dim=896, num_heads=4, num_kv_heads=2, num_layers=8)
    """

    hf = HfFormat("llama", "LlamaForCausalLM")


llama_nano = LlamaConfig(512, 32, 128, num_heads=2, num_kv_heads=2, num_layers=2)
llama_30m = LlamaConfig(1024, 128, 448, num_heads=2, num_kv_heads=2, num_layers=4)
llama_75m = LlamaConfig(1024, 256, 896, num_heads=4, num_kv_heads=4, num_layers=8)
llama_150m = LlamaConfig(1024, 512, 1792, num_heads=8, num_kv_heads=8, num_layers=6)
llama_300m = LlamaConfig(1024, 768, 2688, num_heads=12, num_kv_heads=12, num_layers=12)
llama_1b = LlamaConfig(2048, 2048, 8192, num_heads=16, num_kv_heads=16, num_layers=24)
llama_8b = LlamaConfig(4096, 4096, 14336, num_heads=32, num_kv_heads=8, num_layers=32, rope_theta=500_000)
