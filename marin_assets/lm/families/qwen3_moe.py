"""Qwen3 with experts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets.fields import (
    check_choice,
    check_integers,
    check_numbers,
    normalize,
    suggests_keywords,
    to_integer,
)
from marin_assets.lm.config.architecture import Architecture, Routing
from marin_assets.lm.config.hf_format import (
    LLAMA_KEYS,
    HfFormat,
)
from marin_assets.lm.config.models import TransformerConfig

_KEYS = {
    "num_experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_dim": "moe_intermediate_size",
    "normalize_routing": "norm_topk_prob",
    "mlp_only_layers": "mlp_only_layers",
}


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(TransformerConfig):
    """A Qwen3 whose MLPs are mixtures of experts, with a softmax router and no shared expert.

    Args:
        max_seq_len: The longest sequence that the model takes, and the default `seq_len` of a run.
        hidden_dim: The model's width.
        intermediate_dim: The width inside the MLP of the `mlp_only_layers`.
        num_heads: Query heads.
        num_kv_heads: Key and value heads, a divisor of `num_heads`.
        num_layers: The model's depth.
        head_dim: The features of a head. By default `hidden_dim // num_heads`.
        tie_word_embeddings: Whether the embedding is also the output head.
        rope_theta: The base of RoPE's wavelengths.
        rope_scaling: A `Llama3RopeScaling`, `YarnRopeScaling` or `LinearRopeScaling`, for a longer context.
        layer_norm_epsilon: Added to the variance in each norm.
        num_experts: The routed experts of each sparse layer.
        experts_per_token: How many of them a token takes. No token is ever dropped.
        expert_dim: The width inside an expert.
        normalize_routing: Whether the weights of a token's experts are made to sum to 1.
        mlp_only_layers: The layers, counted from 0, that keep a plain MLP.
        balance_loss_weight: The weight of the loss that evens out the experts within each sequence.

    Example:
        Qwen3MoeConfig(1024, 256, 896, 4, 2, 8, num_experts=16, experts_per_token=4, expert_dim=128)
    """

    hf = HfFormat(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        keys=LLAMA_KEYS | _KEYS,
        defaults={"rms_norm_eps": 1e-6, "num_key_value_heads": 4, "norm_topk_prob": False, "decoder_sparse_step": 1},
        takes_any_width=True,
    )
    has_qk_norm = True

    num_experts: int
    experts_per_token: int
    expert_dim: int
    normalize_routing: bool = True
    mlp_only_layers: tuple[int, ...] = ()
    balance_loss_weight: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integers(self, "num_experts", "experts_per_token", "expert_dim")
        check_numbers(self, "balance_loss_weight", zero=True)
        check_choice(self, "normalize_routing", (False, True))
        given = set(map(to_integer, self.mlp_only_layers)) if isinstance(self.mlp_only_layers, Iterable) else {None}
        self._require(
            ("experts_per_token", self.experts_per_token <= self.num_experts, "at most num_experts"),
            ("mlp_only_layers", given <= set(range(self.num_layers)), f"a list of numbers below {self.num_layers}"),
        )
        normalize(self, "mlp_only_layers", tuple(layer for layer in range(self.num_layers) if layer in given))

    @property
    def architecture(self) -> Architecture:
        routing = Routing(
            layers=tuple(layer for layer in range(self.num_layers) if layer not in self.mlp_only_layers),
            experts=self.num_experts,
            experts_per_token=self.experts_per_token,
            expert_size=self.expert_dim,
            scoring="softmax",
            normalizes=self.normalize_routing,
            loss_weight=self.balance_loss_weight,
        )
        return self._like_llama(routing=routing)

    @classmethod
    def _from_hf(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        values = super()._from_hf({"num_experts": stored.get("num_local_experts"), **stored})
        listed, period = values.get("mlp_only_layers", ()), stored["decoder_sparse_step"]
        dense = [layer for layer in range(values["num_layers"]) if layer in listed or (layer + 1) % period]
        return values | {"mlp_only_layers": dense}
