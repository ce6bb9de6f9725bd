"""Handles as Dagster assets.

Every handle is an asset of its own, but they share one op. That op is the coordinator: it can run workers side by side
under the in-process executor, build ancestors that were not selected, and it costs one step's overhead, not one each.
"""

import contextlib
import json
import os
import re
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.graph.checks import FILES_INTACT
from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.planning.new_versions import with_versions
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.record import content_mismatches
from marin_assets.compute.placement import Compute
from marin_assets.errors import Interrupted, shorten_list
from marin_assets.orchestration.assets.metadata import as_markdown_text
from marin_assets.orchestration.assets.results import asset_key, check_events, check_specs, materialization
from marin_assets.orchestration.assets.run_log import Context, RunLog
from marin_assets.orchestration.building.console import Console
from marin_assets.orchestration.building.coordinator import Coordinator
from marin_assets.orchestration.building.events import Failed, Finished

VERSIONS_TAG = "marin/versions"
"""A run with this tag builds the artifacts that it names at other versions than the experiment gives."""

_CANCEL_POLL_SECONDS = 2


@dataclass
class Outcome:
    """What became of a run's artifacts, for a caller in the same process."""

    paths: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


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
    file, line = handle.defined_at
    link = dg.LocalFileCodeReference(file_path=os.path.abspath(file), line_number=line)
    return dg.AssetSpec(
        asset_key(handle),
        description=as_markdown_text(handle.recipe.describe()),
        group_name=re.sub(r"\W", "_", folder) if rest else "artifacts",
        kinds={handle.recipe.kind},
        code_version=code_version,
        metadata={
            "version": handle.version,
            "dagster/code_references": dg.CodeReferencesMetadataValue(code_references=[link]),
        },
    )


def build_assets(
    targets: Sequence[ArtifactStep],
    store: Store,
    compute: Compute | None = None,
    *,
    retry_failed: bool = True,
    outcome: Outcome | None = None,
) -> dg.AssetsDefinition:
    handles = lineage(targets)
    versions = code_versions(handles)
    # Left to Dagster, `lr-0.1` and `lr_0_1` would get the same output name.
    outputs = {re.sub(r"\W", "_", h.name) + "_" + storage.hash_json(h.name)[:6]: h for h in handles}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # Code references are in beta.
        specs = {output: _spec(handle, versions[handle.name]) for output, handle in outputs.items()}

    @dg.multi_asset(
        name="build",
        description="Builds the selected artifacts and their missing ancestors, or finds them in the store.",
        outs={output: dg.AssetOut.from_spec(spec, dg.Nothing, is_required=False) for output, spec in specs.items()},
        internal_asset_deps={output: set(map(asset_key, handle.inputs)) for output, handle in outputs.items()},
        check_specs=[spec for handle in handles for spec in check_specs(handle)],
        can_subset=True,
    )
    def build(context: dg.AssetExecutionContext) -> Iterator[Any]:
        keys, checks = context.selected_asset_keys, context.selected_asset_check_keys
        only_checked = {check.asset_key for check in checks} - keys
        for handle in (handle for handle in handles if asset_key(handle) in only_checked):
            yield from _check_again(handle, store, checks)
        selected = [handle for handle in handles if asset_key(handle) in keys]
        if other_versions := context.run.tags.get(VERSIONS_TAG):
            selected = with_versions(selected, json.loads(other_versions))
        coordinator = Coordinator(
            store,
            selected,
            compute=compute,
            retry_failed=retry_failed,
            dagster_run=context.run.run_id,
            is_cancelled=cancel_poll(context),
        )
        yield from report(context, coordinator, versions, outcome or Outcome(), keys, checks)

    return build


def _check_again(handle: ArtifactStep, store: Store, selected: Any) -> Iterator[Any]:
    """Checks by themselves build nothing. If every byte is as it was, so are the results in the record."""
    folder = store.folder(handle.name, handle.version)
    record = folder.record()
    problems = content_mismatches(record.files, record.location or folder.path) if record else ["it is not built"]
    results = FILES_INTACT.result(not problems, shorten_list(problems) or "every byte matches the record")
    yield from check_events(handle, record.checks | results if record and not problems else results, selected)


def cancel_poll(context: Context) -> Callable[[], bool]:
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


def report(
    context: Context,
    coordinator: Coordinator,
    versions: dict[str, str],
    outcome: Outcome,
    keys: Collection[dg.AssetKey] = (),
    checks: Collection[dg.AssetCheckKey] = (),
) -> Iterator[Any]:
    """Run the coordinator. `keys` and `checks` are those that the run selected."""
    digests: dict[str, str] = {}
    with (
        contextlib.closing(Console()) as console,
        contextlib.closing(RunLog(context)) as run_log,
        contextlib.closing(coordinator.run()) as events,
    ):
        try:
            for event in events:
                console.show(event)
                run_log.add(event)
                if isinstance(event, Failed):
                    outcome.failures.append(f"{event.handle}: {event.message}")
                    yield from check_events(event.handle, event.checks, checks)
                elif isinstance(event, Finished) and (record := event.decision.record):
                    name, is_selected = event.handle.name, asset_key(event.handle) in keys
                    outcome.paths[name], digests[name] = event.decision.path, record.digest
                    yield materialization(
                        event.decision, versions[name], digests, seconds=event.seconds, is_selected=is_selected
                    )
                    yield from check_events(event.handle, record.checks, checks)
        except Interrupted:
            raise dg.DagsterExecutionInterruptedError from None
    if outcome.failures:
        raise dg.Failure("\n\n".join(outcome.failures))
