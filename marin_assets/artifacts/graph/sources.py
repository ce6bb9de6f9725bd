"""What a step reads from outside the store, and how to tell whether that has changed."""

import os
import posixpath
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

from marin_assets import storage
from marin_assets.errors import MarinError, Unavailable, shorten_list
from marin_assets.globs import is_hidden, matching
from marin_assets.url_credentials import redact_url

# File times are coarse, so a file that changed this recently could change again without its times moving.
_SETTLE_SECONDS = 2.0
_GLOB_CHARACTER = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class SourceState:
    identity: str
    """A Hub commit, or a hash of the files' names and content."""
    location: str = ""
    """The file or folder, as an absolute path."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """`size`, `sha256` and `stamp` by path below `location`, which is empty if that is the file itself."""

    def paths(self) -> list[str]:
        return [storage.join(self.location, name) for name in self.files]


def identities(states: Mapping[str, SourceState]) -> dict[str, str]:
    return {label: state.identity for label, state in states.items()}


def states_of(known: Mapping[str, str]) -> dict[str, SourceState]:
    return {label: SourceState(identity) for label, identity in known.items()}


class Source(Protocol):
    @property
    def label(self) -> str:
        """The source as the user wrote it, without secrets."""

    def observe(self, known: SourceState | None, pinned: bool) -> SourceState:
        """Its current state, or raises `Unavailable`. A pinned source that has revisions keeps the known one."""


def find_files(pattern: str, folder_filter: Callable[[str], bool]) -> tuple[str, list[str]]:
    """Resolve a file, folder or glob to a location and the names below it. Hidden files count only if named."""
    location = storage.absolute(pattern)
    is_url = location.startswith(("http://", "https://"))
    if not is_url and storage.is_folder(location):
        names = storage.list_files(location, follow_links=True)
        return location, [name for name in names if not is_hidden(name) and folder_filter(name)]
    if storage.exists(location):
        return location, [""]
    parts = pattern.split("/")
    first_glob = next((index for index, part in enumerate(parts) if _is_glob(part, parts[: index + 1])), None)
    if is_url or first_glob is None:
        return location, []
    location, glob = storage.absolute("/".join([*parts[:first_glob], ""]) or "."), "/".join(parts[first_glob:])
    names = storage.list_files(location, max_depth=None if "**" in glob else glob.count("/") + 1, follow_links=True)
    return location, [name for name in matching(names, glob) if is_hidden(glob) or not is_hidden(name)]


def _is_glob(part: str, path: list[str]) -> bool:
    return _GLOB_CHARACTER.search(part) is not None and not storage.is_folder(storage.absolute("/".join(path)))


@dataclass(frozen=True)
class FileSource:
    """A file, folder or glob, local or at an fsspec URL."""

    pattern: str
    folder_filter: Callable[[str], bool] = lambda name: True
    wanted: str = "files"
    role: str = ""
    """Tells this source from another that a step reads at the same path."""
    hint: str = ""

    @property
    def label(self) -> str:
        return redact_url(self.pattern) + (f" ({self.role})" if self.role else "")

    def observe(self, known: SourceState | None, pinned: bool) -> SourceState:
        try:
            location, names = find_files(self.pattern, self.folder_filter)
            if not names:
                raise Unavailable(f"{self._explain_nothing(location)}. {self.hint}".strip())
            return observe_files(location, names, known)
        except OSError as error:
            # An unreachable store says nothing of its content. A local file that cannot be read has changed.
            failure = MarinError if storage.is_local(self.pattern) else Unavailable
            raise failure(redact_url(f"cannot read {self.pattern}: {error}")) from error

    def last_change(self) -> float:
        """When one of its files was last written, added or, on a local disk, removed. This hashes nothing."""
        if self.pattern.startswith(("http://", "https://")):
            return 0
        location, names = find_files(self.pattern, self.folder_filter)
        paths = [storage.join(location, name) for name in names]
        if not storage.is_local(location):
            return max((storage.request(path, "modified").timestamp() for path in paths), default=0)
        # A folder's own time also moves for files that are none of ours, so only a folder that was named counts.
        if location == storage.absolute(self.pattern) and names != [""]:
            paths += {os.path.dirname(path) for path in paths}
        return max((os.stat(path).st_ctime for path in paths if os.path.exists(path)), default=0)

    def _explain_nothing(self, location: str) -> str:
        if location == storage.absolute(self.pattern) and storage.is_folder(location):
            return f"the folder {self.label} holds no {self.wanted}"
        is_relative = storage.is_local(self.pattern) and not self.pattern.startswith(("/", "~", "file:"))
        return f"{self.label} matches no file" + (f" (looking from {os.getcwd()})" if is_relative else "")


def observe_files(location: str, names: list[str], known: SourceState | None) -> SourceState:
    before = known.files if known and known.location == location else {}
    with ThreadPoolExecutor() as pool:
        entries = pool.map(lambda name: _file_entry(storage.join(location, name), before.get(name)), names)
        files = dict(zip(names, entries, strict=True))
    return SourceState(storage.hash_json({name: file["sha256"] for name, file in files.items()}), location, files)


def _file_entry(path: str, before: dict[str, Any] | None) -> dict[str, Any]:
    size, stamp = _size_and_stamp(path)
    if stamp is None:
        return {"size": size, "sha256": storage.sha256(path), "stamp": None}
    if before is not None and before["stamp"] == stamp:
        return before
    return {"size": size, "sha256": _hash_once(path, stamp), "stamp": stamp}


@lru_cache(maxsize=1 << 16)
def _hash_once(path: str, stamp: str) -> str:
    return storage.sha256(path)


def _size_and_stamp(path: str) -> tuple[int, str | None]:
    """The stamp changes whenever the content does, which avoids hashing a corpus on every run."""
    if storage.is_local(path):
        status = os.stat(path)
        # Unlike the modification time, the change time cannot be set back.
        stamp = f"{status.st_size}-{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        return status.st_size, stamp if time.time() - status.st_ctime > _SETTLE_SECONDS else None
    info = storage.request(path, "info")
    tag = info.get("generation") or info.get("ETag") or info.get("etag")
    return info["size"], f"{info['size']}-{tag}" if tag else None


def changed_since(state: SourceState, timestamp: float) -> bool:
    """Whether a local file of the source was written, even with the same content, after a time."""
    return any(storage.is_local(path) and os.stat(path).st_ctime > timestamp for path in state.paths())


def describe_change(label: str, before: SourceState, after: SourceState) -> str:
    if not after.files:
        return f"source {label}: commit {before.identity[:12]} -> {after.identity[:12]}"
    changes = []
    for name in sorted({*before.files, *after.files}) if before.files else ():
        old, new = before.files.get(name), after.files.get(name)
        if old is None or new is None or old["sha256"] != new["sha256"]:
            verb = "was added" if old is None else "was removed" if new is None else "changed"
            changes.append(f"{name or posixpath.basename(label)} {verb}")
    return f"source {label}: {shorten_list(changes) or 'its content changed'}"
