"""Automations as Dagster's schedules and sensors, and the sensor that follows a shared store."""

import datetime
import json
import re
import zoneinfo
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.graph.automation import Automation
from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets.errors import ConfigError, MarinError
from marin_assets.orchestration.assets.definitions import VERSIONS_TAG, code_versions
from marin_assets.orchestration.assets.metadata import as_markdown_text
from marin_assets.orchestration.assets.results import asset_key, check_events, materialization
from marin_assets.orchestration.automation.triggers import evaluate_tick

AUTOMATION_TAG, STATE_TAG = "marin/automation", "marin/state"

_SENSOR_SECONDS, _HUB_SECONDS, _STORE_SECONDS = 30, 600, 60
_WHEN = {"files": "its files change", "hub": "a Hub repository has a new commit", "inputs": "any of its inputs changes"}


def _tick(
    automation: Automation, name: str, store: Store, instance: dg.DagsterInstance
) -> dg.RunRequest | dg.SkipReason:
    last = next(iter(instance.get_runs(dg.RunsFilter(tags={AUTOMATION_TAG: name}), limit=1)), None)
    if last is not None and not last.is_finished:
        return dg.SkipReason(f"its run {last.run_id[:8]} has not ended")
    tick_result = evaluate_tick(automation, store, datetime.datetime.now(zoneinfo.ZoneInfo(automation.timezone)))
    if tick_result.state is None:
        return dg.SkipReason(tick_result.reason)
    if last is not None and not last.is_success and last.tags.get(STATE_TAG) == tick_result.state:
        return dg.SkipReason(f"its run {last.run_id[:8]} did not succeed, and nothing has changed since")
    versions = {VERSIONS_TAG: json.dumps(tick_result.versions)} if tick_result.versions else {}
    return dg.RunRequest(tags={AUTOMATION_TAG: name, STATE_TAG: tick_result.state, **versions})


def _definition(automation: Automation, name: str, store: Store) -> Any:
    job = dg.define_asset_job(name + "_job", dg.AssetSelection.assets(*map(asset_key, automation.targets)))
    what = f"{'Builds a new version of' if automation.new_versions else 'Rebuilds'} {automation.targets[0].name}"

    def tick(context: Any) -> Any:
        return _tick(automation, name, store, context.instance)

    if automation.on is not None:
        # With a short quiet period, the user wants a quick answer.
        seconds = (
            _HUB_SECONDS if automation.on == "hub" else int(min(_SENSOR_SECONDS, max(automation.quiet_seconds, 5)))
        )
        description = as_markdown_text(f"{what} when {_WHEN[automation.on]}.")
        return dg.sensor(name=name, job=job, minimum_interval_seconds=seconds, description=description)(tick)
    try:
        return dg.ScheduleDefinition(
            name=name,
            job=job,
            cron_schedule=automation.cron,
            execution_timezone=automation.timezone,
            execution_fn=tick,
            description=as_markdown_text(f"{what}, if anything has changed."),
        )
    except dg.DagsterInvalidDefinitionError as error:
        raise ConfigError(f"cron must be a valid schedule such as '0 3 * * *', not {automation.cron!r}") from error


def schedules_and_sensors(automations: Sequence[Automation], store: Store) -> tuple[list[Any], list[Any]]:
    """All start switched off, since they spend compute."""
    schedules: list[Any] = []
    sensors: list[Any] = []
    taken = Counter[str]()
    for automation in automations:
        name = re.sub(r"\W", "_", f"{automation.targets[0].name}_on_{automation.on or 'schedule'}")
        taken[name] += 1
        definition = _definition(automation, name if taken[name] == 1 else f"{name}_{taken[name]}", store)
        (schedules if automation.cron else sensors).append(definition)
    return schedules, sensors


def _never_build(_: object) -> NoReturn:
    raise MarinError("not in the store")


def store_sensor(targets: Sequence[ArtifactStep], store: Store) -> dg.SensorDefinition:
    versions = code_versions(lineage(targets))

    @dg.sensor(
        name="shared_store",
        minimum_interval_seconds=_STORE_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Reports artifacts that others committed to the store. It starts no run.",
    )
    def report(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        # Refusing every build keeps the planner from asking the Hub about what nobody has built.
        built = [(d, d.record) for d in Planner(store, check=_never_build).plan(targets) if d.record]
        digests = {record.name: record.digest for _, record in built}
        marks = {record.name: storage.hash_json([record.attempt, versions[record.name]])[:8] for _, record in built}
        seen = json.loads(context.cursor or "{}")
        new = [(decision, record) for decision, record in built if seen.get(record.name) != marks[record.name]]
        latest = (
            context.instance.get_latest_materialization_events([asset_key(d.handle) for d, _ in new]) if new else {}
        )
        events = []
        for decision, record in new:
            entry = latest.get(asset_key(decision.handle))
            tags = (entry and entry.asset_materialization and entry.asset_materialization.tags) or {}
            if (tags.get("dagster/data_version"), tags.get("dagster/code_version")) != (
                record.digest,
                versions[record.name],
            ):
                events.append(
                    materialization(decision, versions[record.name], digests, seconds=None, is_selected=False)
                )
                events += check_events(decision.handle, record.checks)
        return dg.SensorResult(asset_events=events, cursor=json.dumps(marks))

    return report
