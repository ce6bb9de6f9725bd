"""Requests to object stores: retried after a retryable error, and failing as an `OSError` that names the path."""

import re
from collections.abc import Callable
from typing import TypeVar

from marin_assets.retries import RETRYABLE_STATUSES, retrying

Value = TypeVar("Value")

# By name, because each client has its own classes and most of the clients are optional.
_RETRYABLE_CLASS = re.compile("Connect|Timeout|Disconnected|Payload|IncompleteRead|Checksum|ResponseParser")
_PATH_ERRORS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)

_reachable: set[str] = set()


def _is_retryable(error: BaseException | None) -> bool:
    if error is None or isinstance(error, _PATH_ERRORS):
        return False
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(response := getattr(error, "response", None), dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    by_name = any(_RETRYABLE_CLASS.search(kind.__name__) for kind in type(error).__mro__)
    # 409 is what S3 answers when two conditional writes cross.
    return status in {409, *RETRYABLE_STATUSES} or by_name or _is_retryable(error.__cause__)


def call_remote(url: str, request: Callable[[], Value]) -> Value:
    """The clients retry for seconds, and this for minutes. Not if the bucket never answered: that is likely a typo."""
    bucket = "/".join(url.split("/")[:3])
    policy = retrying(lambda error: bucket in _reachable and _is_retryable(error), seconds=120)
    try:
        value = policy(request)
    except _PATH_ERRORS as error:
        _reachable.add(bucket)
        if "bucket does not exist" in str(error):
            raise OSError(f"there is no bucket {bucket}. Create it first.") from error
        raise
    except Exception as error:
        if _is_retryable(error):
            _reachable.discard(bucket)
        kind = PermissionError if isinstance(error, PermissionError) else OSError
        shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
        raise kind(f"{shown}: {str(error).strip() or type(error).__name__}") from error
    _reachable.add(bucket)
    return value
