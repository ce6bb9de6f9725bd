"""Requests to object stores: tried again after a passing error, and failing as an `OSError` that names the path."""

import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")

PATIENCE_SECONDS = 120

# 409 is what S3 answers when two conditional writes cross.
_PASSING_STATUSES = {408, 409, 429, 500, 502, 503, 504}
# By name, because each client has its own classes and most of the clients are optional.
_PASSING_CLASS = re.compile("Connect|Timeout|Disconnected|Payload|IncompleteRead|Checksum|ResponseParser")
_PLAIN_ANSWERS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)

_reached: set[str] = set()


def _is_passing(error: BaseException | None) -> bool:
    if error is None:
        return False
    response = getattr(error, "response", None)
    status = getattr(error, "code", None) or getattr(error, "status", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    by_name = any(_PASSING_CLASS.search(kind.__name__) for kind in type(error).__mro__)
    return status in _PASSING_STATUSES or by_name or _is_passing(error.__cause__)


def with_retries(url: str, request: Callable[[], Value]) -> Value:
    """The clients retry for some seconds by themselves. This outlasts longer trouble.

    A bucket that has never answered gets no such patience: that is a wrong address more often than an outage.
    """
    bucket = "/".join(url.split("/")[:3])
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.25
    while True:
        try:
            value = request()
        except _PLAIN_ANSWERS as answer:
            _reached.add(bucket)
            if "bucket does not exist" in str(answer):
                raise OSError(f"there is no bucket {bucket}. Create it first.") from answer
            raise
        except Exception as error:
            is_passing = _is_passing(error)
            if is_passing and bucket in _reached and time.monotonic() + pause < deadline:
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, 10)
                continue
            if is_passing:
                _reached.discard(bucket)
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
            raise kind(f"{shown}: {str(error).strip() or type(error).__name__}") from error
        _reached.add(bucket)
        return value
