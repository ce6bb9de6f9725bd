"""The sensor that keeps Dagster in step with the store: what others committed, what is damaged, and what is gone."""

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
    other_version,
)
from marin_assets.orchestration.automation.deletions import is_reported_missing, report_deletions
from marin_assets.orchestration.deployment.client import STORE_LABEL
from marin_assets.redaction import redact

_INTERVAL_SECONDS = 30
_DAMAGED = "damaged"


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
            *report_deletions(graph, context.instance, [each.handle for each in plan if each.handle.name not in marks]),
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
        event = entry.asset_materialization if entry else None
        version = other_version(graph, handle, event)
        if version and graph.store.folder(handle.name, version).readable_record():
            continue  # An automation has built that one, and it is the one to show.
        tags = (event and event.tags) or {}
        is_new = (tags.get(DATA_VERSION_TAG), tags.get(CODE_VERSION_TAG)) != (
            record.digest,
            graph.code_versions[handle.name],
        )
        if is_new:
            yield materialization(graph, instance, decision, digests, None)
        if is_new or seen.get(handle.name) == _DAMAGED or is_reported_missing(instance, handle):
            yield from check_events(handle, record.checks | SUCCESS)
