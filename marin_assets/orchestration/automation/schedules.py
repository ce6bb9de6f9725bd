"""Automations as Dagster's schedules and sensors."""

import datetime
import json
import re
import zoneinfo
from collections import Counter
from collections.abc import Sequence
from typing import Any

import dagster as dg

from marin_assets.artifacts.graph.automation import Automation
from marin_assets.artifacts.store import Store
from marin_assets.errors import ConfigError
from marin_assets.orchestration.assets.graph import asset_key
from marin_assets.orchestration.assets.metadata import as_plain_text
from marin_assets.orchestration.assets.run_state import SETTLE_TAG, VERSIONS_TAG
from marin_assets.orchestration.automation.triggers import evaluate_tick

AUTOMATION_TAG, STATE_TAG = "marin/automation", "marin/state"

_SENSOR_SECONDS, _HUB_SECONDS = 30, 600
_WHEN = {"files": "its files change", "hub": "a Hub repository has a new commit", "inputs": "any of its inputs changes"}


def _tick(
    automation: Automation, name: str, store: Store, instance: dg.DagsterInstance
) -> dg.RunRequest | dg.SkipReason:
    last = next(iter(instance.get_runs(dg.RunsFilter(tags={AUTOMATION_TAG: name}), limit=1)), None)
    if last is not None and not last.is_finished:
        return dg.SkipReason(f"its run {last.run_id[:8]} has not ended")
    now = datetime.datetime.now(zoneinfo.ZoneInfo(automation.timezone))
    tick_result = evaluate_tick(automation, store, now)
    if tick_result.is_unsettled and automation.cron:
        # A sensor looks again in a moment. A schedule would lose its turn, so its run does the waiting.
        day = now.date().isoformat() if automation.new_versions else None
        settle = json.dumps({"quiet_seconds": automation.quiet_seconds, "day": day})
        return dg.RunRequest(tags={AUTOMATION_TAG: name, SETTLE_TAG: settle})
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
        description = as_plain_text(f"{what} when {_WHEN[automation.on]}.")
        return dg.sensor(name=name, job=job, minimum_interval_seconds=seconds, description=description)(tick)
    try:
        return dg.ScheduleDefinition(
            name=name,
            job=job,
            cron_schedule=automation.cron,
            execution_timezone=automation.timezone,
            execution_fn=tick,
            description=as_plain_text(f"{what}, if anything has changed."),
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
