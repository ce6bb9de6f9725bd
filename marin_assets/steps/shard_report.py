"""What one shard of a `@step` has logged and checked. It is saved beside the shard's files, and resumed with them."""

import dataclasses
import itertools
import json
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from marin_assets import storage
from marin_assets.artifacts.graph.checks import CheckResults
from marin_assets.artifacts.graph.recipe import Progress
from marin_assets.redaction import redact, redacted_start
from marin_assets.steps.context_checks import severity

_MOST_POINTS, _MOST_LIVE_VALUES, _LONGEST_MESSAGE = 1000, 100, 1000


@dataclass
class ShardReport:
    done: int = 0
    total: int = 0
    values: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    """How often each metric was logged."""
    points: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    """Evenly spaced samples of each metric, with their counts."""
    checks: CheckResults = field(default_factory=dict)
    files: list[str] | None = None
    """The names of the files that it wrote, once it has finished."""

    def curve(self, name: str) -> list[tuple[int, float]]:
        points = dict(self.points.get(name, ())) | (
            {self.counts[name]: self.values[name]} if name in self.values else {}
        )
        return [(count, value) for count, value in points.items() if math.isfinite(value)]

    def add(self, name: str, value: float) -> None:
        count = self.counts[name] = self.counts.get(name, 0) + 1
        self.values[name], points = value, self.points.setdefault(name, [])
        spacing = points[1][0] - points[0][0] if len(points) > 1 else 1
        if (count - 1) % spacing == 0:
            points.append((count, value))
        if len(points) > _MOST_POINTS:
            del points[1::2]


def read_report(path: str) -> ShardReport | None:
    try:
        return ShardReport(**storage.read_json(path))
    except FileNotFoundError:
        return None


@dataclass
class Reporter:
    """Keeps a report up to date, and passes it on."""

    report: ShardReport = field(default_factory=ShardReport)
    path: str | None = None
    send: Callable[[Progress], None] = lambda progress: None
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _redacted: dict[str, str] = field(default_factory=dict)

    def log(self, metrics: Mapping[str, float]) -> None:
        with self._lock:
            for name, value in metrics.items():
                if name not in self._redacted:
                    self._redacted[name] = redact(name)
                self.report.add(self._redacted[name], value)
            self.show()

    def progress(self, done: int, total: int) -> None:
        with self._lock:
            self.report.done, self.report.total = done, total
            self.show()

    def check(self, name: str, passed: bool, message: str, blocking: bool) -> None:
        result = {"passed": passed, "message": message or ("passed" if passed else "failed"), "blocking": blocking}
        with self._lock:
            before = severity(self.report.checks[name]) if name in self.report.checks else 0
            if severity(result) > before or not before:
                self.report.checks[name] = result
            if severity(result) > before:
                print(f"check {name} failed" + (f": {redacted_start(message, _LONGEST_MESSAGE)}" if message else ""))
                self.save()  # If the worker is killed, an attempt that resumes its files must still know.

    def show(self) -> None:
        values = dict(itertools.islice(self.report.values.items(), _MOST_LIVE_VALUES))
        self.send(Progress(self.report.done, self.report.total, "", values=values))

    def save(self) -> None:
        with self._lock:
            for result in self.report.checks.values():
                result["message"] = redacted_start(result["message"], _LONGEST_MESSAGE)
            if self.path:  # With NaN, which `write_json` refuses.
                storage.write_bytes(self.path, json.dumps(dataclasses.asdict(self.report)).encode())
