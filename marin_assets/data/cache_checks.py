"""Checking a token cache without reading it back: whoever writes a shard also notes what the checks need of it.

The notes lie with the step's progress. A shard without them, or one that has been written since, is read instead.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from marin_assets import storage
from marin_assets.data.tasks import PROGRESS_FOLDER
from marin_assets.data.token_cache import TokenStream

_KEY_TYPE = np.dtype("S12")
_SHARDS_AT_ONCE = 64


class IdCounts(NamedTuple):
    lowest: int
    highest: int
    unknown: int
    """How many are the tokenizer's unknown token."""


def _count_ids(ids: np.ndarray, unknown_id: int | None) -> IdCounts:
    return IdCounts(int(ids.min()), int(ids.max()), 0 if unknown_id is None else int((ids == unknown_id).sum()))


def _document_keys(ids: np.ndarray, ends: np.ndarray) -> bytes:
    bounds, size = itertools.pairwise([0, *ends.tolist()]), _KEY_TYPE.itemsize
    return b"".join(hashlib.blake2b(ids[start:end].data, digest_size=size).digest() for start, end in bounds)


def _notes_path(folder: str, shard: str, extension: str) -> str:
    return storage.join(folder, PROGRESS_FOLDER, "checks", shard + extension)


@dataclass(frozen=True)
class ShardNotes:
    """What to note of each shard."""

    unknown_id: int | None = None
    has_keys: bool = False
    """Whether to hash each document, for `count_shared_documents`."""

    def write(self, folder: str, shard: str, ids: np.ndarray, ends: np.ndarray) -> None:
        if self.has_keys:
            storage.write_bytes(_notes_path(folder, shard, ".keys"), _document_keys(ids, ends))
        notes = {"sha256": hashlib.sha256(ids.data).hexdigest(), "unknown_id": self.unknown_id, "keys": self.has_keys}
        storage.write_json(_notes_path(folder, shard, ".json"), notes | {"ids": _count_ids(ids, self.unknown_id)})


def _read_notes(folder: str, shard: str) -> dict[str, Any]:
    """Empty unless they are of the shard as it is now."""
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        notes = storage.read_json(_notes_path(folder, shard, ".json"))
        if notes["sha256"] == storage.known_sha256(storage.join(folder, shard + ".tokens")):
            return notes
    return {}


def count_ids(streams: Iterable[TokenStream], unknown_id: int | None = None) -> IdCounts:
    def count(found: tuple[TokenStream, int]) -> IdCounts:
        stream, number = found
        notes = _read_notes(stream.path, stream.shard_names[number])
        if notes and unknown_id in (None, notes["unknown_id"]):
            return IdCounts(*notes["ids"])
        return _count_ids(stream.ids_of_shard(number), unknown_id)

    shards = [(stream, number) for stream in streams for number in range(len(stream.shard_names))]
    lows, highs, unknown = zip(*storage.in_parallel(shards[0][0].path, count, shards), strict=True)
    return IdCounts(min(lows), max(highs), 0 if unknown_id is None else sum(unknown))


def _keys(stream: TokenStream) -> Iterable[np.ndarray]:
    """Those of each shard's documents."""

    def read(number: int) -> np.ndarray:
        name = stream.shard_names[number]
        if _read_notes(stream.path, name).get("keys"):
            with contextlib.suppress(FileNotFoundError):
                return np.frombuffer(storage.read_bytes(_notes_path(stream.path, name, ".keys")), _KEY_TYPE)
        return np.frombuffer(_document_keys(stream.ids_of_shard(number), stream.ends_in_shard(number)), _KEY_TYPE)

    numbers = range(len(stream.shard_names))
    for first in numbers[::_SHARDS_AT_ONCE]:
        yield from storage.in_parallel(stream.path, read, numbers[first : first + _SHARDS_AT_ONCE])


def count_shared_documents(training: TokenStream, validation: TokenStream) -> int:
    """How many validation documents also occur, token for token, in the training split. Empty ones do not count."""
    special_tokens = 1 if validation.bos_id is None else 2
    held_out = np.concatenate(list(_keys(validation)))[validation.lengths() > special_tokens].tolist()
    wanted, found = set(held_out), set[bytes]()
    for keys in _keys(training):
        found |= wanted.intersection(keys.tolist())
    return sum(key in found for key in held_out)
