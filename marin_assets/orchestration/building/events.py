"""The events that the coordinator emits during a run."""

from dataclasses import dataclass, field

from marin_assets.artifacts.graph.checks import CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Progress
from marin_assets.artifacts.planning.decision import Decision


@dataclass(frozen=True)
class Started:
    handle: ArtifactStep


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
class Stopped:
    """A build that ended because its run was cancelled."""

    handle: ArtifactStep
    message: str
    """Where it got to, such as "saved at step 20". It may be empty."""

    @property
    def text(self) -> str:
        return f"stopped ({self.message})" if self.message else "stopped"


@dataclass(frozen=True)
class Idle:
    """Nothing has happened for a moment, so buffered output can be written."""


Event = Started | Notice | Output | ProgressReport | Finished | Failed | Stopped | Idle
