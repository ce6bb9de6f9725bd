"""The Dagster code location: the experiments that `MARIN_EXPERIMENTS` names."""

import dagster as dg

from marin_assets.orchestration.assets import build_assets
from marin_assets.orchestration.experiments import load_experiments, named_experiments
from marin_assets.orchestration.selection import accept_folder_globs
from marin_assets.orchestration.settings import open_store

accept_folder_globs()

_store = open_store()
defs = dg.Definitions(
    assets=[build_assets(load_experiments(named_experiments()), _store)],
    # The work happens in workers, so a process for the step would only add start-up time.
    executor=dg.in_process_executor,
)
