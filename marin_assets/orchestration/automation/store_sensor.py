"""The sensor that keeps Dagster in step with the store: what others committed, what is damaged, and what is gone."""

import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.graph.checks import FILES_INTACT
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.errors import MarinError
from marin_assets.orchestration.assets.graph import Graph, asset_key
from marin_assets.orchestration.assets.results import (
    CODE_VERSION_TAG,
    DATA_VERSION_TAG,
    SUCCESS,
    check_events,
    materialization,
)
from marin_assets.orchestration.deployment.client import STORE_LABEL
from marin_assets.redaction import redact

_INTERVAL_SECONDS = 30
_DAMAGED = "damaged"
_MATERIALIZED_AT = "materialized_at"
_MOST_CARRIED = 1000


def store_sensor(graph: Graph) -> dg.SensorDefinition:
    @dg.sensor(
        name=graph.own_name("shared_store"),
        minimum_interval_seconds=_INTERVAL_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Reports artifacts that others committed to the store, or that are gone. It starts no run.",
        metadata={STORE_LABEL: dg.MetadataValue.path(redact(graph.store.prefix))} if graph.has_own_executor else None,
    )
    def report(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        # Refusing every build keeps the planner from asking the Hub about what nobody has built.
        plan = Planner(graph.store, check=_never_build).plan(graph.targets)
        seen = json.loads(context.cursor or "{}")
        marks = {decision.handle.name: mark for decision in plan if (mark := _mark(graph, decision))}
        changed = [each for each in plan if marks.get(each.handle.name) not in (None, seen.get(each.handle.name))]
        digests = {decision.handle.name: decision.record.digest for decision in plan if decision.record}
        events = [
            *_changes(graph, context.instance, changed, digests, seen),
            *_deletions(graph, context.instance, [each for each in plan if each.handle.name not in marks]),
        ]
        return dg.SensorResult(asset_events=events, cursor=json.dumps(marks))

    return report


def _never_build(_: object) -> NoReturn:
    raise MarinError("not in the store")


def _mark(graph: Graph, decision: Decision) -> str | None:
    if decision.record:
        return storage.hash_json([decision.record.attempt, graph.code_versions[decision.handle.name]])[:8]
    return _DAMAGED if decision.is_damaged or FILES_INTACT.name in decision.checks else None


def _changes(
    graph: Graph,
    instance: dg.DagsterInstance,
    changed: Sequence[Decision],
    digests: Mapping[str, str],
    seen: Mapping[str, str],
) -> Iterator[Any]:
    latest = instance.get_latest_materialization_events([asset_key(each.handle) for each in changed]) if changed else {}
    for decision in changed:
        handle, record, entry = decision.handle, decision.record, latest.get(asset_key(decision.handle))
        if record is None:
            damage = FILES_INTACT.result(False, f"it is damaged. `marin-assets verify {handle}` names the files.")
            yield from check_events(handle, decision.checks or damage)
            continue
        tags = (entry and entry.asset_materialization and entry.asset_materialization.tags) or {}
        is_new = (tags.get(DATA_VERSION_TAG), tags.get(CODE_VERSION_TAG)) != (
            record.digest,
            graph.code_versions[handle.name],
        )
        if is_new:
            yield materialization(graph, instance, decision, digests, None)
        if is_new or seen.get(handle.name) == _DAMAGED:
            yield from check_events(handle, record.checks | SUCCESS)


def _deletions(graph: Graph, instance: dg.DagsterInstance, unbuilt: Sequence[Decision]) -> Iterator[Any]:
    """Dagster shows an asset as missing only once its materializations are wiped. They are kept as observations."""
    handles = {asset_key(decision.handle): decision.handle for decision in unbuilt}
    for entry in (record.asset_entry for record in (instance.get_asset_records(list(handles)) if handles else ())):
        last, handle = entry.last_materialization, handles[entry.asset_key]
        metadata = last.asset_materialization.metadata if last and last.asset_materialization else {}
        if not (last and {"version", "path"} <= metadata.keys()):
            continue
        folder = graph.store.folder(handle.name, str(metadata["version"].value))
        # A script with another store or user may have reported to the same Dagster.
        is_ours = handle.recipe.adopts or metadata["path"].value == redact(folder.path)
        if is_ours and not storage.exists(folder.path) and not _has_later_run(instance, entry.last_run_id, last.run_id):
            history = list(_as_observations(instance, entry.asset_key))
            instance.wipe_assets([entry.asset_key])
            for observation in history:
                instance.report_runless_asset_event(observation)
            yield dg.AssetObservation(entry.asset_key, metadata={"missing": f"{folder} is no longer in the store"})
            yield from check_events(handle, FILES_INTACT.result(False, "it is missing from the store"))


def _has_later_run(instance: dg.DagsterInstance, planned_by: str | None, materialized_by: str) -> bool:
    """Whether the asset shows as failed or in progress, which a wipe would hide."""
    run = instance.get_run_by_id(planned_by) if planned_by and planned_by != materialized_by else None
    return run is not None and (run.is_failure or not run.is_finished)


def _as_observations(instance: dg.DagsterInstance, key: dg.AssetKey) -> Iterator[dg.AssetObservation]:
    """The asset's materializations, oldest first, with those that an earlier deletion has turned into observations."""
    for record in reversed(instance.fetch_observations(key, limit=_MOST_CARRIED).records):
        if (observation := record.asset_observation) and _MATERIALIZED_AT in observation.metadata:
            yield observation
    for record in reversed(instance.fetch_materializations(key, limit=_MOST_CARRIED).records):
        if event := record.asset_materialization:
            when = datetime.datetime.fromtimestamp(record.timestamp, datetime.UTC)
            origin: dict[str, Any] = {_MATERIALIZED_AT: dg.MetadataValue.timestamp(when)}
            origin |= {"run": dg.MetadataValue.dagster_run(record.run_id)} if record.run_id else {}
            yield dg.AssetObservation(key, metadata={**event.metadata, **origin})
