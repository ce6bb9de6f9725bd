"""Training state in an object store. Orbax cannot write to S3, and hosts have no disk in common.

    step-<n>/<process>-<part>.bin    the raw bytes of the pieces of arrays that a process holds
    step-<n>/<process>.sha256        the checksums of its files
    step-<n>/<process>.json          where each piece is, written after them

A step is saved once every process has written its list. Any number of devices can read it back.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from marin_assets import storage
from marin_assets.errors import MarinError, check_format
from marin_assets.training.state_checksums import write_checksums
from marin_assets.training.state_names import BUCKET_PREFIX

FORMAT = 1
_PART_BYTES = 1 << 26

Box = list[tuple[int, int]]
"""The start and end along each axis."""


def holds_bucket_states(folder: str) -> bool:
    return any(name.startswith(BUCKET_PREFIX) for name in storage.children(folder))


def _box(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    return [part.indices(size)[:2] for part, size in zip(index, shape, strict=True)]


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(start - origin, end - origin) for (start, end), (origin, _) in zip(inner, outer, strict=True))


class BucketStates:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        """Also those whose save was cut short."""
        names = [name for name in storage.children(self._folder) if name.startswith(BUCKET_PREFIX)]
        return sorted(int(name.removeprefix(BUCKET_PREFIX)) for name in names)

    def path(self, step: int, name: str = "") -> str:
        return storage.join(self._folder, f"{BUCKET_PREFIX}{step}", name)

    def is_whole(self, step: int) -> bool:
        try:
            return self._pieces(step) is not None
        except (ValueError, LookupError, TypeError):  # A list is damaged.
            return False

    def remove(self, step: int) -> None:
        storage.remove(self.path(step))

    def _pieces(self, step: int) -> list[dict[str, Any]] | None:
        """None unless the step is whole."""
        sizes = storage.list_files(self.path(step))
        names = [name for name in sizes if name.endswith(".json")]
        lists = storage.in_parallel(self._folder, lambda name: storage.read_json(self.path(step, name)), names)
        check_format(self.path(step), max((each["format"] for each in lists), default=0), FORMAT)
        pieces = [piece for each in lists for piece in each["pieces"]]
        is_whole = lists and len(lists) == lists[0]["processes"]
        return pieces if is_whole and all(sizes.get(p["file"], -1) >= p["bytes"][1] for p in pieces) else None

    def start_save(self, step: int, arrays: dict[str, jax.Array]) -> Callable[[Mapping[str, bytes]], None]:
        """Copies the arrays. The result finishes the save, with some more files, and may run on another thread."""
        # Copies, because the next step reuses the arrays' memory.
        held = [
            (name, _box(shard.index, array.shape), np.array(shard.data, order="C"))
            for name, array in arrays.items()
            for shard in array.addressable_shards
            if shard.replica_id == 0
        ]
        return partial(self._write, step, held)

    def _write(self, step: int, held: list[tuple[str, Box, np.ndarray]], more_files: Mapping[str, bytes]) -> None:
        checksums: dict[str, str] = {}

        def write(file: str, content: bytes) -> None:
            checksums[file] = hashlib.sha256(content).hexdigest()
            storage.write_bytes(self.path(step, file), content)

        def write_part(numbered: tuple[int, list[tuple[str, Box, np.ndarray]]]) -> list[dict[str, Any]]:
            file, part = f"{jax.process_index()}-{numbered[0]}.bin", numbered[1]
            write(file, b"".join(values.tobytes() for *_, values in part))
            ranges = itertools.pairwise([0, *itertools.accumulate(values.nbytes for *_, values in part)])
            return [
                {"name": name, "box": box, "dtype": values.dtype.name, "file": file, "bytes": where}
                for (name, box, values), where in zip(part, ranges, strict=True)
            ]

        for name, content in more_files.items():
            write(name, content)
        pieces = itertools.chain(*storage.in_parallel(self._folder, write_part, enumerate(_parts(held))))
        listing = json.dumps({"format": FORMAT, "processes": jax.process_count(), "pieces": list(pieces)}).encode()
        listing_file = f"{jax.process_index()}.json"
        write_checksums(self.path(step), checksums | {listing_file: hashlib.sha256(listing).hexdigest()})
        storage.write_bytes(self.path(step, listing_file), listing)

    def restore(self, step: int, wanted: dict[str, Any]) -> dict[str, jax.Array]:
        pieces = self._pieces(step) or []

        def load(name: str) -> jax.Array:
            like, own = wanted[name], [piece for piece in pieces if piece["name"] == name]
            return jax.make_array_from_callback(
                like.shape,
                like.sharding,
                lambda index: self._read(step, name, own, _box(index or (), like.shape), like.dtype),
            )

        return {name: load(name) for name in wanted}

    def _read(self, step: int, name: str, pieces: list[dict[str, Any]], box: Box, dtype: np.dtype) -> np.ndarray:
        result = np.empty([end - start for start, end in box], dtype)

        def fill(piece: dict[str, Any]) -> int:
            shared = [(max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(box, piece["box"], strict=True)]
            if piece["dtype"] != dtype.name or any(start >= end for start, end in shared):
                return 0
            values = np.frombuffer(storage.read_bytes(self.path(step, piece["file"]), *piece["bytes"]), dtype)
            values = values.reshape([end - start for start, end in piece["box"]])
            result[_within(shared, box)] = values[_within(shared, piece["box"])]
            return math.prod(end - start for start, end in shared)

        if sum(storage.in_parallel(self._folder, fill, pieces)) != result.size:
            raise MarinError(f"the state in {self.path(step)} does not fit the model: {name} is missing or differs")
        return result


def _parts(held: list[tuple[str, Box, np.ndarray]]) -> Iterator[list[tuple[str, Box, np.ndarray]]]:
    part, size = [], 0
    for piece in held:
        part.append(piece)
        size += piece[2].nbytes
        if size >= _PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
