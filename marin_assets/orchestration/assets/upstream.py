"""Waiting for someone else's assets where Dagster does not.

Dagster orders only neighbours. A step may also build an ancestor that the run has not selected, and that ancestor may
read what another step of the run is still writing.
"""

import dagster as dg

from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.orchestration.assets.graph import Graph

_LONGEST_PAUSE_SECONDS = 30


def wait_for_upstream(context: dg.AssetExecutionContext, graph: Graph, handle: ArtifactStep) -> None:
    """Has Dagster start the step again later, which blocks no executor, if such an asset's step has not ended."""
    keys = (
        {key for each in lineage(handle.inputs) for key in graph.upstream.get(each.name, ())} if graph.upstream else ()
    )
    layer, executed = context.job_def.asset_layer, context.run.step_keys_to_execute

    def step_of(key: dg.AssetKey) -> str | None:
        step = str(layer.get_op_output_handle(key).node_handle) if key in layer.executable_asset_keys else None
        return step if executed is None or step in executed else None

    awaited = sorted(filter(step_of, keys), key=str)
    if not awaited:
        return
    statuses = {
        stats.step_key: stats.status.value
        for stats in context.instance.get_run_step_stats(context.run.run_id)
        if stats.status
    }
    for key in (key for key in awaited if statuses.get(step_of(key) or "") not in ("SUCCESS", "SKIPPED")):
        for each in layer.asset_graph.get_ancestor_asset_keys(key, include_self=True):
            if statuses.get(step_of(each) or "") == "FAILURE":
                raise dg.Failure(f"{handle} was not built, as {each.to_user_string()} failed.", allow_retries=False)
        context.log.info(f"{handle.name}: waiting for {key.to_user_string()}")
        pause = min(1 + context.retry_number, _LONGEST_PAUSE_SECONDS)
        raise dg.RetryRequested(max_retries=context.retry_number + 1, seconds_to_wait=pause)
