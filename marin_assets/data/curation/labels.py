"""A client for an OpenAI-compatible endpoint, and a cache of every answer."""

import itertools
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx2

from marin_assets import storage
from marin_assets.errors import MarinError
from marin_assets.redaction import redacted_start
from marin_assets.retries import RETRYABLE_STATUSES, retrying

Answer = dict[str, Any]

_ATTEMPTS = 16  # The waits between them come to two minutes.
_RETRY_SECONDS = 5400  # A request that times out may be billed all the same, so slow failures get fewer attempts.
_REJECTED_STATUSES = (400, 403, 413, 422)  # OpenRouter answers 403 to a text that moderation flags.
_KEY_ADVICE = " Set OPENAI_API_KEY to a key that it accepts."
_TIMEOUT = httpx2.Timeout(600, connect=5)
_NUMBER = r"(-?\d+(?:\.\d+)?)"
_SCORE = re.compile(rf"score\b(?:\s*\([^)]{{0,20}}\))?(?:\s+(?:is|of))?[ \t*_\"':=]*{_NUMBER}", re.IGNORECASE)
_SCORE_LINE = re.compile(
    rf"[\s*#]*(?:(?:\w+ )?score[\s*:=]*)?{_NUMBER}(?:\s*(?:/|out of)\s*\d+)?[\s*.]*", re.IGNORECASE
)


def parse_score(answer: str, highest: int) -> float | None:
    """A last or first line that is only `Score: N` or a number. Failing that, the last mention of a score."""
    lines = answer.strip().splitlines() or [""]
    alone = _SCORE_LINE.fullmatch(lines[-1]) or _SCORE_LINE.fullmatch(lines[0])
    found = [alone[1]] if alone else _SCORE.findall(answer)
    return float(found[-1]) if found and 0 <= float(found[-1]) <= highest else None


@dataclass(frozen=True)
class AnswerCache:
    """A file for each question that was ever answered, named by a hash of it. It outlives attempts and versions."""

    folder: str

    def _path(self, question: Any) -> str:
        key = storage.hash_json(question)
        return storage.join(self.folder, key[:2], f"{key}.json")

    def get_all(self, questions: Sequence[Any]) -> list[Answer | None]:
        def get(question: Any) -> Answer | None:
            try:
                return storage.read_json(self._path(question))
            except (FileNotFoundError, ValueError):
                return None

        return storage.in_parallel(self.folder, get, questions)

    def put(self, question: Any, answer: Answer) -> None:
        storage.write_json(self._path(question), answer)


def _status_of(response: httpx2.Response) -> int:
    """Once generation has begun, OpenRouter answers 200 and puts an error in the body, perhaps beside half a text."""
    if response.status_code != 200:
        return response.status_code
    try:
        body = response.json()
        choice = (body.get("choices") or [{}])[0]
        error = body.get("error") or choice.get("error")
    except (ValueError, LookupError, TypeError, AttributeError):
        return 200
    if not isinstance(error, dict):
        return 502 if choice.get("finish_reason") == "error" else 200
    code = str(error.get("code"))
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 502


class Endpoint:
    def __init__(self, url: str, concurrency: int) -> None:
        self.url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        self._headers, self._concurrency = {"Authorization": f"Bearer {key}"} if key else {}, concurrency
        self._stopping, self._has_answered = threading.Event(), False

    def ask_all(self, bodies: Sequence[Mapping[str, Any]], on_answer: Callable[[int, Answer], None]) -> None:
        """After a failure or a stop, no new request is sent. Those in flight are awaited, because they are paid for."""

        def ask(number: int) -> None:
            try:
                if answer := self._ask(client, bodies[number]):
                    if "refused" in answer:
                        self._check_serving(client, bodies[number])
                    on_answer(number, answer)
            except BaseException:
                self._stopping.set()
                raise

        limits = httpx2.Limits(max_connections=self._concurrency)
        with (
            httpx2.Client(headers=self._headers, timeout=_TIMEOUT, limits=limits) as client,
            ThreadPoolExecutor(self._concurrency) as pool,
        ):
            try:
                list(pool.map(ask, range(len(bodies))))
            finally:
                self._stopping.set()

    def _check_serving(self, client: httpx2.Client, body: Mapping[str, Any]) -> None:
        """Some endpoints return the same status for a rejected document and for a key without rights or credit."""
        answer = self._ask(client, {**body, "messages": [{"role": "user", "content": "Answer with OK."}]})
        if answer and "refused" in answer:
            cause = answer["refused"]
            advice = _KEY_ADVICE if cause.startswith("status 403") else ""
            raise MarinError(f"{self.url} refuses every request: {cause}.{advice} The labels so far are kept.")

    def _ask(self, client: httpx2.Client, body: Mapping[str, Any]) -> Answer | None:
        """None if it was told to stop."""
        failed_connections = itertools.count(1)

        def is_retryable(error: Exception) -> bool:
            if isinstance(error, httpx2.ConnectError) and not self._has_answered:
                return next(failed_connections) < 3  # An address that never answered is more likely wrong than busy.
            return isinstance(error, httpx2.HTTPStatusError | httpx2.TransportError)

        policy = retrying(is_retryable, attempts=_ATTEMPTS, seconds=_RETRY_SECONDS, sleep=self._stopping.wait)
        try:
            return policy(lambda: None if self._stopping.is_set() else self._answer(client.post(self.url, json=body)))
        except (httpx2.HTTPStatusError, httpx2.TransportError) as error:
            cause = str(error) or type(error).__name__
            raise MarinError(f"{self.url} keeps failing: {cause}. Run again; the labels so far are kept.") from error

    def _answer(self, response: httpx2.Response) -> Answer:
        self._has_answered = True
        status = _status_of(response)
        cause = f"status {status}, {redacted_start(' '.join(response.text.split()), 300)}"
        if status in {409, *RETRYABLE_STATUSES} and "insufficient_quota" not in cause:
            raise httpx2.HTTPStatusError(cause, request=response.request, response=response)
        if status in _REJECTED_STATUSES:
            return {"refused": cause}
        if status != 200:
            advice = _KEY_ADVICE if status == 401 else ""
            raise MarinError(f"{self.url} answered with {cause}.{advice}")
        try:
            return {"answer": str(response.json()["choices"][0]["message"]["content"] or "")}
        except (ValueError, LookupError, TypeError):
            raise MarinError(f"{self.url} is not an OpenAI-compatible endpoint: it answered with {cause}") from None
