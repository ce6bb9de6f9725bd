"""Models in the Hugging Face layout: `config.json` and safetensors, as `transformers` loads them."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from marin_assets import storage
from marin_assets.lm.config import LlamaConfig
from marin_assets.lm.model import Llama

_WEIGHTS_FILE = "model.safetensors"
_CONFIG_NAMES = {
    "max_seq_len": "max_position_embeddings",
    "hidden_dim": "hidden_size",
    "intermediate_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "num_layers": "num_hidden_layers",
    "rope_theta": "rope_theta",
    "layer_norm_epsilon": "rms_norm_eps",
}
_WEIGHT_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "output": "model.layers.{}.self_attn.o_proj.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
}


def _tensors(model: Llama) -> Iterator[tuple[str, np.ndarray]]:
    for path, leaf in jax.tree.leaves_with_path(model):
        name, array = _WEIGHT_NAMES[path[-1].name], np.asarray(leaf)
        if "{}" in name:
            yield from ((name.format(layer), np.ascontiguousarray(part.T)) for layer, part in enumerate(array))
        else:
            yield name, array


def save_hf(model: Llama, folder: str, *, bos_id: int | None, eos_id: int) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(model.config, ours) for ours, theirs in _CONFIG_NAMES.items()},
        # transformers 4 reads `rope_theta` and `torch_dtype`; 5 reads `rope_parameters` and `dtype`.
        "rope_parameters": {"rope_type": "default", "rope_theta": model.config.rope_theta},
        "torch_dtype": "float32",
        "dtype": "float32",
        "vocab_size": len(model.embedding),
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "bos_token_id": eos_id if bos_id is None else bos_id,
        "eos_token_id": eos_id,
    }
    storage.write_json(storage.join(folder, "config.json"), config)
    content = safetensors.numpy.save(dict(_tensors(model)), metadata={"format": "pt"})
    storage.write_bytes(storage.join(folder, _WEIGHTS_FILE), content)


def load_hf(folder: str) -> Llama:
    """Read back what `save_hf` wrote."""
    stored = storage.read_json(storage.join(folder, "config.json"))
    config = LlamaConfig(**{ours: stored[theirs] for ours, theirs in _CONFIG_NAMES.items()})
    tensors = safetensors.numpy.load(storage.read_bytes(storage.join(folder, _WEIGHTS_FILE)))

    def read(path: tuple[Any, ...], _: Any) -> jax.Array:
        name = _WEIGHT_NAMES[path[-1].name]
        if "{}" not in name:
            return jnp.asarray(tensors[name])
        return jnp.asarray(np.stack([tensors[name.format(layer)].T for layer in range(config.num_layers)]))

    return jax.tree.map_with_path(read, jax.eval_shape(lambda: Llama(config, stored["vocab_size"], jax.random.key(0))))
