"""Our weights under the names and in the layout of `transformers`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from marin_assets import storage
from marin_assets.errors import MarinError
from marin_assets.lm.any_model import Model, model_shapes, weight_path
from marin_assets.lm.hf.config import CUSTOM_TYPE, from_hf_config, to_hf_config
from marin_assets.lm.hf.tensors import Locate, TensorReader, write_tensors
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime

SHARD_BYTES = 4 << 30

_OUTER_NAMES = {"embedding": "model.embed_tokens.weight", "final_norm": "model.norm.weight", "head": "lm_head.weight"}
_LAYER_NAMES = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    **{f"attention.{name}": f"self_attn.{name[0]}_proj.weight" for name in ("query", "key", "value", "output")},
    **{f"attention.{name}_bias": f"self_attn.{name[0]}_proj.bias" for name in ("query", "key", "value")},
    **{f"attention.{name}_norm": f"self_attn.{name[0]}_norm.weight" for name in ("query", "key")},
    "attention.query_down": "self_attn.q_a_proj.weight",
    "attention.query_down_norm": "self_attn.q_a_layernorm.weight",
    "attention.query_up": "self_attn.q_b_proj.weight",
    "attention.latent_down": "self_attn.kv_a_proj_with_mqa.weight",
    "attention.latent_norm": "self_attn.kv_a_layernorm.weight",
    "attention.latent_up": "self_attn.kv_b_proj.weight",
    "mlp.router": "mlp.gate.weight",
    "mlp.router_bias": "mlp.gate.e_score_correction_bias",
    **{
        f"mlp.{ours}{name}": f"mlp.{theirs}{name}_proj.weight"
        for ours, theirs in (("", ""), ("shared.", "shared_experts."), ("routed.", "experts.{}."))
        for name in ("gate", "up", "down")
    },
}


def _pieces(model: Model, path: tuple[Any, ...], shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The tensors that make up one of our arrays, each with its index there. One with an index is also transposed."""
    name = weight_path(path)
    if not isinstance(model, Transformer) or name in _OUTER_NAMES:
        yield _OUTER_NAMES[name] if isinstance(model, Transformer) else name, ()
        return
    stack, _, inner = name.partition(".")
    template = _LAYER_NAMES[inner]
    if not getattr(model.config, "query_rank", None):
        template = template.replace("q_b_proj", "q_proj")
    first_layer = model.config.num_layers - shape[0] if stack == "sparse" else 0
    for index in np.ndindex(shape[: 1 + template.count("{}")]):
        yield f"model.layers.{first_layer + index[0]}.{template.format(*index[1:])}", index


@partial(jax.jit, static_argnames="sharding")
def _gather(array: jax.Array, index: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array[index], sharding)


def _fetch(array: jax.Array, index: tuple[int, ...]) -> np.ndarray:
    """A model that is spread over devices is gathered one tensor at a time, so that none must hold it whole."""
    if isinstance(array.sharding, NamedSharding) and array.sharding.mesh.size > 1:
        piece = np.asarray(_gather(array, index, NamedSharding(array.sharding.mesh, PartitionSpec())))
    else:
        piece = np.asarray(array)[index]
    return piece.T if index else piece


def save_hf(model: Model, folder: str, *, bos_id: int | None, eos_id: int, shard_bytes: int = SHARD_BYTES) -> None:
    """Every process must call this. The first one writes."""
    tensors: dict[str, tuple[int, Callable[[], np.ndarray]]] = {}
    for path, array in jax.tree.leaves_with_path(model):
        for name, index in _pieces(model, path, array.shape):
            tensors[name] = math.prod(array.shape[len(index) :]) * array.dtype.itemsize, partial(_fetch, array, index)
    write_tensors(tensors, folder if jax.process_index() == 0 else None, shard_bytes)
    if isinstance(model, Transformer):
        config = {**to_hf_config(model.config), "vocab_size": len(model.embedding)}
    else:
        config = {"model_type": CUSTOM_TYPE, "vocab_size": model.vocab_size}
    if jax.process_index() == 0:
        ids = {"bos_token_id": eos_id if bos_id is None else bos_id, "eos_token_id": eos_id}
        storage.write_json(storage.join(folder, "config.json"), config | ids)


def load_weights(shapes: Model, locate: Locate, label: str) -> Model:
    """Fill a model's shapes from safetensors. Each device receives only its own part."""
    reader = TensorReader(locate, label)
    unused = {name for name in reader.shapes if not name.endswith("inv_freq")}
    for path, wanted in jax.tree.leaves_with_path(shapes):
        for name, index in _pieces(shapes, path, wanted.shape):
            shape = wanted.shape[len(index) :][:: -1 if index else 1]
            if reader.shapes.get(name) != shape:
                found = f"has the shape {reader.shapes[name]}" if name in reader.shapes else "is missing"
                raise MarinError(f"{label} does not fit the model: {name} {found}, where {shape} is needed")
            unused.discard(name)
    # A tied model may store its head as well.
    if unused := unused - {_OUTER_NAMES["head"]}:
        raise MarinError(f"{label} does not fit the model, which has no place for {min(unused)}")

    def load(path: tuple[Any, ...], wanted: Any) -> jax.Array:
        whole = np.empty(wanted.shape, wanted.dtype)
        for name, index in _pieces(shapes, path, wanted.shape):
            whole[index] = reader.read(name).T if index else reader.read(name)
        return jax.make_array_from_callback(wanted.shape, wanted.sharding, lambda part: whole[part])

    return jax.tree.map_with_path(load, shapes)


def load_hf(folder: str, runtime: Runtime | None = None) -> Model:
    """A model of one of our families, from a folder."""
    stored = storage.read_json(storage.join(folder, "config.json"))
    shapes = model_shapes(from_hf_config(stored, folder), stored["vocab_size"], runtime or Runtime())
    return load_weights(shapes, partial(storage.locate, folder), folder)
