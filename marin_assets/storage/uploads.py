"""Multipart uploads to S3 that the next holder of the lease can stop, wherever their worker is paused.

A worker starts an upload, notes it in its attempt's folder, and only then checks that the attempt still has its grant.
Whoever ends an attempt deletes the grant, and only then aborts every noted upload. So either the worker finds no grant
or the upload is aborted, and no object appears after `revoke` has returned.
"""

import contextlib
import functools
import json
import math
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from marin_assets.storage import clients
from marin_assets.storage.clients import call_s3, join
from marin_assets.storage.work_paths import GRANT_FILE, UPLOADS
from marin_assets.storage.written_hashes import Content, describe_object

_PART_BYTES = 1 << 26
_MOST_PARTS = 10_000
_PARALLEL_PARTS = 4

SendPart = Callable[[str, dict[str, Any], int, int], str]
"""Takes the target, the upload's id and the part's number, and the part's start and end. Returns its ETag."""


@dataclass(frozen=True)
class Grant:
    """Lets an attempt's workers upload outside its folder."""

    live_files: list[str]
    """The files that stay in the work folder, as they are written again and again."""
    scratch_folder: str | None

    def give(self, attempt: str) -> None:
        clients.request(join(attempt, GRANT_FILE), "pipe_file", json.dumps(asdict(self)).encode())


def read_grant(attempt: str) -> Grant | None:
    try:
        return Grant(**json.loads(clients.request(join(attempt, GRANT_FILE), "cat_file")))
    except FileNotFoundError:
        return None


def _notes(attempt: str) -> list[str]:
    return [join(attempt, UPLOADS, name) for name in clients.list_objects(join(attempt, UPLOADS))]


def _call_on_noted(note: str, operation: str) -> dict[str, Any]:
    try:
        noted = json.loads(clients.request(note, "cat_file"))
        return call_s3("/".join([*note.split("/")[:3], noted["key"]]), operation, UploadId=noted["id"])
    except FileNotFoundError:  # It has been completed or aborted.
        return {}


def revoke(attempt: str) -> None:
    def abort(note: str) -> None:
        _call_on_noted(note, "abort_multipart_upload")
        clients.remove_object(note)

    clients.remove_object(join(attempt, GRANT_FILE))
    clients.in_parallel(attempt, abort, _notes(attempt))


def unfinished_uploads(attempt: str) -> list[int]:
    """The bytes that each has in the store, as far as its first 1,000 parts. Without the right to ask, 0."""

    def size(note: str) -> int:
        with contextlib.suppress(PermissionError):
            return sum(part["Size"] for part in _call_on_noted(note, "list_parts").get("Parts", ()))
        return 0

    return clients.in_parallel(attempt, size, _notes(attempt))


def upload(attempt: str, target: str, content: Content, send: SendPart) -> str:
    """Returns the new object's ETag."""
    upload_id = call_s3(target, "create_multipart_upload", **content.as_metadata(target))["UploadId"]
    note = join(attempt, UPLOADS, uuid.uuid4().hex)
    try:
        noted = {"key": clients.bucket_and_key(target)[1], "id": upload_id}
        clients.request(note, "pipe_file", json.dumps(noted).encode())
        if read_grant(attempt) is None:
            raise OSError(f"{target} was not written, as its attempt has ended")
        tag = _complete(target, upload_id, content, _send_parts(target, upload_id, content.size, send))
    except BaseException:
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileNotFoundError):
                call_s3(target, "abort_multipart_upload", UploadId=upload_id)
            clients.remove_object(note)
        raise
    clients.remove_object(note)
    return tag


def copy(source: str, tag: str, target: str, content: Content) -> None:
    """Unlike the client's own copy, it refuses a source of any size that no longer has this ETag."""
    upload_id = call_s3(target, "create_multipart_upload", **content.as_metadata(target))["UploadId"]
    try:
        _complete(target, upload_id, content, _send_parts(target, upload_id, content.size, from_object(source, tag)))
    except BaseException:
        with contextlib.suppress(OSError):
            call_s3(target, "abort_multipart_upload", UploadId=upload_id)
        raise


def _send_parts(target: str, upload_id: str, size: int, send: SendPart) -> list[dict[str, Any]]:
    part_bytes = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))

    def send_part(start: int) -> dict[str, Any]:
        number = {"PartNumber": start // part_bytes + 1}
        return number | {"ETag": send(target, number | {"UploadId": upload_id}, start, min(start + part_bytes, size))}

    pool = ThreadPoolExecutor(_PARALLEL_PARTS)
    try:
        return list(pool.map(send_part, range(0, size, part_bytes)))
    finally:
        pool.shutdown(cancel_futures=True)


def _complete(target: str, upload_id: str, content: Content, parts: list[dict[str, Any]]) -> str:
    arguments = {"UploadId": upload_id, "MultipartUpload": {"Parts": parts}}
    try:
        return call_s3(target, "complete_multipart_upload", **arguments)["ETag"]
    except FileNotFoundError:
        # If the answer was lost, the request was sent again and found the upload gone.
        with contextlib.suppress(FileNotFoundError):
            found, tag = describe_object(target)
            if found == content:
                return tag
        raise OSError(f"{target} was not written, as its upload was aborted") from None


def _sending(read: Callable[[int, int], bytes]) -> SendPart:
    return lambda target, part, start, end: call_s3(target, "upload_part", Body=read(start, end), **part)["ETag"]


def from_bytes(content: bytes) -> SendPart:
    return _sending(lambda start, end: content[start:end])


def from_file(path: str) -> SendPart:
    return _sending(lambda start, end: clients.request(path, "cat_file", start=start, end=end))


def from_object(source: str, tag: str) -> SendPart:
    """The store does the copying, and refuses if the source no longer has this ETag."""
    bucket, key = clients.bucket_and_key(source)

    def send(target: str, part: dict[str, Any], start: int, end: int) -> str:
        copied = {"CopySource": {"Bucket": bucket, "Key": key}, "CopySourceIfMatch": tag}
        # S3 takes a range only of a source of more than 5 MB.
        copied |= {"CopySourceRange": f"bytes={start}-{end - 1}"} if start or end >= _PART_BYTES else {}
        return call_s3(target, "upload_part_copy", **copied, **part)["CopyPartResult"]["ETag"]

    return send


@functools.cache
def can_abort_uploads(folder: str) -> bool:
    """Whether the store has multipart uploads, lets us abort one, and then refuses to complete it."""
    path = join(folder, f".probe-{uuid.uuid4().hex}")
    try:
        upload_id = call_s3(path, "create_multipart_upload")["UploadId"]
        parts = _send_parts(path, upload_id, 1, from_bytes(b"1"))
    except OSError:
        return False
    with contextlib.suppress(OSError):
        call_s3(path, "abort_multipart_upload", UploadId=upload_id)
    try:
        call_s3(path, "complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts})
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    clients.remove_object(path)
    return False
