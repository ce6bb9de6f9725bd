"""Workers' output and progress in Dagster's event log, as they happen."""

import time

import dagster as dg

from marin_assets.orchestration.building.console import ProgressLog
from marin_assets.orchestration.building.events import Event, Finished, Notice, Output, ProgressReport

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
                if line := self._progress.setdefault(handle.name, ProgressLog()).line(progress):
                    self._lines.append(f"{handle.name}: {line}")
            case Finished(handle, decision):
                for warning in decision.warnings:
                    self._context.log.warning(f"{handle}: {warning}")
        if not isinstance(event, Output | ProgressReport) or time.monotonic() - self._last_flush > _FLUSH_SECONDS:
            self.close()

    def close(self) -> None:
        if self._lines:
            self._context.log.info("\n".join(self._lines))
            self._lines, self._last_flush = [], time.monotonic()
