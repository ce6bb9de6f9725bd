"""Handles as Dagster assets.

Every handle is an asset of its own, but they share one op. That op is the coordinator: it can run workers side by side
under the in-process executor, build ancestors that were not selected, and it costs one step's overhead, not one each.
"""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.handle import ArtifactStep, lineage
from marin_assets.artifacts.store import Store
from marin_assets.errors import Interrupted
from marin_assets.orchestration.console import Console, ProgressLog
from marin_assets.orchestration.coordinator import Coordinator
from marin_assets.orchestration.events import Advanced, Event, Failed, Finished, Notice, Output
from marin_assets.orchestration.metadata import as_markdown_text, materialization_metadata

_CANCEL_POLL_SECONDS = 2
_LOG_FLUSH_SECONDS = 1


@dataclass
class Outcome:
    """What became of a run's artifacts, for a caller in the same process."""

    paths: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def asset_key(handle: ArtifactStep) -> dg.AssetKey:
    return dg.AssetKey(handle.name.split("/"))


def code_versions(handles: Sequence[ArtifactStep]) -> dict[str, str]:
    """Dagster does not pass being out of date on to descendants, so each code version covers those of its inputs."""
    versions: dict[str, str] = {}
    for handle in handles:
        inputs = {parent.name: versions[parent.name] for parent in handle.inputs}
        edition = handle.recipe.edition if handle.is_dev else None
        versions[handle.name] = storage.hash_json([handle.version, handle.fingerprint, edition, inputs])[:16]
    return versions


def _spec(handle: ArtifactStep, code_version: str) -> dg.AssetSpec:
    folder, _, rest = handle.name.partition("/")
    return dg.AssetSpec(
        asset_key(handle),
        description=as_markdown_text(handle.recipe.describe()),
        group_name=re.sub(r"\W", "_", folder) if rest else "artifacts",
        kinds={handle.recipe.kind},
        code_version=code_version,
        metadata={"version": handle.version, "fingerprint": handle.fingerprint},
    )


def build_assets(
    targets: Sequence[ArtifactStep], store: Store, *, retry_failed: bool = True, outcome: Outcome | None = None
) -> dg.AssetsDefinition:
    handles = lineage(targets)
    versions = code_versions(handles)
    # Left to Dagster, `lr-0.1` and `lr_0_1` would get the same output name.
    outputs = {re.sub(r"\W", "_", h.name) + "_" + storage.hash_json(h.name)[:6]: h for h in handles}

    @dg.multi_asset(
        name="build",
        description="Builds the selected artifacts and their missing ancestors, or finds them in the store.",
        outs={
            output: dg.AssetOut.from_spec(_spec(handle, versions[handle.name]), dg.Nothing, is_required=False)
            for output, handle in outputs.items()
        },
        internal_asset_deps={output: set(map(asset_key, handle.inputs)) for output, handle in outputs.items()},
        can_subset=True,
    )
    def build(context: dg.AssetExecutionContext) -> Iterator[Any]:
        selected_keys = context.selected_asset_keys
        selected = [handle for handle in handles if asset_key(handle) in selected_keys]
        coordinator = Coordinator(
            store,
            selected,
            retry_failed=retry_failed,
            dagster_run=context.run.run_id,
            is_cancelled=_cancel_poll(context),
        )
        yield from _report(context, coordinator, versions, outcome or Outcome())

    return build


def _cancel_poll(context: dg.AssetExecutionContext) -> Callable[[], bool]:
    """No launcher can signal a run that a script started, so the coordinator asks whether it was cancelled."""
    last_poll = time.monotonic()

    def is_cancelled() -> bool:
        nonlocal last_poll
        if time.monotonic() - last_poll < _CANCEL_POLL_SECONDS:
            return False
        last_poll = time.monotonic()
        run = context.instance.get_run_by_id(context.run.run_id)
        return run is not None and run.status in (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)

    return is_cancelled


def _report(
    context: dg.AssetExecutionContext, coordinator: Coordinator, versions: dict[str, str], outcome: Outcome
) -> Iterator[Any]:
    selected_keys = context.selected_asset_keys
    digests: dict[str, str] = {}
    with (
        contextlib.closing(Console()) as console,
        contextlib.closing(_RunLog(context)) as run_log,
        contextlib.closing(coordinator.run()) as events,
    ):
        try:
            for event in events:
                console.show(event)
                run_log.add(event)
                if isinstance(event, Failed):
                    outcome.failures.append(f"{event.handle}: {event.message}")
                elif isinstance(event, Finished):
                    outcome.paths[event.handle.name] = event.decision.path
                    is_selected = asset_key(event.handle) in selected_keys
                    yield _materialization(event, versions[event.handle.name], digests, is_selected)
        except Interrupted:
            raise dg.DagsterExecutionInterruptedError from None
    if outcome.failures:
        raise dg.Failure("\n\n".join(outcome.failures))


def _materialization(event: Finished, code_version: str, digests: dict[str, str], is_selected: bool) -> Any:
    handle, record = event.handle, event.decision.record
    assert record is not None
    digests[handle.name] = record.digest
    # Dagster read the inputs' versions when the step began, before any of them was built here.
    tags = {}
    for parent in (parent.name for parent in handle.inputs if parent.name in digests):
        tags[f"dagster/input_data_version/{parent}"] = digests[parent]
    metadata = materialization_metadata(event)
    if is_selected:
        version = dg.DataVersion(record.digest)
        return dg.MaterializeResult(asset_key=asset_key(handle), metadata=metadata, data_version=version, tags=tags)
    for parent in (parent.name for parent in handle.inputs):
        tags.setdefault(f"dagster/input_data_version/{parent}", "INITIAL")
        tags[f"dagster/input_event_pointer/{parent}"] = "NULL"
    tags |= {
        "dagster/code_version": code_version,
        "dagster/data_version": record.digest,
        "dagster/data_version_is_user_provided": "true",
    }
    return dg.AssetMaterialization(asset_key(handle), metadata=metadata, tags=tags)


class _RunLog:
    """Workers' output and progress in Dagster's event log. Each entry is a database write, so lines go in batches."""

    def __init__(self, context: dg.AssetExecutionContext) -> None:
        self._context = context
        self._lines: list[str] = []
        self._progress: dict[str, ProgressLog] = {}
        self._last_flush = 0.0

    def add(self, event: Event) -> None:
        match event:
            case Notice(handle, text) | Output(handle, text):
                self._lines.append(f"{handle.name}: {text}")
            case Advanced(handle, progress):
                if line := self._progress.setdefault(handle.name, ProgressLog()).line(progress):
                    self._lines.append(f"{handle.name}: {line}")
            case Finished(handle, decision):
                for warning in decision.warnings:
                    self._context.log.warning(f"{handle}: {warning}")
        if not isinstance(event, Output | Advanced) or time.monotonic() - self._last_flush > _LOG_FLUSH_SECONDS:
            self.close()

    def close(self) -> None:
        if self._lines:
            self._context.log.info("\n".join(self._lines))
            self._lines, self._last_flush = [], time.monotonic()
