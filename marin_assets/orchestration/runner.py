"""`StepRunner`: running handles from a script. It goes through Dagster, so every run shows in the UI."""

from collections.abc import Iterable
from typing import TypeVar

from marin_assets.artifacts.graph.handle import ArtifactStep, as_handles
from marin_assets.artifacts.user_code.modules import StopImport, is_importing
from marin_assets.fields import suggests_keywords
from marin_assets.orchestration.plans import format_plan, plan_on
from marin_assets.orchestration.settings import gc_paused, open_settings

Handles = TypeVar("Handles")


@suggests_keywords
def lower(handles: Handles) -> Handles:
    """Handles run as they are. This keeps scripts written for upstream Marin working."""
    as_handles(handles, "the argument of lower")
    return handles


@suggests_keywords
class StepRunner:
    def __init__(self) -> None:
        self._store, self._compute = open_settings()

    def run(
        self,
        steps: ArtifactStep | Iterable[ArtifactStep | Iterable[ArtifactStep]],
        *,
        force_run_failed: bool = True,
        dry_run: bool = False,
    ) -> list[str]:
        """Bring `steps` and whatever they need up to date, and return their paths.

        Raises `MarinError` if one fails or is refused; steps that do not depend on it still finish. With
        `force_run_failed=False`, a step whose last attempt failed raises instead of running again. `dry_run` only
        prints the plan.
        """
        if is_importing():
            raise StopImport
        targets = [] if steps in ([], ()) else as_handles(steps, "steps")
        if dry_run:
            plan = plan_on(self._compute, self._store, targets, retry_failed=force_run_failed)
            print(format_plan(plan))
            paths = {decision.handle.name: decision.path for decision in plan}
        elif targets:
            with gc_paused():
                from marin_assets.orchestration.execution import execute

            paths = execute(targets, self._store, self._compute, retry_failed=force_run_failed)
        return [paths[handle.name] for handle in targets]
