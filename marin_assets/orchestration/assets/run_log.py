"""Workers' output and progress in Dagster's event log, as they happen."""

import math
import time

import dagster as dg

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Progress
from marin_assets.orchestration.assets.graph import asset_key
from marin_assets.orchestration.assets.metadata import summary_metadata
from marin_assets.orchestration.building.console import ProgressLog
from marin_assets.orchestration.building.events import Event, Finished, Notice, Output, ProgressReport, Stopped

Context = dg.AssetExecutionContext | dg.OpExecutionContext

_FLUSH_SECONDS = 1


class RunLog:
    """Each entry is a database write, so lines go in batches."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lines: list[str] = []
        self._progress: dict[str, ProgressLog] = {}
        self._last_flush = 0.0

    def add(self, event: Event) -> None:
        match event:
            case Notice(handle, text) | Output(handle, text):
                self._lines.append(f"{handle.name}: {text}")
            case ProgressReport(handle, progress):
                log = self._progress.setdefault(handle.name, ProgressLog())
                if line := log.line(progress):
                    self._lines.append(f"{handle.name}: {line}")
                    self._observe(handle, progress, log.time_left(progress))
            case Finished(handle, decision):
                for warning in decision.warnings:
                    self._context.log.warning(f"{handle}: {warning}")
            case Stopped(handle):
                self._lines.append(f"{handle.name}: {event.text}. The next run goes on from what it has saved.")
                self._context.log_event(dg.AssetObservation(asset_key(handle), metadata={"progress": event.text}))
        if not isinstance(event, Output | ProgressReport) or time.monotonic() - self._last_flush > _FLUSH_SECONDS:
            self.close()

    def _observe(self, handle: ArtifactStep, progress: Progress, time_left: str | None) -> None:
        """The asset's page shows the latest observation, and plots the numbers of all."""
        if 0 < progress.total <= progress.done:
            return
        metadata: dict[str, str | float] = {}
        if progress.total:
            metadata["progress"] = f"{progress.done / progress.total:.0%}"
        if progress.unit == "steps":
            metadata |= {"progress": f"step {progress.done:,} of {progress.total:,}", "step": progress.done}
        if time_left:
            metadata["time_left"] = time_left
        numbers = summary_metadata({name: value for name, value in progress.values.items() if math.isfinite(value)})
        self._context.log_event(dg.AssetObservation(asset_key(handle), metadata=numbers | metadata))

    def close(self) -> None:
        if self._lines:
            self._context.log.info("\n".join(self._lines))
            self._lines, self._last_flush = [], time.monotonic()
