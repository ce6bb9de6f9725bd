"""A plan that takes the chosen cluster into account, and its text."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Estimate
from marin_assets.artifacts.planning.decision import BUILDS, Decision
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets.compute.placement import Compute
from marin_assets.steps.training.dry_run import compile_run
from marin_assets.steps.training.estimate import WILL_NOT_FIT
from marin_assets.steps.training.recipe import Trains


def plan_on(
    compute: Compute, store: Store, targets: Sequence[ArtifactStep], *, retry_failed: bool = True
) -> list[Decision]:
    """A device or a network that this machine lacks is no reason to refuse, so that a laptop can plan any run."""

    def check(handle: ArtifactStep) -> None:
        if compute.is_remote(handle):
            compute.check(handle, store.prefix)

    return [
        dataclasses.replace(decision, warnings=(*decision.warnings, *compute.warnings(decision.handle, store.prefix)))
        if decision.action in BUILDS
        else decision
        for decision in Planner(store, retry_failed=retry_failed, check=check, dry_run=True).plan(targets)
    ]


def settled_results(plan: Sequence[Decision], store: Store, targets: Sequence[ArtifactStep]) -> dict[str, Decision]:
    """By name, what is current for as long as failed runs stay failed: a sweep's table, and what uses its winner."""
    if all(decision.action != "wait" for decision in plan):
        return {}
    settled = Planner(store, dry_run=True, retry_failed=False).plan(targets)
    return {decision.handle.name: decision for decision in settled if decision.record}


def estimates(plan: Sequence[Decision], *, compiles: bool = False) -> dict[str, Estimate]:
    """What each build in a plan would take. If it `compiles`, a training run has the compiler's findings too."""
    built = {decision.handle.name: decision.path for decision in plan if decision.record}

    def estimate(handle: ArtifactStep) -> Estimate:
        plain = handle.recipe.estimate(handle.resources, built)
        if not (compiles and isinstance(handle.recipe, Trains)):
            return plain
        compiled = compile_run(handle.recipe, handle.resources, built)
        # The compiler's word on what fits takes the place of the estimate's.
        kept = [each for each in plain.warnings if not ("fits" in compiled.values and each.startswith(WILL_NOT_FIT))]
        return Estimate(plain.values, plain.lines + compiled.lines, (*kept, *compiled.warnings), compiled.values)

    return {each.handle.name: estimate(each.handle) for each in plan if each.action not in ("cached", "skip")}


def format_plan(plan: Sequence[Decision], estimated: Mapping[str, Estimate] | None = None) -> str:
    lines, estimated = [], estimates(plan) if estimated is None else estimated
    for decision in plan:
        estimate = estimated.get(decision.handle.name, Estimate())
        notes = [*([decision.reason] if decision.action != "cached" else []), *estimate.lines]
        notes += [f"warning: {warning}" for warning in (*decision.warnings, *estimate.warnings)]
        lines += [f"{decision.action:<8} {decision.handle}", *(textwrap.indent(note, " " * 11) for note in notes)]
    return "\n".join(lines)
