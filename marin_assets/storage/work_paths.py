"""The paths that a write into an attempt's work folder touches.

{artifact}/.marin/attempts/<id>/work/<name>     the file, as its worker names it
{artifact}/.marin/attempts/<id>/grant.json      on S3, there while its workers may upload outside that folder
{artifact}/.marin/attempts/<id>/uploads/        on S3, their multipart uploads in progress
{artifact}/.marin/claims/                       on S3, which objects in the artifact's folder are such uploads
{artifact}/.marin/objects/                      on S3, large files that are not meant for the artifact
{artifact}/.marin/hashes/                       on a disk, the hashes of large files
"""

import hashlib
import re
from typing import NamedTuple

from marin_assets.storage.clients import join

PRIVATE = ".marin"
GRANT_FILE, UPLOADS, CLAIMS, OBJECTS, HASHES = "grant.json", "uploads", "claims", "objects", "hashes"
LARGE_BYTES = 1 << 14
"""A smaller file costs less to copy or to read again than to keep track of."""

_WORK = re.compile(rf"((.*?)/{re.escape(PRIVATE)}/attempts/[^/]+)/work(?:/(.*))?", re.DOTALL)


class WorkPath(NamedTuple):
    attempt: str
    artifact: str
    name: str

    def __str__(self) -> str:
        return join(self.attempt, "work", self.name)

    def private(self, *names: str) -> str:
        return join(self.artifact, PRIVATE, *names)


def work_path(path: str) -> WorkPath | None:
    """None unless the path is a work folder or lies in one."""
    match = _WORK.fullmatch(path)
    return match and WorkPath(match[1], match[2], match[3] or "")


def claim_of(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]
