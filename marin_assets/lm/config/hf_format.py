"""How `transformers` stores a family: the keys of its `config.json` and the names of its tensors."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from marin_assets.lm.config.architecture import Rope
from marin_assets.lm.config.rope_scaling import RopeScaling, YarnRopeScaling

LLAMA_KEYS = {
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


def mlp_tensors(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{name}": f"{theirs}.{name}_proj.weight" for name in ("gate", "up", "down")}


LLAMA_OUTER_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
LLAMA_LAYER_TENSORS = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    **{f"attention.{name}": f"self_attn.{name[0]}_proj.weight" for name in ("query", "key", "value", "output")},
    **{f"attention.{name}_bias": f"self_attn.{name[0]}_proj.bias" for name in ("query", "key", "value")},
    **{f"attention.{name}_norm": f"self_attn.{name[0]}_norm.weight" for name in ("query", "key")},
    **mlp_tensors("mlp", "mlp"),
    "mlp.router": "mlp.gate.weight",
    **mlp_tensors("mlp.routed", "mlp.experts.{}"),
}


@dataclass(frozen=True)
class HfFormat:
    """The defaults are Llama's."""

    model_type: str
    class_name: str
    keys: Mapping[str, str] = field(default_factory=lambda: LLAMA_KEYS)
    """Their key for each of our fields."""
    defaults: Mapping[str, Any] = field(default_factory=lambda: {"rms_norm_eps": 1e-6})
    """What they assume for a key that is absent."""
    activation: tuple[str, ...] = ("hidden_act", "silu")
    """Its key, the value that we write, and any others that mean the same."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """Switches that would change the logits, with the only value that our model has."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Written into an export as they are."""
    has_rope: bool = True
    takes_any_width: bool = False
    """Whether they load a model whose width is no multiple of its number of heads."""
    outer_tensors: Mapping[str, str] = field(default_factory=lambda: LLAMA_OUTER_TENSORS)
    layer_prefix: str = "model.layers.{}."
    layer_tensors: Mapping[str, str] = field(default_factory=lambda: LLAMA_LAYER_TENSORS)
    """`{}` is an expert's number. Weights that share a name are joined along their outputs."""
    is_transposed: bool = True
    """Whether a layer's matrices are `[outputs, inputs]`."""
    optional_prefix: str = ""
    """A start of the tensors' names that some files leave out."""
    buffers: tuple[str, ...] = ("inv_freq",)
    """The ends of the names of tensors that are no weights."""


class UnsupportedSetting(Exception):
    """A key of a `config.json` and its value."""


def rope_parameters(rope: Rope) -> dict[str, Any]:
    """As transformers 5 has them."""
    return {"rope_type": "default", **scaling_parameters(rope.scaling), "rope_theta": rope.theta}


def scaling_parameters(scaling: RopeScaling | None) -> dict[str, Any]:
    """As transformers 4 has them."""
    if scaling is None:
        return {}
    return {"rope_type": scaling.rope_type, **{name: v for name, v in vars(scaling).items() if v is not None}}


def read_scaling(parameters: Mapping[str, Any], stored: Mapping[str, Any]) -> RopeScaling | None:
    """From the RoPE `parameters` of the config `stored`."""
    rope_type = parameters.get("rope_type") or parameters.get("type") or "default"
    if (share := parameters.get("partial_rotary_factor")) not in (None, 1):
        raise UnsupportedSetting("partial_rotary_factor", share)
    if rope_type == "default":
        return None
    kind = next((kind for kind in get_args(RopeScaling) if kind.rope_type == rope_type), None)
    if kind is None:
        raise UnsupportedSetting("rope_type", rope_type)
    longest, original = stored["max_position_embeddings"], "original_max_position_embeddings"
    given = {**parameters, original: stored.get(original) or parameters.get(original) or longest}
    if kind is YarnRopeScaling:
        given["factor"] = given.get("factor") or longest / given[original]
        return kind(**{f.name: given[f.name] for f in dataclasses.fields(kind) if given.get(f.name) is not None})
    return kind(**{f.name: given[f.name] for f in dataclasses.fields(kind)})
