"""Gemma 3, for text."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets.fields import (
    check_integers,
    check_numbers,
    normalize,
    suggests_keywords,
)
from marin_assets.lm.config.architecture import Architecture, AttentionKind, Rope
from marin_assets.lm.config.hf_format import (
    LLAMA_KEYS,
    LLAMA_LAYER_TENSORS,
    HfFormat,
    UnsupportedSetting,
    read_scaling,
    rope_parameters,
)
from marin_assets.lm.config.models import TransformerConfig

_SLIDING, _FULL = "sliding_attention", "full_attention"
_KEYS = {
    **{name: name for name in ("sliding_window", "sliding_window_pattern", "layer_types", "query_pre_attn_scalar")},
    "local_rope_theta": "rope_local_base_freq",
}
# Published configs leave out many of these.
_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 26,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
}
_NORMS = {
    "attention_output_norm": "post_attention_layernorm.weight",
    "mlp_norm": "pre_feedforward_layernorm.weight",
    "mlp_output_norm": "post_feedforward_layernorm.weight",
}


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class Gemma3Config(TransformerConfig):
    """Gemma 3: layers with a sliding window between some without, a gated GELU, and norms around every part.

    Args:
        max_seq_len: The longest sequence that the model takes, and the default `seq_len` of a run.
        hidden_dim: The model's width.
        intermediate_dim: The width inside the MLP.
        num_heads: Query heads.
        num_kv_heads: Key and value heads, a divisor of `num_heads`.
        num_layers: The model's depth.
        head_dim: The features of a head. By default `hidden_dim // num_heads`.
        tie_word_embeddings: Whether the embedding is also the output head.
        rope_theta: The base of RoPE's wavelengths in the layers with full attention.
        rope_scaling: A `LinearRopeScaling`, `YarnRopeScaling` or `Llama3RopeScaling` for those layers.
        layer_norm_epsilon: Added to the variance in each norm.
        sliding_window: How many keys a query sees in a sliding layer, its own included.
        sliding_window_pattern: Every layer whose number, counted from 1, is a multiple of this has full attention.
        layer_types: In the place of a pattern, `"sliding_attention"` or `"full_attention"` for each layer.
        local_rope_theta: The base of RoPE's wavelengths in the sliding layers.
        query_pre_attn_scalar: Scores are divided by its square root. By default the features of a head.

    Example:
        Gemma3Config(4096, 256, 1024, num_heads=4, num_kv_heads=1, num_layers=6, sliding_window=512)
    """

    hf = HfFormat(
        "gemma3_text",
        "Gemma3ForCausalLM",
        keys=LLAMA_KEYS | _KEYS,
        defaults=_DEFAULTS,
        activation=("hidden_activation", "gelu_pytorch_tanh", "gelu_new"),
        only={"attn_logit_softcapping": None, "final_logit_softcapping": None, "use_bidirectional_attention": False},
        extra={"pad_token_id": None},  # Their default would make padding of an ordinary token.
        layer_tensors=LLAMA_LAYER_TENSORS | _NORMS,
    )
    has_qk_norm = True
    adjustable = (*TransformerConfig.adjustable, "sliding_window", "local_rope_theta")

    tie_word_embeddings: bool = True
    rope_theta: float = 1_000_000.0
    layer_norm_epsilon: float = 1e-6
    sliding_window: int = 4096
    sliding_window_pattern: int = 6
    layer_types: tuple[str, ...] | None = None
    local_rope_theta: float = 10_000.0
    query_pre_attn_scalar: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integers(self, "sliding_window", "sliding_window_pattern")
        check_integers(self, "query_pre_attn_scalar", optional=True)
        check_numbers(self, "local_rope_theta")
        types = self._types(self.sliding_window_pattern) if self.layer_types is None else self.layer_types
        are_types = isinstance(types, list | tuple) and all(each in (_SLIDING, _FULL) for each in types)
        self._require(
            ("layer_types", are_types and len(types) == self.num_layers, f"{_SLIDING!r} or {_FULL!r} for each layer"),
            ("rope_scaling", getattr(self.rope_scaling, "truncate", True), "truncated: transformers knows no other"),
        )
        # A list that follows a pattern is that pattern, so that one model has one config.
        patterns = (self.sliding_window_pattern, *range(1, self.num_layers + 2))
        pattern = next((each for each in patterns if self._types(each) == tuple(types)), None)
        normalize(self, "layer_types", None if pattern else tuple(types))
        normalize(self, "sliding_window_pattern", pattern or self.sliding_window_pattern)
        if self.query_pre_attn_scalar == self.head_size:
            normalize(self, "query_pre_attn_scalar", None)

    def _types(self, pattern: int) -> tuple[str, ...]:
        return tuple(_SLIDING if (layer + 1) % pattern else _FULL for layer in range(self.num_layers))

    @property
    def architecture(self) -> Architecture:
        kinds = {
            _FULL: AttentionKind(self._rope),
            _SLIDING: AttentionKind(Rope(self.local_rope_theta), self.sliding_window),
        }
        return self._like_llama(
            attention=tuple(kinds[each] for each in self.layer_types or self._types(self.sliding_window_pattern)),
            gain_offset=1.0,
            norms_outputs=True,
            activation="gelu_tanh",
            embedding_multiplier=math.sqrt(self.hidden_dim),
            score_multiplier=math.sqrt(self.head_size / (self.query_pre_attn_scalar or self.head_size)),
        )

    def _to_hf(self) -> dict[str, Any]:
        return super()._to_hf() | {
            "layer_types": list(self.layer_types or self._types(self.sliding_window_pattern)),
            "query_pre_attn_scalar": self.query_pre_attn_scalar or self.head_size,
            "rope_parameters": {
                _FULL: rope_parameters(self._rope),
                _SLIDING: rope_parameters(Rope(self.local_rope_theta)),
            },
        }

    @classmethod
    def _from_hf(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        full, sliding = ((stored.get("rope_parameters") or {}).get(kind) or {} for kind in (_FULL, _SLIDING))
        if read_scaling(sliding, stored) is not None:
            raise UnsupportedSetting(f"rope_parameters.{_SLIDING}", sliding)
        values = super()._from_hf(
            {**stored, "rope_scaling": full | (stored.get("rope_scaling") or {}), "rope_parameters": None}
        )
        return values | {"local_rope_theta": sliding.get("rope_theta", stored["rope_local_base_freq"])}
