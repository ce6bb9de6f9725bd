"""The events that the coordinator emits during a run."""

from dataclasses import dataclass, field

from marin_assets.artifacts.graph.checks import CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Progress
from marin_assets.artifacts.planning.decision import Decision


@dataclass(frozen=True)
class Notice:
    handle: ArtifactStep
    text: str


@dataclass(frozen=True)
class Output:
    """A line that a worker printed."""

    handle: ArtifactStep
    text: str


@dataclass(frozen=True)
class ProgressReport:
    handle: ArtifactStep
    progress: Progress


@dataclass(frozen=True)
class Finished:
    handle: ArtifactStep
    decision: Decision
    seconds: float | None = None
    """How long the build took; None for a cache hit."""


@dataclass(frozen=True)
class Failed:
    handle: ArtifactStep
    message: str
    checks: CheckResults = field(default_factory=dict)


@dataclass(frozen=True)
class Idle:
    """Nothing has happened for a moment, so buffered output can be written."""


Event = Notice | Output | ProgressReport | Finished | Failed | Idle
