"""Training state in an object store. Orbax cannot write to S3, and hosts have no disk in common.

    step-<n>/<process>-<part>.bin    the raw bytes of the pieces of arrays that a process holds
    step-<n>/<process>.json          where each piece is, written after them

A step is saved once every process has written its list. Any number of devices can read it back.
"""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from marin_assets import storage
from marin_assets.errors import Interrupted, MarinError, check_format

FORMAT = 1
_PREFIX = "step-"
_PART_BYTES = 1 << 26

Box = list[tuple[int, int]]
"""The start and end along each axis."""


def holds_bucket_states(folder: str) -> bool:
    return any(name.startswith(_PREFIX) for name in storage.children(folder))


def _box(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    return [part.indices(size)[:2] for part, size in zip(index, shape, strict=True)]


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(start - origin, end - origin) for (start, end), (origin, _) in zip(inner, outer, strict=True))


def _together(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


class BucketStates:
    def __init__(self, folder: str, keep_every: int | None) -> None:
        self._folder, self._keep_every = folder, keep_every
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._steps: list[int] = []

    def __enter__(self) -> "BucketStates":
        names = [name for name in storage.children(self._folder) if name.startswith(_PREFIX)]
        steps = sorted(int(name.removeprefix(_PREFIX)) for name in names)
        self._steps = [step for step in steps if self._pieces(step) is not None]
        _together("read the saved steps")
        # What is left of a save that was cut short must not combine with the same step's next save.
        self._remove([step for step in steps if step not in self._steps])
        _together("clear unfinished steps")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._writer:
            # After any other error, the processes may not all get here.
            if kind in (None, Interrupted):
                self._remove(self._settle())

    def _path(self, step: int, name: str = "") -> str:
        return storage.join(self._folder, f"{_PREFIX}{step}", name)

    def _remove(self, steps: list[int]) -> None:
        for step in steps if jax.process_index() == 0 else ():
            storage.remove(self._path(step))

    def _pieces(self, step: int) -> list[dict[str, Any]] | None:
        """None unless the step is whole."""
        sizes = storage.list_files(self._path(step))
        names = [name for name in sizes if name.endswith(".json")]
        lists = storage.in_parallel(self._folder, lambda name: storage.read_json(self._path(step, name)), names)
        check_format(self._path(step), max((each["format"] for each in lists), default=0), FORMAT)
        pieces = [piece for each in lists for piece in each["pieces"]]
        is_whole = lists and len(lists) == lists[0]["processes"]
        return pieces if is_whole and all(sizes.get(p["file"], -1) >= p["bytes"][1] for p in pieces) else None

    def latest_step(self) -> int | None:
        return self._steps[-1] if self._steps else None

    def _settle(self) -> list[int]:
        """Wait until every process has finished its save, and return the steps that are no longer needed."""
        if self._writing is not None:
            self._writing.result()
        _together("finish a save")
        old = [step for step in self._steps[:-1] if not self._keep_every or step % self._keep_every]
        self._steps = [step for step in self._steps if step not in old]
        return old

    def save(self, step: int, arrays: dict[str, jax.Array]) -> None:
        old = self._settle()
        # Copies, because the next step reuses the arrays' memory.
        held = [
            (name, _box(shard.index, array.shape), np.array(shard.data, order="C"))
            for name, array in arrays.items()
            for shard in array.addressable_shards
            if shard.replica_id == 0
        ]
        self._steps.append(step)
        self._writing = self._writer.submit(self._write, step, held, old)

    def _write(self, step: int, held: list[tuple[str, Box, np.ndarray]], old: list[int]) -> None:
        def write_part(numbered: tuple[int, list[tuple[str, Box, np.ndarray]]]) -> list[dict[str, Any]]:
            file, part = f"{jax.process_index()}-{numbered[0]}.bin", numbered[1]
            storage.write_bytes(self._path(step, file), b"".join(values.tobytes() for *_, values in part))
            ranges = itertools.pairwise([0, *itertools.accumulate(values.nbytes for *_, values in part)])
            return [
                {"name": name, "box": box, "dtype": values.dtype.name, "file": file, "bytes": where}
                for (name, box, values), where in zip(part, ranges, strict=True)
            ]

        self._remove(old)
        pieces = itertools.chain(*storage.in_parallel(self._folder, write_part, enumerate(_parts(held))))
        content = {"format": FORMAT, "processes": jax.process_count(), "pieces": list(pieces)}
        storage.write_json(self._path(step, f"{jax.process_index()}.json"), content)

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
            values = np.frombuffer(storage.read_bytes(self._path(step, piece["file"]), *piece["bytes"]), dtype)
            values = values.reshape([end - start for start, end in piece["box"]])
            result[_within(shared, box)] = values[_within(shared, piece["box"])]
            return math.prod(end - start for start, end in shared)

        if sum(storage.in_parallel(self._folder, fill, pieces)) != result.size:
            raise MarinError(f"the state in {self._path(step)} does not fit the model: {name} is missing or differs")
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
