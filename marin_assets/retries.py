"""The retry policy for every network service: exponential backoff with jitter, or the wait that the service names."""

import math
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tenacity import RetryCallState, Retrying

RETRYABLE_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 529})
_LONGEST_WINDOW_SECONDS = 300


def rate_limit_seconds(error: BaseException | None) -> int:
    """Until a limit that is used up starts again, or else 0. The Hub's header is `RateLimit: "api";r=0;t=55`."""
    response: Any = getattr(error, "response", None)
    if getattr(response, "status_code", None) != 429:
        return rate_limit_seconds(error.__cause__) if error else 0
    found = re.search(r";\s*r=0\s*;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    return min(int(found[1]), _LONGEST_WINDOW_SECONDS) + 1 if found else 0


def _retry_after(state: "RetryCallState") -> float:
    error = state.outcome.exception() if state.outcome else None
    seconds = getattr(getattr(error, "response", None), "headers", {}).get("Retry-After", "")
    return rate_limit_seconds(error) or (min(int(seconds), 120) if seconds.isdecimal() else 0)


def retrying(
    is_retryable: Callable[[Any], bool], *, attempts: int = 1000, seconds: float = math.inf, sleep: Any = time.sleep
) -> "Retrying":
    """`retrying(...)(function)` calls it until it succeeds, or raises its error once attempts or seconds run out."""
    import tenacity  # Not at the top: a cached run on a local store sends no request.

    backoff = tenacity.wait_exponential(0.5, max=10) + tenacity.wait_random(0, 0.25)
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Exception) & tenacity.retry_if_exception(is_retryable),
        stop=tenacity.stop_after_attempt(attempts) | tenacity.stop_before_delay(seconds),
        wait=lambda state: max(backoff(state), _retry_after(state)),
        sleep=sleep,
        reraise=True,
    )
