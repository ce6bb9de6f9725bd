"""Files at local paths and fsspec URLs.

Paths here are always literal. fsspec's own `rm`, `mv` and `open` expand `*`, `?` and `[`, which would be a disaster in
a store whose folder has a bracket in its name.
"""

import contextlib
import hashlib
import io
import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from marin_assets.errors import MarinError
from marin_assets.storage.daemon_pool import DaemonPool
from marin_assets.storage.remote_calls import call_remote
from marin_assets.storage.remote_reads import RemoteReader

BLOCK_BYTES = 1 << 20
Item = TypeVar("Item")
Value = TypeVar("Value")

_PARALLEL_REQUESTS = 16
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}


def is_local(path: str) -> bool:
    return "://" not in path or path.startswith("file://")


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path)
    if is_local(path):
        return os.path.abspath(os.path.expanduser(path.removeprefix("file://")))
    return path.rstrip("/")


def join(folder: str, *names: str) -> str:
    return "/".join([folder.removesuffix("/"), *filter(None, names)])


def _client_options(protocol: str) -> dict[str, Any]:
    if protocol != "s3":
        return {}
    # With botocore's ten connections, a few batches that are read ahead would keep every other request waiting.
    return {"config_kwargs": {"max_pool_connections": 256} | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})}


def filesystem(path: str) -> fsspec.AbstractFileSystem:
    if is_local(path):
        return LocalFileSystem()
    protocol = path.partition("://")[0]
    try:
        # Listings are never cached: other processes change the store.
        return fsspec.core.url_to_fs(path, use_listings_cache=False, **_client_options(protocol))[0]
    except (ImportError, ValueError) as error:
        cause = (
            f"install the `{_EXTRAS[protocol]}` extra"
            if protocol in _EXTRAS and isinstance(error, ImportError)
            else error
        )
        raise MarinError(f"cannot open {protocol}:// paths: {cause}") from error


def request(path: str, method: str, *arguments: Any, **options: Any) -> Any:
    """Call a method of the path's file system on it."""

    def call() -> Any:
        return getattr(fs, method)(path, *arguments, **options)

    fs = filesystem(path)
    return call() if is_local(path) else call_remote(path, call)


