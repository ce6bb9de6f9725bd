"""Finalizing what a step wrote: closing its files, and hashing them."""

import contextlib
import gc
import io
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from marin_assets import storage
from marin_assets.artifacts.store.folder import PRIVATE
from marin_assets.artifacts.store.record import RECORD_FILE, Files
from marin_assets.errors import MarinError
from marin_assets.globs import is_junk_file
from marin_assets.storage import links
from marin_assets.storage.work_paths import LARGE_BYTES


def close_files_under(folder: str) -> None:
    """Python would flush at exit what a step left open, and by then the files are hashed."""
    root = os.path.realpath(folder) + "/"
    if not any(file.path.startswith(root) for file in psutil.Process().open_files()):
        return
    gc.collect()
    streams = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]

    def depth(stream: Any) -> int:
        """Text sits on compression, which sits on a buffer, which sits on the file."""
        layers = {io.TextIOBase: -1, io.BufferedWriter: 1, io.BufferedRandom: 1, io.RawIOBase: 2}
        return next((number for kind, number in layers.items() if isinstance(stream, kind)), 0)

    for stream in sorted(streams, key=depth):
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            if os.path.realpath(stream.name).startswith(root):
                stream.close()


def require_regular_file(folder: str, name: str) -> None:
    if os.path.islink(path := os.path.join(folder, name)) or not os.path.isfile(path):
        raise MarinError(f"the step wrote {name}, which is not a regular file. Copy data instead of linking it.")


def hash_large_files(folder: str) -> None:
    """On a disk, hash one worker's files now, so that the process that puts all together need not read them."""
    sizes = storage.list_files(folder) if storage.is_local(folder) else {}
    paths = (storage.join(folder, name) for name, size in sizes.items() if size >= LARGE_BYTES)
    with ThreadPoolExecutor() as pool:
        list(pool.map(storage.hash_once, filter(os.path.isfile, paths)))


def hash_files(folder: str, scratch_folder: str | None = None) -> Files:
    """Only a file that was not hashed as it was written is read."""
    plain, linked = links.listing(folder) if links.may_be_in(folder) else (storage.list_files(folder), {})
    sizes = {
        name: size
        for name, size in sorted((plain | {name: link.size for name, link in linked.items()}).items())
        if not is_junk_file(name) and not (scratch_folder and name.startswith(f"{scratch_folder}/"))
    }

    def describe(name: str) -> dict[str, Any]:
        path = storage.join(folder, name)
        if name.split("/")[0] in (RECORD_FILE, PRIVATE):
            raise MarinError(f"the step wrote {name}, a name that the store keeps for itself")
        if storage.is_local(path):
            require_regular_file(folder, name)
        return {"size": sizes[name], "sha256": linked[name].sha256 if name in linked else storage.hash_once(path)}

    with ThreadPoolExecutor() as pool:
        return dict(zip(sizes, pool.map(describe, sizes), strict=True))
