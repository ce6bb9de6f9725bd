"""Cutting sharded arrays into pieces of a bounded size, and moving those between the devices and the host."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Box = tuple[tuple[int, int], ...]
"""The start and end along each axis."""

_SMALLEST_SHARE_BYTES = 1 << 20


class Piece(NamedTuple):
    name: str
    box: Box
    nbytes: int
    device: Any
    """The one that it is copied from. Its process writes the piece."""


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(end - start for start, end in box)


def size_of(box: Box) -> int:
    return math.prod(shape_of(box))


def overlap(first: Box, second: Box) -> Box | None:
    shared = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
    return shared if all(start < end for start, end in shared) else None


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(start - origin, end - origin) for (start, end), (origin, _) in zip(inner, outer, strict=True))


def cut(box: Box, limit: int) -> Iterator[Box]:
    """Boxes of at most `limit` elements, which follow each other in row-major order."""
    if size_of(box) <= max(limit, 1):
        yield box
        return
    (start, end), rest = box[0], box[1:]
    count = math.ceil((end - start) / max(limit // size_of(rest), 1))
    for rows in itertools.pairwise(start + (end - start) * number // count for number in range(count + 1)):
        yield from ((rows, *inner) for inner in cut(rest, limit))


def _box(index: tuple[slice, ...] | None, shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))


def _replicas(indices: Mapping[Any, Any], shape: tuple[int, ...]) -> dict[Box, list[Any]]:
    """The devices that hold each shard."""
    replicas = collections.defaultdict(list)
    for device in sorted(indices, key=lambda device: device.id):
        replicas[_box(indices[device], shape)].append(device)
    return replicas


def share_out(arrays: Mapping[str, Any], piece_bytes: int) -> Iterator[Piece]:
    """Every element once, spread evenly over the processes that hold it. All processes get the same answer."""
    loads = collections.Counter[int]()
    for name, array in arrays.items():
        itemsize = array.dtype.itemsize
        for shard, devices in _replicas(array.sharding.devices_indices_map(array.shape), array.shape).items():
            holders = list({device.process_index: device for device in devices}.values())
            share = max(math.ceil(size_of(shard) / len(holders)), _SMALLEST_SHARE_BYTES // itemsize)
            for box in cut(shard, min(share, piece_bytes // itemsize)):
                device = min(holders, key=lambda device: loads[device.process_index])
                loads[device.process_index] += size_of(box) * itemsize
                yield Piece(name, box, size_of(box) * itemsize, device)


def _shares_host_memory(device: Any) -> bool:
    return device.platform == "cpu"


def fetch(array: jax.Array, piece: Piece) -> np.ndarray:
    """Its bytes. They may be a view of the array, and so are valid only until the next step."""
    shard = next(shard for shard in array.addressable_shards if shard.device == piece.device)
    place = within(piece.box, _box(shard.index, array.shape))
    if _shares_host_memory(piece.device):
        values = np.asarray(shard.data)[place]
    else:  # JAX keeps the host's copy for as long as the array lives, so this must be an array of our own.
        values = np.asarray(_slice(shard.data, tuple(part.start for part in place), shape_of(piece.box)))
    return np.ravel(values).view(np.uint8)


@partial(jax.jit, static_argnames="shape")
def _slice(shard: jax.Array, corner: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
    return jnp.copy(jax.lax.dynamic_slice(shard, corner, shape))


@partial(jax.jit, donate_argnums=0)
def _insert(shard: jax.Array, values: jax.Array, corner: tuple[int, ...]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, values, corner)


def assemble(like: Any, read: Callable[[Box], np.ndarray], block_bytes: int) -> jax.Array:
    """An array with the shape and sharding of `like`. The host reads each of its shards once, a block at a time."""
    shards: dict[Any, jax.Array] = {}
    for shard, devices in _replicas(like.sharding.addressable_devices_indices_map(like.shape), like.shape).items():
        for block in cut(shard, block_bytes // like.dtype.itemsize):
            values, corner = read(block), tuple(part.start for part in within(block, shard))
            for device in devices:
                if block == shard:
                    shards[device] = jax.device_put(values, device)
                else:
                    before = shards[device] if any(corner) else jnp.zeros(shape_of(shard), like.dtype, device=device)
                    shards[device] = _insert(before, jax.device_put(values, device), corner)
            jax.block_until_ready(list(shards.values()))  # A transfer holds on to its block.
            del values
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, list(shards.values()))
