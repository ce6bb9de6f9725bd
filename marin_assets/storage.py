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
    sizes: dict[str, int] = {}
    for path, info in fs.find(folder, maxdepth=max_depth, detail=True, on_error=_raise_unless_missing).items():
        if not path.startswith(root):
            continue
        name = path.removeprefix(root)
        if not (follow_links and info.get("islink") and fs.isdir(path)):
            sizes[name] = info["size"]
            continue
        depth = None if max_depth is None else max_depth - name.count("/") - 1
        if depth != 0 and not (root + name).startswith(os.path.realpath(path) + "/"):
            inner = list_files(path, max_depth=depth, follow_links=True)
            sizes.update({f"{name}/{file}": file_size for file, file_size in inner.items()})
    return dict(sorted(sizes.items()))


def _raise_unless_missing(error: OSError) -> None:
    # By default fsspec passes over a folder that it cannot read, which would silently drop its files.
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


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
