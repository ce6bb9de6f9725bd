"""Telling that a file was written without reading it, and remembering the hashes of those that were not."""

import contextlib
import os
import pathlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from marin_assets import storage

_TICK_SECONDS = 0.05
WORTH_REMEMBERING_BYTES = 1 << 20


@dataclass(frozen=True)
class Stamp:
    """What a disk or a bucket says about a file."""

    size: int
    content: str | None
    """Changes whenever the content does. None if that cannot be relied on. Records store it."""
    write: str
    """Changes with every write, even of the same bytes, unless only `moved` shows it."""
    moved: float = 0
    """When a local file was last written, renamed or linked, or got other permissions. It cannot be set back."""
    access: str = ""
    """Its permissions, owner and number of links."""

    def was_written(self, earlier: "Stamp") -> bool:
        """Whether it was written or replaced since an earlier stamp. A `chmod` or a new hard link is neither."""
        return self.write != earlier.write or (self.moved != earlier.moved and self.access == earlier.access)


def stamp(path: str) -> Stamp:
    return _local_stamp(path) if storage.is_local(path) else _object_stamp(storage.request(path, "info"))


def folder_stamps(folder: str, is_wanted: Callable[[str], bool]) -> dict[str, Stamp]:
    """The stamps of a local folder and of those in it, which change when a file comes or goes."""
    names = []
    for path, inner, _ in os.walk(folder) if storage.is_local(folder) else ():
        names.append(path.removeprefix(folder).lstrip("/"))
        inner[:] = [name for name in inner if is_wanted(storage.join(names[-1], name).lstrip("/"))]
    return stamps(folder, names) if names else {}


def way_to(path: str) -> dict[str, tuple[int, int]]:
    """The inode and change time of each link above a local path, and of each folder that may have been renamed."""
    marks = {}
    for parent in map(str, pathlib.PurePath(path).parents if storage.is_local(path) else ()):
        with contextlib.suppress(OSError):
            status = os.lstat(parent)
            if os.path.islink(parent) or status.st_ctime_ns != status.st_mtime_ns:
                marks[parent] = status.st_ino, status.st_ctime_ns
    return marks


def settle() -> None:
    """Wait until files that were written a moment ago have stamps to rely on."""
    time.sleep(_TICK_SECONDS)


def stamps(folder: str, names: Iterable[str]) -> dict[str, Stamp]:
    """The stamps of those of a folder's files that exist. A bucket is asked once."""
    if not storage.is_local(folder):
        root = storage.filesystem(folder)._strip_protocol(folder).rstrip("/")
        listing = storage.request(folder, "find", detail=True)
        return {name: _object_stamp(info) for name in names if (info := listing.get(storage.join(root, name)))}
    found = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found[name] = _local_stamp(storage.join(folder, name))
    return found


def _local_stamp(path: str) -> Stamp:
    status, link = os.stat(path), os.lstat(path)
    write = f"{status.st_size}-{status.st_ino}-{status.st_mtime_ns}"
    # A file that changed within the last tick of its disk's clock could change again without its times moving.
    tick = _TICK_SECONDS if status.st_ctime_ns % 10**9 else 2
    content = f"{write}-{status.st_ctime_ns}" if time.time() - status.st_ctime > tick else None
    access = f"{status.st_mode}-{status.st_uid}-{status.st_gid}-{status.st_nlink}"
    return Stamp(status.st_size, content, write, max(status.st_ctime, link.st_ctime), access)


def _object_stamp(info: Mapping[str, Any]) -> Stamp:
    tag = info.get("generation") or info.get("ETag") or info.get("etag")
    content = f"{info['size']}-{tag}" if tag else None
    # S3's tag is a hash of the content, so it comes back when the content does.
    return Stamp(info["size"], content, f"{content}-{info.get('LastModified', '')}")


class FileHashes:
    """Hashes files, each once for as long as its stamp stays. `save` carries that over to later processes."""

    def __init__(self, folder: str | None = None) -> None:
        """`folder` holds one JSON file for each location. Any of them may be deleted."""
        self._folder, self._lock = folder, threading.Lock()
        self._known: dict[str, dict[str, list[str]]] = {}
        self._unsaved: set[str] = set()

    def of(self, location: str, files: Mapping[str, Stamp]) -> dict[str, str]:
        """The SHA-256 of each file, by its name below `location`."""
        known = self.remembered(location, files)
        names = [name for name in files if name not in known]
        with ThreadPoolExecutor() as pool:
            new = dict(zip(names, pool.map(storage.sha256, [storage.join(location, n) for n in names]), strict=True))
        self.remember(location, files, new)
        return known | new

    def remembered(self, location: str, files: Mapping[str, Stamp]) -> dict[str, str]:
        """Those hashes that need no reading."""
        if not _is_worth_remembering(location, files.values()):
            return {}
        entries = [self._known.get(location, {}), self._read(location)]
        return {
            name: each[name][1]
            for name, file in files.items()
            for each in entries
            if name in each and each[name][0] == _key(file)
        }

    def remember(self, location: str, files: Mapping[str, Stamp], hashes: Mapping[str, str]) -> None:
        """Note that the files with these stamps have these hashes."""
        if hashes and _is_worth_remembering(location, files.values()):
            entries = {name: [key, hashes[name]] for name in hashes if name in files and (key := _key(files[name]))}
            with self._lock:
                self._known[location] = self._known.get(location, {}) | entries
                self._unsaved.add(location)

    def save(self) -> None:
        with self._lock:
            locations, self._unsaved = self._unsaved, set()
        for location in locations if self._folder else ():
            with contextlib.suppress(OSError):  # A store that is read-only or full still serves what it has.
                storage.write_json(self._path(location), self._read(location) | self._known[location])

    def _path(self, location: str) -> str:
        return storage.join(self._folder or "", storage.hash_json(location) + ".json")

    def _read(self, location: str) -> dict[str, list[str]]:
        try:
            entries = storage.read_json(self._path(location)) if self._folder else {}
            return {name: [key, sha256] for name, (key, sha256) in entries.items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}


def _key(file: Stamp) -> str | None:
    return file.content and f"{file.write}-{file.moved}"


def _is_worth_remembering(location: str, files: Iterable[Stamp]) -> bool:
    sizes = [file.size for file in files]
    return sum(sizes) >= WORTH_REMEMBERING_BYTES if storage.is_local(location) else bool(sizes)
