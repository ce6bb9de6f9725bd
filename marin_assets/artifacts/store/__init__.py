"""Where artifacts live under a prefix, and finding them by name."""

import difflib
import getpass
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from marin_assets import storage
from marin_assets.artifacts.graph.names import DEV, USERS_FOLDER, is_calendar, is_segment, version_order
from marin_assets.artifacts.store.folder import PRIVATE, Folder
from marin_assets.artifacts.store.record import RECORD_FILE
from marin_assets.errors import MarinError
from marin_assets.fields import reject
from marin_assets.storage.stamps import FileHashes


def _current_user() -> str:
    if user := os.environ.get("MARIN_USER"):
        if not is_segment(user):
            reject("MARIN_USER", user, "one word of letters, digits, '_', '-' and '.'")
        return user
    try:
        return re.sub(r"^[.-]|[^A-Za-z0-9_.-]", "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid-{os.getuid()}"


@dataclass(frozen=True)
class Store:
    prefix: str
    user: str

    @classmethod
    def from_environment(cls, prefix: str | None = None) -> "Store":
        prefix = storage.absolute(prefix or os.environ.get("MARIN_PREFIX") or "local_store")
        if storage.is_local(prefix) and os.path.isfile(prefix):
            raise MarinError(f"MARIN_PREFIX is {prefix}, which is a file and not a folder")
        return cls(prefix, _current_user())

    @property
    def cache(self) -> str:
        return storage.join(self.prefix, ".cache")

    @cached_property
    def hashes(self) -> FileHashes:
        return FileHashes(storage.join(self.cache, "hashes"))

    def folder(self, name: str, version: str) -> Folder:
        relative = f"{USERS_FOLDER}/{self.user}/{name}/{version}" if version == DEV else f"{name}/{version}"
        # Locks live apart from the artifacts, so that deleting a folder does not free its lease.
        lock = storage.join(self.prefix, ".locks", relative + ".lock")
        return Folder(name, version, storage.join(self.prefix, relative), lock)

    def folders(self) -> list[Folder]:
        """Every calendar version, and this user's dev versions, finished or not."""
        found = [*self._search(self.prefix, ""), *self._search(storage.join(self.prefix, USERS_FOLDER, self.user), "")]
        return sorted(found, key=lambda folder: (folder.name, version_order(folder.version)))

    def _search(self, root: str, name: str) -> Iterator[Folder]:
        for child in filter(is_segment, storage.children(storage.join(root, name))):
            path = storage.join(root, name, child)
            if (not name and child == USERS_FOLDER) or not storage.is_folder(path):
                continue
            is_version = is_calendar(child) if root == self.prefix else child == DEV
            if name and is_version and not {RECORD_FILE, PRIVATE}.isdisjoint(storage.children(path)):
                yield self.folder(name, child)
            else:
                yield from self._search(root, f"{name}/{child}".lstrip("/"))

    def find(self, text: str) -> list[Folder]:
        """The versions that `NAME`, `NAME@VERSION`, `NAME/VERSION` or a folder's path means, oldest first."""
        folders = self.folders()
        wanted = text.rstrip("/")
        found = [
            folder
            for folder in folders
            if wanted in (folder.name, str(folder), f"{folder.name}/{folder.version}")
            or storage.absolute(wanted) == folder.path
        ]
        if not found:
            close = difflib.get_close_matches(wanted, [str(folder) for folder in folders], n=1, cutoff=0.5)
            advice = f"Did you mean {close[0]}?" if close else "`marin-assets ls` lists what is there."
            raise MarinError(f"there is no artifact {text} in {self.prefix}. {advice}")
        return found
