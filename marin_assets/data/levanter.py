"""Reading Levanter's token caches, which upstream Marin writes.

A split has a ledger and one or more parts. A part has two zarr arrays: all ids concatenated, and where each document
ends. Both declare a huge shape whatever their real length, and the first of the offsets is the number of documents.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore

from marin_assets import storage
from marin_assets.errors import MarinError

LEDGER_FILE = "shard_ledger.json"


class _Array:
    """tensorstore lacks some of our stores, and reads a missing chunk as zeros. So chunks are checked and copied."""

    def __init__(self, path: str, scratch: str) -> None:
        self._path, self._folder, self._held = path, path if storage.is_local(path) else scratch, set[str]()
        with self._reading():
            self._fetch({"zarr.json"})
            spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": self._folder + "/"}}
            self._array: Any = tensorstore.open(spec, read=True).result()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError) as error:
            raise MarinError(f"{self._path} is damaged: {str(error).partition('[')[0].strip()}") from error

    def _fetch(self, names: set[str]) -> None:
        if missing := [name for name in names - self._held if not storage.locate(self._path, name)]:
            raise MarinError(f"{storage.join(self._path, missing[0])} is missing")
        if self._folder != self._path:
            for name in self._held - names:
                os.remove(os.path.join(self._folder, name))
            storage.copy_files(self._path, self._folder, names - self._held)
        self._held = names

    def read(self, start: int, end: int) -> np.ndarray:
        (size,) = self._array.chunk_layout.write_chunk.shape
        self._fetch({"zarr.json", *(f"c/{number}" for number in range(start // size, -(-end // size)))})
        with self._reading():
            return self._array[start:end].read().result()


class Part:
    def __init__(self, path: str, documents: int, scratch: str) -> None:
        self.path = path
        for name in set(storage.children(path)) - {"input_ids"}:
            if storage.locate(path, f"{name}/data/zarr.json"):
                raise MarinError(f"{path} also holds {name}, which would be lost. Only plain text can be read.")
        self._offsets, self._ids = (_Array(f"{path}/input_ids/{n}", f"{scratch}/{n}") for n in ("offsets", "data"))
        if (found := int(self._offsets.read(0, 1)[0])) != documents:
            raise MarinError(f"{path} holds {found:,} documents, and its ledger says {documents:,}")

    def ends(self, start: int, end: int) -> np.ndarray:
        """Where the first of these documents starts, and where each ends."""
        offsets = self._offsets.read(start, end + 1).astype(np.int64)
        offsets[0] *= start > 0
        if (np.diff(offsets) <= 0).any():
            raise MarinError(f"{self.path} is damaged: its documents are out of order")
        return offsets

    def ids(self, start: int, end: int) -> np.ndarray:
        return self._ids.read(start, end)


@contextlib.contextmanager
def open_part(path: str, documents: int) -> Iterator[Part]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Part(path, documents, scratch)


def _read_ledger(folder: str) -> dict[str, Any]:
    if not storage.locate(folder, LEDGER_FILE):
        raise MarinError(f"{folder} was never finished, or is not a Levanter cache: it has no {LEDGER_FILE}")
    try:
        ledger = storage.read_json(path := storage.join(folder, LEDGER_FILE))
        is_finished, _ = ledger["is_finished"], int(ledger["total_num_rows"])
    except (ValueError, LookupError, TypeError):
        raise MarinError(f"{path} is damaged") from None
    if not is_finished:
        raise MarinError(f"{folder} was never finished")
    return ledger


def _parts(folder: str) -> dict[str, int]:
    ledger = _read_ledger(folder)
    if ledger.get("layout") != "sharded" and storage.locate(folder, "input_ids/offsets/zarr.json"):
        return {folder: ledger["total_num_rows"]}
    # Older ledgers name their parts by the paths at which they were written.
    rows = ledger.get("shard_rows", {})
    parts = {}
    for name in ledger.get("finished_shards", ()):
        is_absolute = ":" in name or name.startswith("/")
        parts[storage.join(folder, name.rpartition("/")[2] if is_absolute else name)] = rows.get(name, 0)
    if sum(parts.values()) != ledger["total_num_rows"] or any(".." in name.split("/") for name in rows):
        raise MarinError(f"{storage.join(folder, LEDGER_FILE)} is damaged: its parts do not add up")
    return parts


def find_parts(root: str) -> dict[str, dict[str, int]]:
    """For each split, its parts' paths with their numbers of documents."""
    folders = {split: storage.join(root, split) for split in ("train", "validation")}
    found = {split: folder for split, folder in folders.items() if storage.children(folder)}
    splits = {
        split: parts for split, folder in (found or {"train": root}).items() if any((parts := _parts(folder)).values())
    }
    if not splits:
        raise MarinError(f"{root} holds no document")
    if "train" in splits:
        return splits
    # A cache that is only for validation is scored whole, like one of ours without that split.
    print("it has only a validation split, which becomes its only split, train")
    return {"train": splits["validation"]}
