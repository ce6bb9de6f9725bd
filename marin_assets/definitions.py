"""The Dagster code location: the experiments that `MARIN_EXPERIMENTS` names.

It has what `dagster_definitions` gives to any project, and what only a project of our own may set or patch.
"""

import gc

import dagster as dg

from marin_assets.orchestration.assets.executor import thread_executor
from marin_assets.orchestration.assets.folder_globs import accept_folder_globs
from marin_assets.orchestration.assets.graph import Graph
from marin_assets.orchestration.deployment.job import submission_definitions
from marin_assets.orchestration.experiments import load_declarations, named_experiments
from marin_assets.orchestration.project.definitions import graph_definitions
from marin_assets.orchestration.settings import gc_paused, open_settings

accept_folder_globs()

with gc_paused():
    _store, _compute = open_settings()
    _targets, _automations = load_declarations(named_experiments())
    _graph = Graph(_targets, _store, _compute, has_own_executor=True)
    defs = dg.Definitions.merge(
        graph_definitions(_graph, _automations),
        submission_definitions(_store, _compute),
        dg.Definitions(executor=thread_executor(_graph)),
    )
    gc.freeze()  # The definitions stay as long as the process, so no later collection needs to look at them.
