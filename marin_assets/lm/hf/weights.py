"""Our weights under the names and in the layout of `transformers`."""

import collections
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from marin_assets import storage
from marin_assets.errors import MarinError
from marin_assets.lm.any_model import Model, model_shapes, weight_path
from marin_assets.lm.config.hf_format import HfFormat
from marin_assets.lm.families import exported_as
from marin_assets.lm.hf.config import CUSTOM_TYPE, from_hf_config, to_hf_config
from marin_assets.lm.hf.peft_merge import MergedTensors, open_tensors
from marin_assets.lm.hf.tensors import Locate, TensorReader, with_rows, write_tensors
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime

SHARD_BYTES = 4 << 30
_BY_TOKEN = ("embedding", "head")


class _Piece(NamedTuple):
    """The part of one of our arrays that is one of their tensors or, where they join several, a part of one."""

    path: str
    place: tuple[int, ...]
    """The index of its layer and its expert."""
    shape: tuple[int, ...]


class _Tensor(NamedTuple):
    pieces: list[_Piece]
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.pieces[0].shape
        joined = (*first[:-1], sum(piece.shape[-1] for piece in self.pieces)) if first else ()
        return joined[::-1] if self.is_transposed else joined

    def join(self, arrays: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(arrays, axis=-1) if len(arrays) > 1 else arrays[0]
        return joined.T if self.is_transposed else joined

    def take(self, values: np.ndarray, piece: _Piece) -> np.ndarray:
        values = values.T if self.is_transposed else values
        start = sum(earlier.shape[-1] for earlier in self.pieces[: self.pieces.index(piece)])
        return values[..., start : start + piece.shape[-1]] if len(self.pieces) > 1 else values


def _arrays(model: Model) -> dict[str, Any]:
    return {weight_path(path): array for path, array in jax.tree.leaves_with_path(model)}


def _places(model: Model, path: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The names of the tensors that hold one of our arrays, each with its index there."""
    stack, _, inner = path.partition(".")
    if not isinstance(model, Transformer):
        yield path, ()
        return
    config = exported_as(model.config)
    if not inner:
        yield config.hf.outer_tensors[path], ()
    else:
        name, layers = config.hf.layer_prefix + config.layer_tensors[inner], config.architecture.layers_in(stack)
        for index in np.ndindex(shape[: name.count("{}")]):
            yield name.format(layers[index[0]], *index[1:]), index


def _tensors(model: Model) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for path, array in _arrays(model).items():
        for name, index in _places(model, path, array.shape):
            is_transposed = bool(index) and exported_as(model.config).hf.is_transposed
            tensors.setdefault(name, _Tensor([], is_transposed)).pieces.append(
                _Piece(path, index, array.shape[len(index) :])
            )
    return tensors


@partial(jax.jit, static_argnames="sharding")
def _gather(array: jax.Array, index: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array[index], sharding)


def _fetch(array: jax.Array, index: tuple[int, ...]) -> np.ndarray:
    """A model that is spread over devices is gathered one tensor at a time, so that none must hold it whole."""
    if isinstance(array.sharding, NamedSharding) and array.sharding.mesh.size > 1:
        return np.asarray(_gather(array, index, NamedSharding(array.sharding.mesh, PartitionSpec())))
    if index and any(device.platform != "cpu" for device in array.devices()):
        return np.asarray(array[index])  # JAX would keep the host's copy of the whole stack, and so of the model.
    return np.asarray(array)[index]


def save_hf(
    model: Model, folder: str, *, bos_id: int | None, eos_id: int | list[int], shard_bytes: int = SHARD_BYTES
) -> None:
    """Every process must call this. The first one writes."""
    arrays = _arrays(model)

    def size_and_fetch(tensor: _Tensor) -> tuple[int, Callable[[], np.ndarray]]:
        size = math.prod(tensor.shape) * arrays[tensor.pieces[0].path].dtype.itemsize
        return size, lambda: tensor.join([_fetch(arrays[piece.path], piece.place) for piece in tensor.pieces])

    tensors = {name: size_and_fetch(tensor) for name, tensor in _tensors(model).items()}
    write_tensors(tensors, folder if jax.process_index() == 0 else None, shard_bytes)
    if isinstance(model, Transformer):
        config = {**to_hf_config(model.config), "vocab_size": len(model.embedding)}
    else:
        config = {"model_type": CUSTOM_TYPE, "vocab_size": model.vocab_size}
    if jax.process_index() == 0:
        ids = {"bos_token_id": eos_id if bos_id is None else bos_id, "eos_token_id": eos_id}
        storage.write_json(storage.join(folder, "config.json"), config | ids)


def _match(shapes: Model, reader: TensorReader | MergedTensors, label: str, new_rows: bool) -> dict[str, _Tensor]:
    """The model's tensors under the names that they are stored by. Raises unless the two agree."""
    tensors, stored = _tensors(shapes), reader.shapes
    hf = exported_as(shapes.config).hf if isinstance(shapes, Transformer) else HfFormat(CUSTOM_TYPE, "")
    if not any(name.startswith(hf.optional_prefix) for name in stored):
        tensors = {name.removeprefix(hf.optional_prefix): tensor for name, tensor in tensors.items()}
    head = hf.outer_tensors["head"]
    embedding = next((name for name, tensor in tensors.items() if tensor.pieces[0].path == "embedding"), "")
    # A tied model may store its one matrix under either name, or under both.
    is_head_spare = isinstance(shapes, Transformer) and head in stored and head not in tensors
    if is_head_spare and embedding not in stored:
        tensors[head], is_head_spare = tensors.pop(embedding), False
    unused = {name for name in stored if not name.endswith(hf.buffers) and name != head}
    for name, tensor in tensors.items():
        may_grow = new_rows and isinstance(shapes, Transformer) and tensor.pieces[0].path in _BY_TOKEN
        is_short = name in stored and stored[name][1:] == tensor.shape[1:] and stored[name] < tensor.shape
        if stored.get(name) != tensor.shape and not (may_grow and is_short):
            found = f"has the shape {stored[name]}" if name in stored else "is missing"
            raise MarinError(f"{label} does not fit the model: {name} {found}, where {tensor.shape} is needed")
    if unused := unused - tensors.keys():
        raise MarinError(f"{label} does not fit the model, which has no place for {min(unused)}")
    if is_head_spare and not np.array_equal(reader.read(head), reader.read(embedding)):
        raise MarinError(
            f"{label} has a head that is not its embedding. Set tie_word_embeddings to false in its config.json."
        )
    return tensors


def load_weights(shapes: Model, locate: Locate, label: str, *, new_rows: bool = False) -> Model:
    """Fill a model's shapes from safetensors. Each device receives only its own part.

    With `new_rows`, the shapes may have more tokens than the files. Their rows are the mean of the stored ones.
    """
    reader, sources = open_tensors(locate, label), collections.defaultdict(list)
    for name, tensor in _match(shapes, reader, label, new_rows).items():
        for piece in tensor.pieces:
            sources[piece.path].append((name, tensor, piece))

    def load(path: tuple[Any, ...], wanted: Any) -> jax.Array:
        whole = np.empty(wanted.shape, wanted.dtype)
        for name, tensor, piece in sources[weight_path(path)]:
            values = reader.read(name)
            values = values if values.shape == tensor.shape else with_rows(values, tensor.shape[0])
            whole[piece.place] = tensor.take(values, piece)
        return jax.make_array_from_callback(wanted.shape, wanted.sharding, lambda part: whole[part])

    return jax.tree.map_with_path(load, shapes)


def stored_in_bf16(shapes: Model, locate: Locate, label: str, *, new_rows: bool = False) -> set[str]:
    """The paths of the weights that lose nothing in bf16, because the files hold them so."""
    if not isinstance(reader := open_tensors(locate, label), TensorReader):
        return set()
    wide = set[str]()
    for name, tensor in _match(shapes, reader, label, new_rows).items():
        if not reader.is_bf16(name) or reader.shapes[name] != tensor.shape:
            wide |= {piece.path for piece in tensor.pieces}
    return _arrays(shapes).keys() - wide


def load_hf(folder: str, runtime: Runtime | None = None) -> Model:
    """A model of one of our families, from a folder."""
    stored = storage.read_json(storage.join(folder, "config.json"))
    shapes = model_shapes(from_hf_config(stored, folder), stored["vocab_size"], runtime or Runtime())
    return load_weights(shapes, partial(storage.locate, folder), folder)
