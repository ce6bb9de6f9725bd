"""OLMo 2."""

from dataclasses import dataclass

from marin_assets.fields import (
    suggests_keywords,
)
from marin_assets.lm.config.architecture import Architecture
from marin_assets.lm.config.hf_format import (
    LLAMA_LAYER_TENSORS,
    HfFormat,
)
from marin_assets.lm.config.models import TransformerConfig

_NORMS = {
    "attention_output_norm": "post_attention_layernorm.weight",
    "mlp_output_norm": "post_feedforward_layernorm.weight",
}


@suggests_keywords
@dataclass(frozen=True)
class Olmo2Config(TransformerConfig):
    """OLMo 2: a Llama with its norms after attention and the MLP, and one across all query heads and all key heads.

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
        Olmo2Config(1024, 256, 896, num_heads=4, num_kv_heads=4, num_layers=8, rope_theta=500_000)
    """

    hf = HfFormat(
        "olmo2",
        "Olmo2ForCausalLM",
        defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 2048},
        extra={"pad_token_id": None},  # Their default would make padding of an ordinary token.
        layer_tensors=LLAMA_LAYER_TENSORS | _NORMS,
    )
    has_qk_norm = True

    @property
    def architecture(self) -> Architecture:
        return self._like_llama(norms_inputs=False, norms_outputs=True, qk_norm="all heads")
