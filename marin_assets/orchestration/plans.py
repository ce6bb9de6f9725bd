"""A plan that takes the chosen cluster into account."""

import dataclasses
from collections.abc import Sequence

from marin_assets.artifacts.handle import ArtifactStep
from marin_assets.artifacts.planner import BUILDS, Decision, Planner
from marin_assets.artifacts.store import Store
from marin_assets.compute.placement import Compute


def plan_on(
    compute: Compute, store: Store, targets: Sequence[ArtifactStep], *, retry_failed: bool = True
) -> list[Decision]:
    """What this machine lacks, a network too, refuses nothing, so that a laptop can plan any run."""

    def check(handle: ArtifactStep) -> None:
        if compute.is_remote(handle):
            compute.check(handle, store.prefix)

    return [
        dataclasses.replace(decision, warnings=(*decision.warnings, *compute.warnings(decision.handle, store.prefix)))
        if decision.action in BUILDS
        else decision
        for decision in Planner(store, retry_failed=retry_failed, check=check, only_looking=True).plan(targets)
    ]
