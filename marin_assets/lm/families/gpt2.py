"""GPT-2."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets.fields import (
    suggests_keywords,
)
from marin_assets.lm.config.architecture import Architecture, AttentionKind
from marin_assets.lm.config.hf_format import (
    HfFormat,
)
from marin_assets.lm.config.models import TransformerConfig

_LAYER_MODULES = {
    "attention_norm": "ln_1",
    **dict.fromkeys(["attention.query", "attention.key", "attention.value"], "attn.c_attn"),
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}


def _with_biases(modules: dict[str, str]) -> dict[str, str]:
    weights = {ours: f"{theirs}.weight" for ours, theirs in modules.items()}
    return weights | {f"{ours}_bias": f"{theirs}.bias" for ours, theirs in modules.items()}


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class Gpt2Config(TransformerConfig):
    """GPT-2: learned positions, LayerNorm, biases everywhere and an ungated GELU MLP. It trains without dropout.

    Args:
        max_seq_len: The number of learned positions, and the default `seq_len` of a run.
        hidden_dim: The model's width.
        intermediate_dim: The width inside the MLP.
        num_heads: Query heads.
        num_kv_heads: The same as `num_heads`.
        num_layers: The model's depth.
        head_dim: Always `hidden_dim // num_heads`.
        tie_word_embeddings: Whether the embedding is also the output head.
        rope_theta: Not used: leave it out.
        rope_scaling: Not used: leave it out.
        layer_norm_epsilon: Added to the variance in each norm.

    Example:
        Gpt2Config(1024, 768, 3072, num_heads=12, num_kv_heads=12, num_layers=12)
    """

    hf = HfFormat(
        "gpt2",
        "GPT2LMHeadModel",
        keys={
            "max_seq_len": "n_positions",
            "hidden_dim": "n_embd",
            "intermediate_dim": "n_inner",
            "num_heads": "n_head",
            "num_layers": "n_layer",
            "tie_word_embeddings": "tie_word_embeddings",
            "layer_norm_epsilon": "layer_norm_epsilon",
        },
        defaults={"n_positions": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12},
        activation=("activation_function", "gelu_new", "gelu_pytorch_tanh"),
        only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
        extra=dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        has_rope=False,
        outer_tensors={
            "embedding": "transformer.wte.weight",
            "position_embedding": "transformer.wpe.weight",
            **_with_biases({"final_norm": "transformer.ln_f"}),
            "head": "lm_head.weight",
        },
        layer_prefix="transformer.h.{}.",
        layer_tensors=_with_biases(_LAYER_MODULES),
        is_transposed=False,
        optional_prefix="transformer.",
        buffers=(".attn.bias", ".attn.masked_bias"),
    )
    has_qkv_bias = True
    is_gated = False
    init_scale = 0.02

    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(
            ("num_kv_heads", self.num_kv_heads == self.num_heads, "equal to num_heads in a GPT-2"),
            ("head_dim", self.head_dim is None, "hidden_dim // num_heads in a GPT-2"),
            ("rope_theta", self.rope_theta == TransformerConfig.rope_theta, "left out: a GPT-2 has no RoPE"),
            ("rope_scaling", self.rope_scaling is None, "left out: a GPT-2 has no RoPE"),
        )

    @property
    def architecture(self) -> Architecture:
        return self._like_llama(
            attention=(AttentionKind(rope=None),) * self.num_layers,
            learns_positions=True,
            norm="layer",
            biases=("query", "key", "value", "output", "up", "down"),
            activation="gelu_tanh",
        )

    @classmethod
    def _from_hf(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"intermediate_dim": 4 * stored["n_embd"]} | super()._from_hf(stored)
