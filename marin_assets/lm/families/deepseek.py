"""DeepSeek-V3."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets.fields import (
    check_choice,
    check_integers,
    check_numbers,
    normalize,
    suggests_keywords,
)
from marin_assets.lm.config.architecture import Architecture, Latents, Routing
from marin_assets.lm.config.hf_format import (
    LLAMA_KEYS,
    LLAMA_LAYER_TENSORS,
    HfFormat,
    mlp_tensors,
)
from marin_assets.lm.config.models import TransformerConfig
from marin_assets.lm.config.rope_scaling import YarnRopeScaling

_KEYS = {
    "head_dim": "qk_nope_head_dim",
    "value_dim": "v_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "kv_rank": "kv_lora_rank",
    "query_rank": "q_lora_rank",
    "num_experts": "n_routed_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_dim": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "num_dense_layers": "first_k_dense_replace",
    "num_groups": "n_group",
    "groups_per_token": "topk_group",
    "normalize_routing": "norm_topk_prob",
    "routed_scale": "routed_scaling_factor",
}
_TENSORS = {
    "attention.query_down": "self_attn.q_a_proj.weight",
    "attention.query_down_norm": "self_attn.q_a_layernorm.weight",
    "attention.latent_down": "self_attn.kv_a_proj_with_mqa.weight",
    "attention.latent_norm": "self_attn.kv_a_layernorm.weight",
    "attention.latent_up": "self_attn.kv_b_proj.weight",
    "mlp.router_bias": "mlp.gate.e_score_correction_bias",
    **mlp_tensors("mlp.shared", "mlp.shared_experts"),
}


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(TransformerConfig):
    """DeepSeek-V3's design: latent attention, and routed and shared experts after some dense layers.

    Args:
        max_seq_len: The longest sequence that the model takes, and the default `seq_len` of a run.
        hidden_dim: The model's width.
        intermediate_dim: The width inside the MLP of the dense layers.
        num_heads: Query heads.
        num_kv_heads: The same as `num_heads`.
        num_layers: The model's depth.
        head_dim: The features of a query or key head that have no position. By default `hidden_dim // num_heads`.
        tie_word_embeddings: Whether the embedding is also the output head.
        rope_theta: The base of RoPE's wavelengths.
        rope_scaling: A `YarnRopeScaling`, for a longer context.
        layer_norm_epsilon: Added to the variance in each norm.
        num_experts: The routed experts of each sparse layer.
        experts_per_token: How many of them a token takes. No token is ever dropped.
        expert_dim: The width inside an expert.
        kv_rank: The width of the latent from which keys and values come.
        rope_dim: The features of a query or key head that have a position.
        query_rank: The width of a latent for the queries. By default they have none.
        value_dim: The features of a value head. By default `head_dim`.
        num_shared_experts: Experts that every token takes.
        num_dense_layers: The first layers, which have a plain MLP.
        num_groups: The groups that the experts form.
        groups_per_token: A token takes experts only from so many of its best groups.
        normalize_routing: Whether the weights of a token's experts are made to sum to 1.
        routed_scale: Multiplies those weights.
        balance_rate: How far each step moves the routing bias of an expert that had too many or too few tokens.
        balance_loss_weight: The weight of the loss that evens out the experts within each sequence.

    Example:
        DeepSeekConfig(
            1024, 256, 896, 4, 4, 6, num_experts=8, experts_per_token=2, expert_dim=128, kv_rank=64, rope_dim=32
        )
    """

    hf = HfFormat(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        keys=LLAMA_KEYS | _KEYS,
        only={"rope_interleave": True},
        extra={"num_nextn_predict_layers": 0},
        layer_tensors=LLAMA_LAYER_TENSORS | _TENSORS,
    )

    num_experts: int
    experts_per_token: int
    expert_dim: int
    kv_rank: int
    rope_dim: int
    query_rank: int | None = None
    value_dim: int | None = None
    num_shared_experts: int = 1
    num_dense_layers: int = 1
    num_groups: int = 1
    groups_per_token: int = 1
    normalize_routing: bool = True
    routed_scale: float = 1.0
    balance_rate: float = 1e-3
    balance_loss_weight: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integers(self, "num_experts", "experts_per_token", "expert_dim", "kv_rank", "rope_dim")
        check_integers(self, "num_shared_experts", "num_groups", "groups_per_token")
        check_integers(self, "query_rank", "value_dim", optional=True)
        check_integers(self, "num_dense_layers", minimum=0)
        check_numbers(self, "routed_scale")
        check_numbers(self, "balance_rate", "balance_loss_weight", zero=True)
        check_choice(self, "normalize_routing", (False, True))
        group = self.num_experts // self.num_groups
        self._require(
            ("num_kv_heads", self.num_kv_heads == self.num_heads, "equal to num_heads with latent attention"),
            ("rope_dim", self.rope_dim % 2 == 0, "even"),
            ("rope_scaling", isinstance(self.rope_scaling, YarnRopeScaling | None), "None or YaRN in a DeepSeek"),
            ("num_dense_layers", self.num_dense_layers <= self.num_layers, "at most num_layers"),
            ("num_experts", group >= 2 and group * self.num_groups == self.num_experts, "2 or more for each group"),
            ("groups_per_token", self.groups_per_token <= self.num_groups, "at most num_groups"),
            ("experts_per_token", self.experts_per_token <= group * self.groups_per_token, "at most those in reach"),
        )
        if self.value_dim == self.head_size:
            normalize(self, "value_dim", None)

    @property
    def value_size(self) -> int:
        """The features of a value head, whether `value_dim` is given or not."""
        return self.value_dim or self.head_size

    @property
    def architecture(self) -> Architecture:
        latents = Latents(
            kv_rank=self.kv_rank, query_rank=self.query_rank, rope_size=self.rope_dim, value_size=self.value_size
        )
        routing = Routing(
            layers=tuple(range(self.num_dense_layers, self.num_layers)),
            experts=self.num_experts,
            experts_per_token=self.experts_per_token,
            expert_size=self.expert_dim,
            shared_size=self.expert_dim * self.num_shared_experts,
            scoring="sigmoid",
            groups=self.num_groups,
            groups_per_token=self.groups_per_token,
            normalizes=self.normalize_routing,
            scale=self.routed_scale,
            bias_rate=self.balance_rate,
            loss_weight=self.balance_loss_weight,
        )
        yarn = self.rope_scaling
        multiplier = yarn.latent_score_multiplier if isinstance(yarn, YarnRopeScaling) else 1.0
        return self._like_llama(latents=latents, routing=routing, score_multiplier=multiplier)

    @property
    def layer_tensors(self) -> Mapping[str, str]:
        name = "q_b_proj" if self.query_rank else "q_proj"
        return {**self.hf.layer_tensors, "attention.query_up": f"self_attn.{name}.weight"}

    def _to_hf(self) -> dict[str, Any]:
        return super()._to_hf() | {"v_head_dim": self.value_size}
