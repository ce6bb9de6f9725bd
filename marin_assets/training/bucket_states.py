"""Training state in an object store. Orbax cannot write to S3, and hosts have no disk in common.

    step-<n>/<process>-<part>.bin    the raw bytes of the pieces of arrays that a process writes
    step-<n>/<process>.sha256        the checksums of its files
    step-<n>/<process>.json          where each piece is, written after them

A step is saved once every process has written its list. Any number of devices can read it back. Neither saving nor
restoring holds more than `HOST_BYTES` of the state in a process's memory.
"""

import collections
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from marin_assets import storage
from marin_assets.errors import MarinError, check_format
from marin_assets.training.state_checksums import write_checksums
from marin_assets.training.state_names import BUCKET_PREFIX
from marin_assets.training.state_pieces import (
    Box,
    Piece,
    assemble,
    cut,
    fetch,
    overlap,
    shape_of,
    share_out,
    size_of,
    within,
)

FORMAT = 1
HOST_BYTES = 16 << 30
_PART_BYTES = 1 << 26
_UPLOADS = 16
_BLOCK_PARTS = 16
"""A restored block is also on the device, beside the shard that it goes into, so it is far below `HOST_BYTES`."""


class _Range(NamedTuple):
    """Where the elements of a box are stored."""

    box: Box
    file: str
    start: int
    end: int


def holds_bucket_states(folder: str) -> bool:
    return any(name.startswith(BUCKET_PREFIX) for name in storage.children(folder))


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

    def start_save(
        self, step: int, arrays: dict[str, jax.Array], is_temporary: bool = False
    ) -> Callable[[Mapping[str, bytes]], None]:
        """Copies this process's share, since the next step reuses the arrays' memory, and starts to upload it.

        It waits for uploads only while the budget is full. The result finishes the save, with some more files, and may
        run on another thread. A temporary state is one that a later state will replace.
        """
        arrays = {name: jax.random.key_data(each) if _is_key(each) else each for name, each in arrays.items()}
        own = (piece for piece in share_out(arrays, _PART_BYTES) if piece.device.process_index == jax.process_index())
        # A part is there twice while it is joined, and a client may copy what it sends.
        room = HOST_BYTES - (1 + _UPLOADS) * _PART_BYTES
        uploads, pieces = dict[str, Future[str]](), list[dict[str, Any]]()
        held, pool = collections.deque[tuple[Future[str], int]](), ThreadPoolExecutor(_UPLOADS)
        try:
            for number, part in enumerate(_parts(own)):
                file, ends = f"{jax.process_index()}-{number}.bin", list(itertools.accumulate(p.nbytes for p in part))
                while held and room < ends[-1]:
                    upload, size = held.popleft()
                    upload.result()
                    room += size
                content = b"".join(fetch(arrays[piece.name], piece).data for piece in part)
                uploads[file] = pool.submit(self._write, step, file, content, is_temporary)
                del content
                held.append((uploads[file], ends[-1]))
                room -= ends[-1]
                for (name, box, size, _), end in zip(part, ends, strict=True):
                    where = {"file": file, "bytes": (end - size, end)}
                    pieces.append({"name": name, "box": box, "dtype": arrays[name].dtype.name, **where})
        except BaseException:
            pool.shutdown(cancel_futures=True)
            raise
        return partial(self._finish_save, step, pool, uploads, pieces)

    def _write(self, step: int, file: str, content: bytes, is_temporary: bool = True) -> str:
        """Returns the checksum."""
        storage.write_bytes(self.path(step, file), content, is_temporary=is_temporary)
        return hashlib.sha256(content).hexdigest()

    def _finish_save(
        self,
        step: int,
        pool: ThreadPoolExecutor,
        uploads: Mapping[str, Future[str]],
        pieces: list[dict[str, Any]],
        more_files: Mapping[str, bytes],
    ) -> None:
        try:
            checksums = {name: self._write(step, name, content) for name, content in more_files.items()}
            checksums |= {name: upload.result() for name, upload in uploads.items()}
        finally:
            pool.shutdown(cancel_futures=True)
        listing = json.dumps({"format": FORMAT, "processes": jax.process_count(), "pieces": pieces}).encode()
        listing_file = f"{jax.process_index()}.json"
        write_checksums(self.path(step), checksums | {listing_file: hashlib.sha256(listing).hexdigest()})
        storage.write_bytes(self.path(step, listing_file), listing, is_temporary=True)

    def restore(self, step: int, wanted: dict[str, Any]) -> dict[str, jax.Array]:
        pieces = self._pieces(step) or []

        def load(name: str, like: Any) -> jax.Array:
            if _is_key(like):
                bits = jax.eval_shape(jax.random.key_data, like)
                stored = load(name, jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=like.sharding))
                return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(jax.numpy.zeros((), like.dtype)))
            own = (piece for piece in pieces if (piece["name"], piece["dtype"]) == (name, like.dtype.name))
            ranges = [each for piece in own for each in _ranges(piece, like.dtype.itemsize)]
            return assemble(like, partial(self._read, step, name, ranges, like.dtype), _BLOCK_PARTS * _PART_BYTES)

        return {name: load(name, like) for name, like in wanted.items()}

    def _read(self, step: int, name: str, ranges: list[_Range], dtype: np.dtype, box: Box) -> np.ndarray:
        result = np.empty(shape_of(box), dtype)

        def fill(needed: tuple[_Range, Box]) -> int:
            stored, shared = needed
            values = np.frombuffer(storage.read_bytes(self.path(step, stored.file), stored.start, stored.end), dtype)
            result[within(shared, box)] = values.reshape(shape_of(stored.box))[within(shared, stored.box)]
            return size_of(shared)

        needed = [(each, shared) for each in ranges if (shared := overlap(box, each.box)) is not None]
        if sum(storage.in_parallel(self._folder, fill, needed)) != result.size:
            raise MarinError(f"the state in {self.path(step)} does not fit the model: {name} is missing or differs")
        return result


def _is_key(array: Any) -> bool:
    """An optimizer that draws noise keeps one. It is stored as its bits."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _ranges(piece: dict[str, Any], itemsize: int) -> Iterator[_Range]:
    """Earlier releases wrote a shard of any size as one piece."""
    start = piece["bytes"][0]
    for box in cut(tuple(map(tuple, piece["box"])), _PART_BYTES // itemsize):
        yield _Range(box, piece["file"], start, start := start + size_of(box) * itemsize)


def _parts(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    part, size = list[Piece](), 0
    for piece in pieces:
        if part and size + piece.nbytes > _PART_BYTES:
            yield part
            part, size = [], 0
        part.append(piece)
        size += piece.nbytes
    if part:
        yield part
