"""The fsspec client of a path, and requests through it."""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from marin_assets.errors import MarinError
from marin_assets.storage.daemon_pool import DaemonPool
from marin_assets.storage.remote_calls import call_remote

Item = TypeVar("Item")
Value = TypeVar("Value")

_PARALLEL_REQUESTS = 16
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}


def is_local(path: str) -> bool:
    return "://" not in path or path.startswith("file://")


def is_s3(path: str) -> bool:
    return path.startswith(("s3://", "s3a://"))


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


def list_objects(folder: str) -> dict[str, dict[str, Any]]:
    """What a bucket says of every object below a folder, by relative name."""
    root = filesystem(folder)._strip_protocol(folder).rstrip("/") + "/"
    # Consoles mark a bucket's folders with empty objects whose names end in a slash.
    listing = request(folder, "find", detail=True).items()
    return {path.removeprefix(root): info for path, info in listing if path.startswith(root) and path[-1] != "/"}


def remove_object(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        request(path, "rm_file")


def call_s3(path: str, operation: str, **arguments: Any) -> dict[str, Any]:
    """One operation of S3's API on an object."""
    bucket, key = bucket_and_key(path)
    return call_remote(path, lambda: filesystem(path).call_s3(operation, Bucket=bucket, Key=key, **arguments))


def bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key
