"""What passes between a coordinator and its worker, as JSON.

The request is the first line of the worker's standard input. Progress, and what the watchdog is told, come back as
marked lines among its output. The result is a file in the attempt's folder, and only that file means success, never the
exit code.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from marin_assets.artifacts.graph.checks import CheckResults
from marin_assets.artifacts.graph.recipe import Progress
from marin_assets.artifacts.store.record import Files
from marin_assets.training.activities import Activity

_PROGRESS_MARK = "\x01marin-progress "
_ACTIVITY_MARK = "\x01marin-activity "


@dataclass(frozen=True, kw_only=True)
class WorkerRequest:
    name: str
    version: str
    config: dict[str, Any]
    resources: dict[str, Any]
    inputs: dict[str, str]
    sources: dict[str, dict[str, Any]]
    missing: dict[str, str] = field(default_factory=dict)
    config_in_0_1: dict[str, Any] | None = None
    doubts: int = 0
    output: str
    cache: str
    result: str = ""
    python_path: list[str]
    arguments: list[str]
    """The coordinator's `sys.argv`, for scripts that read it when they are imported."""
    is_share: bool = False
    """Whether to do only the rank's share of a sharded step."""
    round: int = 0
    first_share: int = 0
    rank: dict[str, Any] = field(default_factory=dict)
    hang_seconds: int = 0
    """The coordinator's setting for the watchdog, which 0 turns off."""


@dataclass(frozen=True, kw_only=True)
class WorkerResult:
    status: Literal["succeeded", "failed", "interrupted"]
    error: str = ""
    traceback: str = ""
    fault: Literal["device", "hang", "peer"] | None = None
    """Set if the failure was not the step's own, so that a restart may help."""
    began: float = 0
    """When it had imported the user's code, and started the step."""
    written_on_import: list[str] = field(default_factory=list)
    """The local files of its inputs and sources that changed while it imported that code."""
    files: Files = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    checks: CheckResults = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
    is_last_round: bool = False


def progress_line(progress: Progress) -> str:
    return _PROGRESS_MARK + json.dumps(dataclasses.asdict(progress)) + "\n"


def parse_line(line: str) -> tuple[str, Progress | None]:
    """Split a line of output into the step's own text and the progress report that may follow it."""
    text, mark, report = line.partition(_PROGRESS_MARK)
    try:
        return text, Progress(**json.loads(report)) if mark else None
    except (ValueError, TypeError):
        return line, None


def activity_line(activity: str, step: int) -> str:
    return f"{_ACTIVITY_MARK}{activity} {step}\n"


def parse_activity(line: str) -> tuple[str, tuple[Activity, int] | None]:
    """Split a line of output into the step's own text and the announcement that may follow it."""
    text, mark, announcement = line.partition(_ACTIVITY_MARK)
    activity, _, step = announcement.partition(" ")
    try:
        return text, (Activity(activity), int(step)) if mark else None
    except ValueError:
        return line, None
