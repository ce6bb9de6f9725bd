"""safetensors files, sharded or not, one tensor at a time.

The library's own reader needs a local file, or a whole shard in memory. The format is a JSON header and raw bytes.
"""

import io
import json
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np
import safetensors.numpy

from marin_assets import storage
from marin_assets.errors import MarinError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

Locate = Callable[[str], str | None]
"""Gives the path of a model's file, or None if it has no such file."""

_MAX_HEADER_BYTES = 100 << 20
_DTYPES = {"BF16": "bfloat16", "BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)
}
_WRITING_ORDER = ("U64", "I64", "F64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16", "I8", "U8", "BOOL")
_CODES = {name if code == "BF16" else np.dtype(name).name: code for code, name in _DTYPES.items()}


class TensorReader:
    def __init__(self, locate: Locate, label: str, file: str = WEIGHTS_FILE) -> None:
        self._entries: dict[str, tuple[str, int, dict[str, Any]]] = {}
        files = [file]
        if locate(file) is None and (index := locate(f"{file}.index.json")):
            files = sorted(set(storage.read_json(index)["weight_map"].values()))
        for name in files:
            if (path := locate(name)) is None:
                raise MarinError(f"{label} has no {name}. Its weights must be saved as safetensors.")
            self._read_header(path)
        self.shapes = {name: tuple(entry["shape"]) for name, (_, _, entry) in self._entries.items()}

    def is_bf16(self, name: str) -> bool:
        return self._entries[name][2]["dtype"] == "BF16"

    def _read_header(self, path: str) -> None:
        length = min(int.from_bytes(storage.read_bytes(path, 0, 8), "little"), _MAX_HEADER_BYTES)
        try:
            header = json.loads(storage.read_bytes(path, 8, 8 + length))
            header.pop("__metadata__", None)
            is_whole = 8 + length + max(entry["data_offsets"][1] for entry in header.values()) == storage.size(path)
        except (ValueError, LookupError, TypeError, AttributeError):
            is_whole = False
        if not is_whole:
            raise MarinError(f"{path} is cut short, or is not a safetensors file")
        self._entries |= {name: (path, 8 + length, entry) for name, entry in header.items()}

    def ends(self, name: str, size: int) -> tuple[bytes, bytes]:
        """The first and the last bytes of a tensor."""
        path, base, entry = self._entries[name]
        start, end = (base + offset for offset in entry["data_offsets"])
        size = min(size, end - start)
        return storage.read_bytes(path, start, start + size), storage.read_bytes(path, end - size, end)

    def read(self, name: str) -> np.ndarray:
        import jax.numpy as jnp  # NumPy has no bfloat16. Headers are also read where JAX is not loaded.

        path, base, entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise MarinError(f"{name} in {path} has the type {entry['dtype']}, which is not supported")
        start, end = entry["data_offsets"]
        content = storage.read_bytes(path, base + start, base + end)
        return np.frombuffer(content, jnp.dtype(_DTYPES[entry["dtype"]])).reshape(entry["shape"])


def with_rows(values: np.ndarray, count: int) -> np.ndarray:
    """An embedding or a head with at least `count` rows. A new token's row is the mean of the others."""
    if count <= len(values):
        return values
    mean = values.mean(axis=0, dtype=np.float64).astype(np.float32)
    return np.concatenate([values, np.broadcast_to(mean, (count - len(values), *mean.shape))], dtype=np.float32)


def _write_file(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    if storage.is_local(path):
        with storage.create(path) as file:
            _serialize(arrays, file)
    else:  # A pod may have no disk to spool it on.
        _serialize(arrays, buffer := io.BytesIO())
        storage.write_bytes(path, buffer.getvalue())


def _serialize(arrays: Mapping[str, np.ndarray], file: IO[bytes]) -> None:
    """The library's bytes, one tensor at a time. The library itself makes several copies of them all."""
    metadata = {"format": "pt"}
    if any(array.dtype.name not in _CODES for array in arrays.values()):
        whole = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        file.write(safetensors.numpy.save(whole, metadata=metadata))
        return
    names = sorted(arrays, key=lambda name: (_WRITING_ORDER.index(_CODES[arrays[name].dtype.name]), name))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array, start, end = arrays[name], end, end + arrays[name].nbytes
        header[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(arrays[name].ravel().view(np.uint8).data)


def write_tensors(
    tensors: Mapping[str, tuple[int, Callable[[], np.ndarray]]], folder: str | None, shard_bytes: int
) -> None:
    """Write tensors, given as their sizes and a way to fetch each. With no folder, they are only fetched."""
    shards: list[list[str]] = []
    room = -1
    for name, (size, _) in tensors.items():
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    files: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = WEIGHTS_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        files |= dict.fromkeys(names, file)
        if folder is None:
            for name in names:
                tensors[name][1]()
        else:
            _write_file(storage.join(folder, file), {name: np.asarray(tensors[name][1]()) for name in names})
    if folder is not None and len(shards) > 1:
        total = sum(size for size, _ in tensors.values())
        storage.write_json(storage.join(folder, INDEX_FILE), {"metadata": {"total_size": total}, "weight_map": files})
