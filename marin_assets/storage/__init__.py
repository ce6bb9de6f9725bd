"""Files at local paths and fsspec URLs.

Paths here are always literal. fsspec's own `rm`, `mv` and `open` expand `*`, `?` and `[`, which would be a disaster in
a store whose folder has a bracket in its name.

In an attempt's work folder, files are hashed as they are written (`written_hashes`), and on S3 a large one is a link
to an object elsewhere (`links`). The functions here hide both.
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
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from marin_assets.storage import clients, links, uploads, written_hashes
from marin_assets.storage.clients import absolute as absolute
from marin_assets.storage.clients import filesystem, in_parallel, is_local, join
from marin_assets.storage.clients import read_in_parallel as read_in_parallel
from marin_assets.storage.remote_calls import call_remote
from marin_assets.storage.remote_reads import RemoteReader
from marin_assets.storage.work_paths import LARGE_BYTES, work_path

BLOCK_BYTES = 1 << 20


def request(path: str, method: str, *arguments: Any, **options: Any) -> Any:
    """Call a method of the path's file system on it, or on the object that it links to."""
    try:
        return clients.request(path, method, *arguments, **options)
    except FileNotFoundError:
        if (link := links.find(path)) is None:
            raise
    return clients.request(link.target, method, *arguments, **options)


def exists(path: str) -> bool:
    return request(path, "exists") or links.find(path) is not None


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
    names = {posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != own}
    return sorted({name.removesuffix(links.SUFFIX) for name in names} if links.may_be_in(folder) else names)


def list_files(folder: str, *, max_depth: int | None = None, follow_links: bool = False) -> dict[str, int]:
    """The size of every file below a folder, by relative name, sorted. A link that is not followed counts as a file."""
    if links.may_be_in(folder):
        plain, linked = links.listing(folder)
        sizes = {name: link.size for name, link in linked.items()} | plain
        return {name: sizes[name] for name in sorted(sizes) if not max_depth or name.count("/") < max_depth}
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
    if is_local(path):
        with _create_on_disk(path, sha256) as file:  # It is hashed while it is still in the page cache.
            yield file
        return
    # An object appears only when its upload ends. From a file on disk, that upload can be tried again.
    with tempfile.NamedTemporaryFile() as spool:
        yield spool
        spool.flush()
        _upload_file(spool.name, path)


