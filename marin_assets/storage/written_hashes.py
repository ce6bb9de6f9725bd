"""The hash that a file had when its worker wrote it, kept so that no later process has to read the file for it.

In a bucket it is part of the object's metadata, which a copy keeps and a new write replaces. On a disk it is a note,
named by what any write to the file would change.
"""

import contextlib
import hashlib
import os
import re
from typing import Any, NamedTuple

from marin_assets.storage import clients
from marin_assets.storage.work_paths import HASHES, LARGE_BYTES, work_path

_KEY = "marin-content"
_SHA256 = re.compile("[0-9a-f]{64}")


class Content(NamedTuple):
    size: int
    sha256: str

    def as_metadata(self, path: str) -> dict[str, Any]:
        """Options for the client's upload. The size is there because s3fs keeps metadata when it appends."""
        return {"Metadata" if clients.is_s3(path) else "metadata": {_KEY: f"{self.size}-{self.sha256}"}}


def describe_object(path: str) -> tuple[Content | None, str]:
    """What an object's metadata says that it holds, and on S3 its ETag."""
    if clients.is_s3(path):
        head = clients.call_s3(path, "head_object")
        size, metadata, tag = head["ContentLength"], head.get("Metadata"), head["ETag"]
    else:
        info = clients.request(path, "info")
        size, metadata, tag = info["size"], info.get("metadata"), ""
    written_size, _, sha256 = {key.lower(): text for key, text in (metadata or {}).items()}.get(_KEY, "").partition("-")
    return Content(size, sha256) if written_size == str(size) and _SHA256.fullmatch(sha256) else None, tag


def is_wanted(path: str, size: int) -> bool:
    return size >= LARGE_BYTES and work_path(path) is not None


def _note_path(path: str, status: os.stat_result) -> str | None:
    """It is the same after the file's folder has moved to a later attempt. Nothing can set a change time back."""
    key = f"{status.st_size}-{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}-{os.path.basename(path)}"
    place = work_path(path)
    return place and place.private(HASHES, hashlib.sha256(os.fsencode(key)).hexdigest()[:32])


def note(path: str, status: os.stat_result, sha256: str) -> None:
    """A note that is lost or cut short only costs a read."""
    if target := _note_path(path, status):
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(target, "w") as file:
                file.write(sha256)


def noted(path: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if (status := os.stat(path)).st_size >= LARGE_BYTES and (source := _note_path(path, status)):
            with open(source) as file:
                return text if _SHA256.fullmatch(text := file.read()) else None
    return None