def in_parallel(path: str, action: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Map over items: several at once if they are at a URL, where each waits for the network."""
    if is_local(path):
        return list(map(action, items))
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        return list(pool.map(action, items))
    finally:
        pool.shutdown(cancel_futures=True)


def read_in_parallel(path: str, read: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """The same for reads, which neither an error nor the end of the process has to wait for."""
    if is_local(path):
        return list(map(read, items))
    with contextlib.closing(DaemonPool(_PARALLEL_REQUESTS)) as pool:
        return [future.result() for future in [pool.submit(read, item) for item in items]]


def exists(path: str) -> bool:
    return request(path, "exists")


def locate(folder: str, name: str) -> str | None:
    """The path of a file in a folder, if it is there."""
    return join(folder, name) if exists(join(folder, name)) else None


def is_folder(path: str) -> bool:
    if is_local(path):
        return filesystem(path).isdir(path)
    try:  # `isdir` would answer an outage with False.
        return request(path, "info")["type"] == "directory"
    except FileNotFoundError:
        return False


def size(path: str) -> int:
    return request(path, "size")


def make_folder(path: str) -> None:
    if is_local(path):
        filesystem(path).makedirs(path, exist_ok=True)


def children(folder: str) -> list[str]:
    """The names directly in a folder, sorted; none if it does not exist."""
    try:
        paths = request(folder, "ls", detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    own = filesystem(folder)._strip_protocol(folder).rstrip("/")
    return sorted({posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != own})


def list_files(folder: str, *, max_depth: int | None = None, follow_links: bool = False) -> dict[str, int]:
    """The size of every file below a folder, by relative name, sorted. A link that is not followed counts as a file."""
    fs = filesystem(folder)
    root = fs._strip_protocol(folder).rstrip("/") + "/"
    if is_local(folder):
        entries = _walk(fs, root, max_depth or -1, follow_links)
    elif max_depth:
        entries = _walk_url(folder, max_depth)
    else:
        entries = iter(request(folder, "find", detail=True).items())
    # Consoles mark a bucket's folders with empty objects whose names end in a slash.
    files = ((path, info["size"]) for path, info in entries if path.startswith(root) and not path.endswith("/"))
    return dict(sorted((path.removeprefix(root), size) for path, size in files))


def _walk_url(folder: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    with contextlib.suppress(FileNotFoundError):
        for info in request(folder, "ls", detail=True):
            inner = f"{folder.partition('://')[0]}://{info['name'].rstrip('/')}"
            if info["type"] != "directory":
                yield info["name"], info
            elif depth > 1 and inner != folder:
                yield from _walk_url(inner, depth - 1)


def _walk(fs: LocalFileSystem, folder: str, depth: int, follow_links: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """fsspec's own walk skips a folder that it cannot read, which would silently drop its files."""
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
    if mode == "rb" and not is_local(path):
        return io.BufferedReader(RemoteReader(path, lambda: request(path, "open", mode)))
    if "r" not in mode:
        make_folder(posixpath.dirname(path))
    return request(path, "open", mode)


def read_bytes(path: str, start: int | None = None, end: int | None = None) -> bytes:
    return request(path, "cat_file", start=start, end=end)


def read_json(path: str) -> Any:
    return json.loads(read_bytes(path))


@contextlib.contextmanager
def create(path: str) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all."""
    if not is_local(path):
        # An object appears only when its upload ends. From a file on disk, that upload can be tried again.
        with tempfile.NamedTemporaryFile() as spool:
            yield spool
            spool.flush()
            copy_file(spool.name, path)
        return
    folder, name = posixpath.split(path)
    partial = join(folder, f".{name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open_file(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(partial)
        raise


def remove_partial_files(folder: str) -> None:
    """Delete what `create` was writing when its process was killed."""
    for name in list_files(folder):
        if name.endswith(".partial") and posixpath.basename(name).startswith("."):
            remove(join(folder, name))


def write_bytes(path: str, content: bytes) -> None:
    if not is_local(path):
        request(path, "pipe_file", content)
        return
    with create(path) as file:
        file.write(content)


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def write_json_lines(path: str, rows: Iterable[Any]) -> None:
    """A lone surrogate comes out as JSON's own escape for it."""
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write_bytes(path, text.encode(errors="backslashreplace"))


def copy_file(source: str, target: str) -> None:
    """Within one bucket, the store does the copying."""
    if not is_local(source) and source.split("/")[:3] == target.split("/")[:3]:
        request(source, "cp_file", target)
    elif is_local(source) and not is_local(target):
        call_remote(target, lambda: filesystem(target).put_file(source, target))
    else:
        with open_file(source) as original, create(target) as copy:
            shutil.copyfileobj(original, copy, BLOCK_BYTES)


def copy_files(source: str, target: str, names: Iterable[str]) -> None:
    remote = target if is_local(source) else source
    in_parallel(remote, lambda name: copy_file(join(source, name), join(target, name)), names)


def move(source: str, target: str) -> None:
    """Move a file or, on a local disk, a folder. Locally this is atomic."""
    if is_local(source):
        make_folder(posixpath.dirname(target))
        os.replace(source, target)
    else:
        copy_file(source, target)
        remove_file(source)


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        request(path, "rm_file")


def remove(path: str) -> None:
    """Delete a file or folder, if it exists."""
    if is_local(path):
        with contextlib.suppress(FileNotFoundError):
            filesystem(path).rm(path, recursive=True)
    else:
        in_parallel(path, lambda name: remove_file(join(path, name)), list_files(path) or [""])


def remove_empty_folders(folder: str) -> None:
    if is_local(folder):
        for path, _, _ in os.walk(folder, topdown=False):
            if path != folder and not os.listdir(path):
                os.rmdir(path)


def sha256(path: str) -> str:
    def read_through() -> str:
        digest = hashlib.sha256()
        with filesystem(path).open(path, "rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    return read_through() if is_local(path) else call_remote(path, read_through)


def hash_json(value: Any) -> str:
    """The SHA-256 of a value's canonical JSON text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