@contextlib.contextmanager
def _create_on_disk(path: str, hash_of: Callable[[str], str] | None) -> Iterator[IO[bytes]]:
    folder, name = posixpath.split(path)
    partial = join(folder, f".{name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open_file(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        known = hash_of(partial) if hash_of and written_hashes.is_wanted(path, os.path.getsize(partial)) else None
        move(partial, path)
        if known:
            written_hashes.note(path, os.stat(path), known)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(partial)
        raise


def remove_partial_files(folder: str) -> None:
    """Delete what `create` was writing when its process was killed."""
    for name in list_files(folder):
        if name.endswith(".partial") and posixpath.basename(name).startswith("."):
            remove(join(folder, name))


def write_bytes(path: str, content: bytes, *, is_temporary: bool = False) -> None:
    """A temporary file is expected to be deleted before the commit. If it is not, that only costs a copy or a read."""
    if is_local(path):
        with _create_on_disk(path, None if is_temporary else lambda _: hashlib.sha256(content).hexdigest()) as file:
            file.write(content)
    elif work_path(path) is None:
        request(path, "pipe_file", content)
    else:
        known = written_hashes.Content(len(content), hashlib.sha256(content).hexdigest())
        if not links.write(path, known, uploads.from_bytes(content), is_temporary):
            request(path, "pipe_file", content, **known.as_metadata(path))


def write_json(path: str, value: Any) -> None:
    """A manifest makes a folder look finished, so it never reaches an artifact's folder before the commit."""
    write_bytes(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n", is_temporary=True)


def write_json_lines(path: str, rows: Iterable[Any]) -> None:
    """A lone surrogate comes out as JSON's own escape for it."""
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write_bytes(path, text.encode(errors="backslashreplace"))


def copy_file(source: str, target: str) -> None:
    """Within one bucket, the store does the copying."""
    if not is_local(source) and source.split("/")[:3] == target.split("/")[:3]:
        if not _copy_as_link(source, target):
            _copy_as_object(source, target)
    elif is_local(source) and not is_local(target):
        _upload_file(source, target)
    else:
        with open_file(source) as original, create(target) as copy:
            shutil.copyfileobj(original, copy, BLOCK_BYTES)


def copy_if_it_has(source: str, target: str, sha256: str) -> bool:
    """Copy a file only if the store can vouch for its hash in the same step, as S3 can for a large one."""
    return links.may_be_in(target) and links.copy(_object_at(source), target, sha256)


def _copy_as_link(source: str, target: str) -> bool:
    if not links.may_be_in(target) or size(source) < LARGE_BYTES:
        return False
    link = _link_at(source)
    return links.copy(link.target, target, link.sha256) if link else links.copy(source, target)


def _copy_as_object(source: str, target: str) -> None:
    try:
        clients.request(source, "cp_file", target)
    except FileNotFoundError:
        if (link := links.find(source)) is None:
            raise
        link.copy_to(target)


def _upload_file(source: str, target: str) -> None:
    def put(**options: Any) -> None:
        call_remote(target, lambda: filesystem(target).put_file(source, target, **options))

    def stamp() -> tuple[int, int]:
        status = os.stat(absolute(source))
        return status.st_size, status.st_mtime_ns

    if work_path(target) is None:
        put()
        return
    before = stamp()
    known = written_hashes.Content(before[0], sha256(source))
    if not links.write(target, known, uploads.from_file(source)):
        put(**known.as_metadata(target))
    if stamp() != before:  # The object would carry the hash of other bytes.
        remove_file(target)
        raise OSError(f"{source} changed while it was being uploaded. Let whatever writes it finish first.")


def _link_at(path: str) -> links.Link | None:
    link = links.find(path)
    return link if link and not clients.request(path, "exists") else None


def _object_at(path: str) -> str:
    return link.target if (link := _link_at(path)) else path


def copy_files(source: str, target: str, names: Iterable[str]) -> None:
    remote = target if is_local(source) else source
    in_parallel(remote, lambda name: copy_file(join(source, name), join(target, name)), names)


def move(source: str, target: str) -> None:
    """Move a file or, on a local disk, a folder. Locally this is atomic."""
    if is_local(source):
        make_folder(posixpath.dirname(target))
        known = written_hashes.noted(source) if work_path(target) else None
        os.replace(source, target)
        if known:
            written_hashes.note(target, os.stat(target), known)
    else:
        copy_file(source, target)
        remove_file(source)


def remove_file(path: str) -> None:
    links.remove(links.find_all(path))
    clients.remove_object(path)


def remove(path: str) -> None:
    """Delete a file or folder, if it exists."""
    if is_local(path):
        with contextlib.suppress(FileNotFoundError):
            filesystem(path).rm(path, recursive=True)
    elif names := list(clients.list_objects(path)):
        links.remove(links.among(path, names))
        plain = [join(path, name) for name in names if links.parse(join(path, name)) is None]
        in_parallel(path, clients.remove_object, plain)
    else:
        remove_file(path)


def remove_empty_folders(folder: str) -> None:
    if is_local(folder):
        for path, _, _ in os.walk(folder, topdown=False):
            if path != folder and not os.listdir(path):
                os.rmdir(path)


def sha256(path: str) -> str:
    def read_through() -> str:
        digest = hashlib.sha256()
        with filesystem(path).open(target, "rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    target = _object_at(path)
    return read_through() if is_local(path) else call_remote(path, read_through)


def known_sha256(path: str) -> str | None:
    """The hash that a file had when a worker wrote it. None if that is unknown, or it has been written since."""
    if is_local(path):
        return written_hashes.noted(path)
    content = written_hashes.describe_object(_object_at(path))[0]
    return content and content.sha256


def hash_once(path: str) -> str:
    """The hash of a file that is finished. It is read only if no worker has hashed it before."""
    if known := known_sha256(path):
        return known
    if not is_local(path):
        return sha256(path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        status = os.fstat(file.fileno())
    digest = sha256(path)
    if written_hashes.is_wanted(path, status.st_size):
        written_hashes.note(path, status, digest)
    return digest


def hash_json(value: Any) -> str:
    """The SHA-256 of a value's canonical JSON text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
