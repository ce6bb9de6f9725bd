"""A bundle's archive: files of this machine, mirrored under one folder by their absolute paths, and a manifest."""

import hashlib
import io
import json
import os
import re
import tarfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.user_code.modules import MIRROR
from marin_assets.compute.project import MAX_FILE_BYTES, project_files
from marin_assets.errors import MarinError, shorten_list

MANIFEST = "manifest.json"
MAX_BYTES = 100 << 20

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(\s|\\n)+[A-Za-z0-9+/]{40}")


def mirror(path: str) -> str:
    return MIRROR + os.path.abspath(path).rstrip("/")


def mirror_root(folder: str) -> str:
    return os.path.join(folder, MIRROR)


class Archive:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._contents: dict[str, bytes] = {}
        self._executable: set[str] = set()
        self._size = 0

    def add_bytes(self, name: str, content: bytes) -> None:
        self._size += len(content) - len(self._contents.get(name, b""))
        self._contents[name] = content
        if self._size > MAX_BYTES:
            largest = sorted(self._contents, key=lambda name: -len(self._contents[name]))
            raise MarinError(
                f"the project's files come to more than {MAX_BYTES >> 20} MB. Put data in the bucket, and list it in "
                f".gitignore. The largest: {shorten_list([name.removeprefix(MIRROR) for name in largest])}."
            )

    def add_needed(self, paths: Iterable[str]) -> None:
        for path in paths:
            if cause := self._try_to_add(path, MAX_BYTES):
                raise MarinError(f"{path} cannot be sent to the cluster: it {cause}")

    def add_project(self, root: str, notify: Callable[[str], None]) -> None:
        causes = {path: self._try_to_add(path, MAX_FILE_BYTES) for path in project_files(root)}
        if left := [f"{os.path.relpath(path, root)} ({cause})" for path, cause in causes.items() if cause]:
            notify(f"not sent to the cluster: {shorten_list(left)}")

    def _try_to_add(self, path: str, max_bytes: int) -> str | None:
        """Returns the reason to leave the file out, if there is one."""
        if mirror(path) in self._contents:
            return None
        if os.path.getsize(path) > max_bytes:
            return f"is larger than {max_bytes >> 20} MB"
        content = storage.read_bytes(path)
        for name, value in self._secrets.items():
            if os.fsencode(value) in content:
                return f"holds the value of {name}"
        if _PRIVATE_KEY.search(content):
            return "holds a private key"
        self.add_bytes(mirror(path), content)
        if os.access(path, os.X_OK):
            self._executable.add(mirror(path))
        return None

    def upload(self, url: str, manifest: Mapping[str, Any]) -> str:
        """Returns the SHA-256 with which the receiver verifies the archive."""
        self.add_bytes(MANIFEST, json.dumps(manifest).encode())
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as archive:
            for name, content in self._contents.items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(content), 0o755 if name in self._executable else 0o644
                archive.addfile(entry, io.BytesIO(content))
        storage.write_bytes(url, packed.getvalue())
        return hashlib.sha256(packed.getvalue()).hexdigest()
