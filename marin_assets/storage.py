"""Files at local paths and fsspec URLs.

Paths here are always literal. fsspec's own `rm`, `mv` and `open` expand `*`, `?` and `[`, which would be a disaster in
a store whose folder has a bracket in its name.
"""

import contextlib
import hashlib
import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from marin_assets.errors import MarinError

BLOCK_BYTES = 1 << 20


def is_local(path: str) -> bool:
    return "://" not in path or path.startswith("file://")


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path)
    if is_local(path):
        return os.path.abspath(os.path.expanduser(path.removeprefix("file://")))
    return path.rstrip("/")


def join(folder: str, *names: str) -> str:
    return "/".join([folder.removesuffix("/"), *filter(None, names)])


def filesystem(path: str) -> fsspec.AbstractFileSystem:
    if is_local(path):
        return LocalFileSystem()
    protocol = path.partition("://")[0]
    try:
        # Listings are never cached: other processes change the store.
        return fsspec.core.url_to_fs(path, use_listings_cache=False)[0]
    except (ImportError, ValueError) as error:
        raise MarinError(f"cannot open {protocol}:// paths: {error}") from error


def exists(path: str) -> bool:
    return filesystem(path).exists(path)


def locate(folder: str, name: str) -> str | None:
    """The path of a file in a folder, if it is there."""
    return join(folder, name) if exists(join(folder, name)) else None


def is_folder(path: str) -> bool:
    return filesystem(path).isdir(path)


def size(path: str) -> int:
    return filesystem(path).size(path)


def make_folder(path: str) -> None:
    if is_local(path):
        filesystem(path).makedirs(path, exist_ok=True)


def children(folder: str) -> list[str]:
    """The names directly in a folder, sorted; none if it does not exist."""
    try:
        paths = filesystem(folder).ls(folder, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(posixpath.basename(path.rstrip("/")) for path in paths)


def list_files(folder: str, *, max_depth: int | None = None, follow_links: bool = False) -> dict[str, int]:
    """The size of every file below a folder, by relative name, sorted. A link that is not followed counts as a file."""
    fs = filesystem(folder)
    root = fs._strip_protocol(folder).rstrip("/") + "/"
    if is_local(folder):
        entries = _walk(fs, root, max_depth or -1, follow_links)
    else:
        entries = iter(fs.find(folder, maxdepth=max_depth, detail=True).items())
    return dict(sorted((path.removeprefix(root), info["size"]) for path, info in entries if path.startswith(root)))


def _walk(fs: LocalFileSystem, folder: str, depth: int, follow_links: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """fsspec's own walk passes over a folder that it cannot read, which would silently drop its files."""
    try:
        entries = fs.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return
    for info in entries:
        path = info["name"]
        if info["type"] != "directory" and not (follow_links and info["islink"] and os.path.isdir(path)):
            yield path, info
        elif depth != 1 and not (os.path.realpath(folder) + "/").startswith(os.path.realpath(path) + "/"):
            yield from _walk(fs, path, depth - 1, follow_links)


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    if "r" not in mode:
        make_folder(posixpath.dirname(path))
    return filesystem(path).open(path, mode)


def read_bytes(path: str, start: int | None = None, end: int | None = None) -> bytes:
    return filesystem(path).cat_file(path, start=start, end=end)


def read_json(path: str) -> Any:
    return json.loads(read_bytes(path))


@contextlib.contextmanager
def create(path: str) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all."""
    folder, name = posixpath.split(path)
    partial = join(folder, f".{name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open_file(partial, "wb") as file:
            yield file
            if is_local(path):
                file.flush()
                os.fsync(file.fileno())
        move(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(partial)
        raise


def remove_partial_files(folder: str) -> None:
    """Clear away what `create` was writing when its process was killed."""
    for name in list_files(folder):
        if name.endswith(".partial") and posixpath.basename(name).startswith("."):
            remove(join(folder, name))


def write_bytes(path: str, content: bytes) -> None:
    with create(path) as file:
        file.write(content)


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def move(source: str, target: str) -> None:
    """Move a file or folder. Locally this is atomic."""
    make_folder(posixpath.dirname(target))
    fs = filesystem(source)
    if is_local(source):
        os.replace(source, target)
        return
    for name in [""] if fs.isfile(source) else list_files(source):
        fs.cp_file(join(source, name), join(target, name))
        fs.rm_file(join(source, name))


def remove(path: str) -> None:
    """Delete a file or folder, if it exists."""
    fs = filesystem(path)
    with contextlib.suppress(FileNotFoundError):
        if is_local(path):
            fs.rm(path, recursive=True)
            return
        for name in [""] if fs.isfile(path) else list_files(path):
            fs.rm_file(join(path, name))


def remove_empty_folders(folder: str) -> None:
    if is_local(folder):
        for path, _, _ in os.walk(folder, topdown=False):
            if path != folder and not os.listdir(path):
                os.rmdir(path)


def sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open_file(path) as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def hash_json(value: Any) -> str:
    """The SHA-256 of a value's canonical JSON text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
