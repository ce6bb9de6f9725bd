"""Waiting for someone else's assets where Dagster does not.

Dagster orders only neighbours. A step may also build an ancestor that the run has not selected, and that ancestor may
read what another step of the run is still writing.
"""

from collections.abc import Iterator

import dagster as dg
from dagster._core.execution.plan.step import ExecutionStep

from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.orchestration.assets.graph import Graph

_LONGEST_PAUSE_SECONDS = 30


def wait_for_upstream(context: dg.AssetExecutionContext, graph: Graph, handle: ArtifactStep) -> None:
    """Has Dagster start the step again later, which blocks no executor, if such an asset's step has not ended."""
    ancestors = lineage(handle.inputs) if graph.upstream else []
    awaited = dict(_steps_of(context, {key for each in ancestors for key in graph.upstream.get(each.name, ())}))
    if not awaited:
        return
    stats = [each for each in context.instance.get_run_step_stats(context.run.run_id) if each.status]
    done = {each.step_key for each in stats if each.status and each.status.value in ("SUCCESS", "SKIPPED")}
    failed = {_op_of(each.step_key) for each in stats if each.status and each.status.value == "FAILURE"}
    for step in sorted(awaited.keys() - done):
        if causes := sorted(failed & _with_dependencies(context, step)):
            raise dg.Failure(f"{handle} was not built, as the step {causes[0]} failed.", allow_retries=False)
        context.log.info(f"{handle.name}: waiting for {awaited[step].to_user_string()}")
        pause = min(1 + context.retry_number, _LONGEST_PAUSE_SECONDS)
        raise dg.RetryRequested(max_retries=context.retry_number + 1, seconds_to_wait=pause)


def _steps_of(context: dg.AssetExecutionContext, keys: set[dg.AssetKey]) -> Iterator[tuple[str, dg.AssetKey]]:
    """The steps of this run that materialize those assets, or run their blocking checks."""
    layer, executed = context.job_def.asset_layer, context.run.step_keys_to_execute
    outputs: list[tuple[dg.AssetKey | dg.AssetCheckKey, dg.AssetKey]] = []
    for definition in layer.asset_graph.assets_defs if keys else ():
        if definition.is_executable:
            outputs += [(key, key) for key in definition.keys & keys]
            outputs += [(c.key, c.asset_key) for c in definition.check_specs if c.blocking and c.asset_key in keys]
    for output, key in outputs:
        step = str(layer.get_op_output_handle(output).node_handle)
        if executed is None or step in executed:
            yield step, key


def _op_of(step: str) -> str:
    """The steps of a dynamic op are `op[a]`, `op[b]` and so on, and the plan calls them `op[?]`."""
    return step.partition("[")[0]


def _with_dependencies(context: dg.AssetExecutionContext, step: str) -> set[str]:
    """The op of a step, and all that must succeed before Dagster starts it."""
    structure = {
        _op_of(each.key): each.get_execution_dependency_keys()
        if isinstance(each, ExecutionStep)
        else each.get_all_dependency_keys()
        for each in context.get_step_execution_context().execution_plan.steps
    }
    found = [step]
    for name in found:
        found += {_op_of(each) for each in structure.get(name, ())} - set(found)
    return set(found)
