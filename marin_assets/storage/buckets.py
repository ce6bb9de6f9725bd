"""What only S3 and Cloud Storage can do: conditional writes, and saying where they are and what they keep."""

import contextlib
import functools
import uuid
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.errors import MarinError

_CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_MULTI_REGIONS = {"us": "us-", "nam4": "us-", "eu": "europe-", "eur4": "europe-", "asia": "asia-", "asia1": "asia-"}


@dataclass(frozen=True)
class Versioned:
    version: str | None = None
    """None if there is no such object."""
    content: bytes = b""


def cloud_of(path: str) -> str | None:
    """The name of the extra that brings the bucket's client."""
    return None if storage.is_local(path) else _CLOUDS.get(path.partition("://")[0])


def read_versioned(path: str) -> Versioned:
    """The version is read first. If a write falls in between, a swap on that version fails, which is safe."""
    try:
        info = storage.request(path, "info")
        return Versioned(str(info.get("generation") or info.get("ETag") or ""), storage.read_bytes(path))
    except FileNotFoundError:
        return Versioned()


def swap(path: str, version: str | None, content: bytes) -> str | None:
    """Compare-and-swap: write only if the object still has `version`. Returns the new version, or None if not.

    `content` must be unique: reading it back is what tells a failed condition from a success whose response was lost.
    """
    condition: dict[str, object] = {"mode": "create"}
    if version is not None:
        condition = {"IfMatch": version} if cloud_of(path) == "s3" else {"if_generation_match": int(version)}
    failure = None
    try:
        storage.request(path, "pipe_file", content, **condition)
    except OSError as error:
        failure = error
    found = read_versioned(path)
    if found.content == content:
        return found.version
    if failure is not None and found.version == version:
        raise failure
    return None


@functools.cache
def require_conditional_writes(folder: str) -> None:
    """Some stores accept a condition and ignore it. Two builders would then both believe that they hold a lease."""
    if cloud_of(folder) is None:
        raise MarinError(f"a store at {folder.partition('://')[0]}:// can only be read. Use a folder, gs:// or s3://.")
    path = storage.join(folder, f".probe-{uuid.uuid4().hex}")
    try:
        first = swap(path, None, b"1")
        is_enforced = first and not swap(path, None, b"2") and swap(path, first, b"3") and not swap(path, first, b"4")
    except FileNotFoundError:
        raise MarinError(f"there is no bucket {'/'.join(folder.split('/')[:3])}. Create it first.") from None
    finally:
        with contextlib.suppress(OSError):
            storage.remove(path)
    if not is_enforced:
        raise MarinError(
            f"the store at {'/'.join(folder.split('/')[:3])} ignores conditional writes, so it cannot keep two "
            "builders apart. Use one that enforces them, such as Cloud Storage, S3 or a current MinIO."
        )


@functools.cache
def bucket_location(path: str) -> str | None:
    """The bucket's region, or None if the store does not report it."""
    bucket = path.split("/")[2]
    with contextlib.suppress(Exception):
        if cloud_of(path) == "gcs":
            return _gcs_bucket(path)["location"].lower()
        answer = storage.filesystem(path).call_s3("head_bucket", Bucket=bucket)
        return answer["ResponseMetadata"]["HTTPHeaders"]["x-amz-bucket-region"]
    return None


@functools.cache
def soft_delete_warning(prefix: str) -> str | None:
    """What soft delete costs a training run. None if it is off, or if the store does not say."""
    seconds = 0
    if cloud_of(prefix) == "gcs":
        with contextlib.suppress(Exception):
            seconds = int(_gcs_bucket(prefix)["softDeletePolicy"]["retentionDurationSeconds"])
    if not seconds:
        return None
    bucket = f"gs://{prefix.split('/')[2]}"
    return (
        f"the bucket {bucket} has soft delete on, so each training state that a newer one replaces is charged for "
        f"{seconds / 86400:g} more days. Turn it off with `gcloud storage buckets update {bucket} --clear-soft-delete`."
    )


def _gcs_bucket(path: str) -> dict[str, Any]:
    return storage.filesystem(path).call("GET", "b/{}", path.split("/")[2], json_out=True)


def covers(location: str, region: str) -> bool:
    return region == location or region.startswith(_MULTI_REGIONS.get(location, ()))
