"""Our model configs as `config.json`, and back. This imports no JAX."""

import dataclasses
from typing import Any

from marin_assets.errors import MarinError
from marin_assets.lm.config.models import (
    DeepSeekConfig,
    GrugConfig,
    Llama3RopeScaling,
    LlamaConfig,
    Qwen2Config,
    Qwen3Config,
    TransformerConfig,
)

CUSTOM_TYPE = "marin_custom"

# Grug has no class of its own in transformers, but is an Arcee with another activation.
_FAMILIES: dict[str, tuple[type[TransformerConfig], str]] = {
    "llama": (LlamaConfig, "LlamaForCausalLM"),
    "qwen2": (Qwen2Config, "Qwen2ForCausalLM"),
    "qwen3": (Qwen3Config, "Qwen3ForCausalLM"),
    "arcee": (GrugConfig, "ArceeForCausalLM"),
    "deepseek_v3": (DeepSeekConfig, "DeepseekV3ForCausalLM"),
}
_NAMES = {
    "max_seq_len": "max_position_embeddings",
    "hidden_dim": "hidden_size",
    "intermediate_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "num_layers": "num_hidden_layers",
    "head_dim": "head_dim",
    "tie_word_embeddings": "tie_word_embeddings",
    "layer_norm_epsilon": "rms_norm_eps",
}
_DEEPSEEK_NAMES = {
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
# Switches that would change the logits, with the only value that our model has.
_FIXED = {
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleave": True,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}


def _names(family: type[TransformerConfig]) -> dict[str, str]:
    return _NAMES | _DEEPSEEK_NAMES if issubclass(family, DeepSeekConfig) else _NAMES


def _activation(family: type[TransformerConfig]) -> str:
    return "silu" if family.is_gated else "relu"


def to_hf_config(config: TransformerConfig) -> dict[str, Any]:
    model_type = next(name for name, (family, _) in _FAMILIES.items() if isinstance(config, family))
    ours = {**vars(config), "head_dim": config.head_size, "value_dim": getattr(config, "value_size", None)}
    scaling = config.rope_scaling and {"rope_type": "llama3", **dataclasses.asdict(config.rope_scaling)}
    rope = {"rope_type": "default", **(scaling or {}), "rope_theta": config.rope_theta}
    return {
        "architectures": [_FAMILIES[model_type][1]],
        "model_type": model_type,
        **{theirs: ours[name] for name, theirs in _names(type(config)).items()},
        "hidden_act": _activation(type(config)),
        # transformers 4 reads the first three of these, and 5 the last two.
        "rope_theta": config.rope_theta,
        **({"rope_scaling": scaling} if scaling else {}),
        "torch_dtype": "float32",
        "rope_parameters": rope,
        "dtype": "float32",
        **({"num_nextn_predict_layers": 0} if isinstance(config, DeepSeekConfig) else {}),
    }


def from_hf_config(stored: dict[str, Any], label: str) -> TransformerConfig:
    if stored.get("model_type") not in _FAMILIES:
        raise MarinError(f"{label} is of type {stored.get('model_type')!r}; supported are {', '.join(_FAMILIES)}")
    family = _FAMILIES[stored["model_type"]][0]
    rope = {**(stored.get("rope_scaling") or {}), **(stored.get("rope_parameters") or {})}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    fixed = {**_FIXED, "hidden_act": _activation(family)}
    given = {**stored, **rope}
    unsupported = {name: given[name] for name, value in fixed.items() if given.get(name) not in (None, value)}
    if unsupported := unsupported | ({} if rope_type in ("default", "llama3") else {"rope_type": rope_type}):
        raise MarinError(
            f"{label} uses {', '.join(f'{k}={v!r}' for k, v in unsupported.items())}, which is not supported"
        )
    # Where transformers' defaults are not ours.
    values: dict[str, Any] = {"layer_norm_epsilon": 1e-5 if family is GrugConfig else 1e-6}
    values |= {"num_kv_heads": stored.get("num_attention_heads")} | ({"head_dim": 128} if family is Qwen3Config else {})
    values |= {name: stored[theirs] for name, theirs in _names(family).items() if stored.get(theirs) is not None}
    try:
        if rope_type == "llama3":
            values["rope_scaling"] = Llama3RopeScaling(
                **{f.name: rope[f.name] for f in dataclasses.fields(Llama3RopeScaling)}
            )
        return family(**values, rope_theta=given.get("rope_theta", 10_000.0))
    except (TypeError, KeyError) as error:
        raise MarinError(f"the config.json of {label} is incomplete: {error}") from error
