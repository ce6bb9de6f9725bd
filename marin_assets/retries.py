"""The retry policy for every network service: exponential backoff with jitter, or what `Retry-After` asks for."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tenacity import RetryCallState, Retrying

RETRYABLE_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 529})


def _retry_after(state: "RetryCallState") -> float:
    response = getattr(state.outcome and state.outcome.exception(), "response", None)
    seconds = getattr(response, "headers", {}).get("Retry-After", "")
    return min(int(seconds), 120) if seconds.isdecimal() else 0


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
