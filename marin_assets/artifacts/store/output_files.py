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


def hash_files(folder: str) -> Files:
    sizes = {name: size for name, size in storage.list_files(folder).items() if not is_junk_file(name)}

    def describe(name: str) -> dict[str, Any]:
        path = storage.join(folder, name)
        if name.split("/")[0] in (RECORD_FILE, PRIVATE):
            raise MarinError(f"the step wrote {name}, a name that the store keeps for itself")
        if storage.is_local(path):
            require_regular_file(folder, name)
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        return {"size": sizes[name], "sha256": storage.sha256(path)}

    with ThreadPoolExecutor() as pool:
        return dict(zip(sizes, pool.map(describe, sizes), strict=True))
