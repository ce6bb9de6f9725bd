"""The Dagster code location: the experiments that `MARIN_EXPERIMENTS` names."""

import dagster as dg

from marin_assets.orchestration.assets.definitions import build_assets
from marin_assets.orchestration.assets.folder_globs import accept_folder_globs
from marin_assets.orchestration.automation.orphan_sensor import orphan_sensor
from marin_assets.orchestration.automation.schedules import schedules_and_sensors, store_sensor
from marin_assets.orchestration.deployment.job import clean_up_sensors, submitted_job
from marin_assets.orchestration.experiments import load_declarations, named_experiments
from marin_assets.orchestration.settings import open_settings

accept_folder_globs()

_store, _compute = open_settings()
_targets, _automations = load_declarations(named_experiments())
_schedules, _sensors = schedules_and_sensors(_automations, _store)
_submitted = submitted_job(_compute)
if _compute.has_backend:
    _sensors += [orphan_sensor(_store, _compute), *clean_up_sensors(_submitted, _compute)]

defs = dg.Definitions(
    assets=[build_assets(_targets, _store, _compute)],
    jobs=[_submitted],
    schedules=_schedules,
    sensors=[*_sensors, store_sensor(_targets, _store)],
    # The work happens in workers, so a process for the step would only add start-up time.
    executor=dg.in_process_executor,
)
