"""A task's dataset from the Hub, kept in the store. One process fetches it, for all ranks and all later jobs.

`datasets` asks the Hub several times for each load, even of what it has cached. A few hundred ranks would use up the
rate limit, and a worker without internet would be given whichever commit was cached last.
"""

import os
import tempfile
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.errors import ReadFailed
from marin_assets.retries import retrying

_POLL_SECONDS = 2


@dataclass(frozen=True)
class TaskData:
    cache: str
    """The store's."""
    fetches: bool = True
    """Otherwise it waits for the rank that does. If that fails, the whole job ends."""

    def load(self, request: Any, fetch: Callable[[str], Any], scratch: str) -> Any:
        """`request` holds all that decides the data. `fetch` is given an empty folder for the library's own cache."""
        import datasets

        archive = storage.join(self.cache, "tasks", f"{storage.hash_json([datasets.__version__, request])}.zip")
        folder = tempfile.mkdtemp(dir=scratch)
        while not _unpack(archive, folder):
            if self.fetches:
                with tempfile.TemporaryDirectory(dir=scratch) as empty:
                    _save(fetch(empty), folder)
                _pack(folder, archive)
                break
            time.sleep(_POLL_SECONDS)
        return datasets.load_from_disk(folder)


def _save(data: Any, folder: str) -> None:
    """Left to itself, the library writes no shard of an empty split, and then cannot load it."""
    shards: Any = dict.fromkeys(data, 1) if isinstance(data, dict) else 1
    data.save_to_disk(folder, num_shards=shards)


def _pack(folder: str, archive: str) -> None:
    """One file appears whole or not at all, and its checksums show damage."""
    with storage.create(archive) as file, zipfile.ZipFile(file, "w") as packed:
        for name in storage.list_files(folder):
            packed.write(os.path.join(folder, name), name)


def _unpack(archive: str, folder: str) -> bool:
    def extract() -> None:
        with storage.open_file(archive) as file, zipfile.ZipFile(file) as packed:
            packed.extractall(folder)

    if not storage.exists(archive):
        return False
    try:
        # Jobs that start together each write it, and a bucket ends the reading of an object that is replaced.
        retrying(lambda error: isinstance(error, ReadFailed), attempts=4)(extract)
    except (zipfile.BadZipFile, FileNotFoundError):
        return False
    return True
