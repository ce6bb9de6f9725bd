"""Showing what a coordinator does: on the terminal, in the run's log, and on the asset that each event concerns."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Generator

import dagster as dg
from dagster._core.events import AssetMaterializationPlannedData

from marin_assets.artifacts.graph.checks import CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.errors import Interrupted
from marin_assets.orchestration.assets.graph import Graph, asset_key
from marin_assets.orchestration.assets.results import BUILD_SUCCEEDED, ERROR_KEY, SUCCESS, check_events, materialization
from marin_assets.orchestration.assets.run_log import Context, RunLog
from marin_assets.orchestration.building.console import Console
from marin_assets.orchestration.building.events import Event, Failed, Finished, Started

_CANCEL_POLL_SECONDS = 2


def cancel_poll(context: Context) -> Callable[[], bool]:
    """No launcher can signal a run that a script started, so the coordinator asks whether it was cancelled."""
    instance, run_id, last_poll, answer = context.instance, context.run.run_id, time.monotonic(), False

    def is_cancelled() -> bool:
        nonlocal last_poll, answer
        if not answer and time.monotonic() - last_poll >= _CANCEL_POLL_SECONDS:
            last_poll = time.monotonic()
            run = instance.get_run_by_id(run_id)
            answer = bool(run and run.status in (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED))
        return answer

    return is_cancelled


class Reporter:
    """One for all the steps of a run that share a process."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._console = graph, Console()
        self._planned: set[str] = set()
        self._cursor: str | None = None
        self.selected: Collection[str] = ()
        """The artifacts that have a step of their own, which reports them."""
        self.succeeded: set[str] = set()
        self.failed: dict[str, str] = {}
        """The error of each artifact that has failed in this run, or whose inputs have."""
        self.paths: dict[str, str] = {}
        self._digests: dict[str, str] = {}
        self.errors: list[str] = []
        """The failures that this process has seen, each with its artifact."""

    def follow(self, context: Context, events: Generator[Event], own: str = "") -> None:
        """Report a step's events, apart from the outcome of its `own` artifact."""
        with contextlib.closing(RunLog(context)) as run_log, contextlib.closing(events):
            try:
                for event in events:
                    self._console.show(event)
                    run_log.add(event)
                    self._report(context, event, own)
            except Interrupted:
                raise dg.DagsterExecutionInterruptedError from None

    def _report(self, context: Context, event: Event, own: str) -> None:
        match event:
            case Started(handle):
                self._plan(context, handle)
            case Failed(handle, message):
                self.errors.append(f"{handle}: {message}")
                if handle.name != own and handle.name not in self.failed:
                    self.report_outcome(context, event)
            case Finished(handle, decision, seconds) if decision.record:
                self.paths[handle.name], self._digests[handle.name] = decision.path, decision.record.digest
                is_news = seconds is not None if handle.name in self.succeeded else handle.name not in self.selected
                if is_news and handle.name != own:
                    self.report_outcome(context, event)

    def report_outcome(self, context: Context, outcome: Finished | Failed | None) -> None:
        """For an artifact that is not the step's own."""
        match outcome:
            case Failed(handle, message, checks):
                self._plan(context, handle)
                self.report_failure(context, handle, message, checks)
            case Finished(handle, decision, seconds) if record := decision.record:
                # Another step may be just about to report an input.
                digests = {name: record.ancestors[name].digest for name in record.inputs} | self._digests
                context.log_event(materialization(self._graph, context.instance, decision, digests, seconds))
                for evaluation in check_events(handle, record.checks | SUCCESS):
                    context.log_event(evaluation)
                self.note_success(handle.name)

    def _plan(self, context: Context, handle: ArtifactStep) -> None:
        """Only an asset that a run has planned shows as in progress, or as failed."""
        if handle.name not in self.selected and handle.name not in self._planned:
            self._planned.add(handle.name)
            planned = dg.DagsterEvent.build_asset_materialization_planned_event(
                context.run.job_name, context.op_def.name, AssetMaterializationPlannedData(asset_key(handle))
            )
            context.instance.report_dagster_event(planned, context.run.run_id, logging.DEBUG)

    def note_success(self, name: str) -> None:
        self.succeeded.add(name)
        self.failed.pop(name, None)

    def report_failure(
        self, context: Context, handle: ArtifactStep, message: str, checks: CheckResults, *, is_own_fault: bool = True
    ) -> None:
        failure = {BUILD_SUCCEEDED.name: {"passed": False, "message": message, "blocking": is_own_fault}}
        for evaluation in check_events(handle, checks | failure):
            context.log_event(evaluation)
        self.failed[handle.name] = message
        self.succeeded.discard(handle.name)

    def catch_up(self, context: Context) -> None:
        """Learn from the event log what the run's other processes have reported."""
        if self._graph.has_own_executor:
            return
        page = context.instance.get_records_for_run(
            context.run.run_id, self._cursor, dg.DagsterEventType.ASSET_CHECK_EVALUATION
        )
        self._cursor = page.cursor
        for record in page.records:
            check = record.event_log_entry.get_dagster_event().asset_check_evaluation_data
            if check.check_name == BUILD_SUCCEEDED.name and check.passed:
                self.note_success(check.asset_key.to_user_string())
            elif check.check_name == BUILD_SUCCEEDED.name and ERROR_KEY in check.metadata:
                self.failed[check.asset_key.to_user_string()] = str(check.metadata[ERROR_KEY].value)

    def close(self) -> None:
        self._console.close()
