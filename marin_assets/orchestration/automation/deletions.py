"""Showing an asset whose artifact was deleted as missing.

Dagster does that only once the asset's events are wiped, so they are then reported again, as observations.
"""

import datetime
import time
from collections.abc import Iterator, Sequence
from typing import Any

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.graph.checks import FILES_INTACT
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.store.folder import Folder
from marin_assets.orchestration.assets.graph import Graph, asset_key
from marin_assets.orchestration.assets.results import FOLDER_TAG, check_events, folder_mark
from marin_assets.redaction import redact

_MOST_KEPT = 1000
_SECONDS_FOR_WIPES = 10
"""Dagster gives a tick a minute. The next one takes the rest."""
_MISSING = "it is missing from the store"


def report_deletions(graph: Graph, instance: dg.DagsterInstance, unbuilt: Sequence[ArtifactStep]) -> Iterator[Any]:
    handles, deadline = {asset_key(handle): handle for handle in unbuilt}, time.monotonic() + _SECONDS_FOR_WIPES
    for entry in (record.asset_entry for record in (instance.get_asset_records(list(handles)) if handles else ())):
        last, handle = entry.last_materialization, handles[entry.asset_key]
        folder = _folder_of(graph, handle, last.asset_materialization if last else None)
        if not (last and folder) or storage.exists(folder.path) or time.monotonic() > deadline:
            continue
        if _has_later_run(instance, entry.last_run_id, last.run_id):
            continue
        # A store without even its locks may only be unmounted. That fails the check, and wipes nothing.
        if storage.exists(storage.join(graph.store.prefix, ".locks")):
            _wipe(instance, entry.asset_key)
            yield dg.AssetObservation(entry.asset_key, metadata={"missing": f"{folder} is no longer in the store"})
        elif is_reported_missing(instance, handle):
            continue
        yield from check_events(handle, FILES_INTACT.result(False, _MISSING))


def is_reported_missing(instance: dg.DagsterInstance, handle: ArtifactStep) -> bool:
    last = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(asset_key(handle), FILES_INTACT.name))
    return bool(last and last.evaluation and last.evaluation.description == _MISSING)


def _folder_of(graph: Graph, handle: ArtifactStep, event: dg.AssetMaterialization | None) -> Folder | None:
    """None if it was reported by a script with another store or user."""
    if not (event and {"version", "path"} <= event.metadata.keys()):
        return None
    folder = graph.store.folder(handle.name, str(event.metadata["version"].value))
    is_ours = (event.tags or {}).get(FOLDER_TAG) == folder_mark(folder)
    return folder if is_ours or event.metadata["path"].value == redact(folder.path) else None


def _has_later_run(instance: dg.DagsterInstance, planned_by: str | None, materialized_by: str) -> bool:
    """Whether the asset shows as failed or in progress, which a wipe would hide."""
    run = instance.get_run_by_id(planned_by) if planned_by and planned_by != materialized_by else None
    return run is not None and (run.is_failure or not run.is_finished)


def _wipe(instance: dg.DagsterInstance, key: dg.AssetKey) -> None:
    fetches = (instance.fetch_observations, instance.fetch_materializations)
    records = [record for fetch in fetches for record in fetch(key, limit=_MOST_KEPT).records]
    history = [_as_observation(key, record) for record in sorted(records, key=lambda record: record.timestamp)]
    instance.wipe_assets([key])
    for observation in history:
        instance.report_runless_asset_event(observation)


def _as_observation(key: dg.AssetKey, record: dg.EventLogRecord) -> dg.AssetObservation:
    event = record.asset_materialization or record.asset_observation
    assert event is not None
    metadata: dict[str, Any] = dict(event.metadata)
    if metadata.keys().isdisjoint(("materialized_at", "observed_at")):  # Else an earlier wipe has added these.
        when = dg.MetadataValue.timestamp(datetime.datetime.fromtimestamp(record.timestamp, datetime.UTC))
        metadata["materialized_at" if record.asset_materialization else "observed_at"] = when
        metadata |= {"run": dg.MetadataValue.dagster_run(record.run_id)} if record.run_id else {}
    return dg.AssetObservation(key, event.description, metadata)
