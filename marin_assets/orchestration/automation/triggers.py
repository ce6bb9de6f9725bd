"""What a tick of an automation should do. This knows nothing of Dagster."""

import datetime
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from marin_assets import storage
from marin_assets.artifacts.graph.automation import Automation, unsettled_source
from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.graph.names import version_order
from marin_assets.artifacts.graph.sources import FileSource, identities
from marin_assets.artifacts.planning.decision import BUILDS, Decision
from marin_assets.artifacts.planning.new_versions import with_new_versions
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.record import Record


@dataclass(frozen=True)
class TickResult:
    reason: str
    state: str | None = None
    """A hash of the recipes and sources that a run would build from. None if there should be no run."""
    versions: dict[str, str] = field(default_factory=dict)
    is_unsettled: bool = False
    """Whether it is too early to tell, because a file has only just changed."""


def evaluate_tick(automation: Automation, store: Store, now: datetime.datetime) -> TickResult:
    targets, declared = list(automation.targets), lineage(automation.targets)
    if not automation.new_versions and not os.environ.get("MARIN_USER"):
        return TickResult("dev versions belong to someone: set MARIN_USER where the daemon runs")
    # Before anything is hashed: a file that is still being copied would be read in vain.
    if label := unsettled_source(targets, automation.quiet_seconds, now.timestamp()):
        reason = f"waiting until {label} has been unchanged for {automation.quiet_seconds:g} s"
        return TickResult(reason, is_unsettled=True)
    if automation.new_versions:
        targets = with_new_versions(targets, store, now.date())
    plan = Planner(store).plan(targets)
    if refused := next((decision for decision in plan if decision.action == "refused"), None):
        return TickResult(f"{refused.handle} cannot be built: {refused.reason}")
    builds = [decision for decision in plan if decision.action in BUILDS]
    if not builds:
        return TickResult("everything is up to date")
    if automation.on in ("files", "hub") and not _sources_changed(targets, plan, store, automation):
        return TickResult("no file has changed" if automation.on == "files" else "no Hub repository has a new commit")
    recipes = [[handle.fingerprint, handle.recipe.edition] for handle in declared]
    state = storage.hash_json([recipes, {each.handle.name: identities(each.sources) for each in plan}])[:16]
    versions = {decision.handle.name: decision.handle.version for decision in plan} if automation.new_versions else {}
    return TickResult(f"{builds[0].handle}: {builds[0].reason}", state, versions)


def _last_record(target: ArtifactStep, store: Store) -> Record | None:
    """The record of the target itself or, if that is a new dated version, of the one before."""
    earlier = (
        [] if target.is_dev else sorted(storage.children(storage.join(store.prefix, target.name)), key=version_order)
    )
    for version in [target.version, *reversed(earlier)]:
        if record := store.folder(target.name, version).readable_record():
            return record
    return None


def _sources_changed(
    targets: Sequence[ArtifactStep], plan: Sequence[Decision], store: Store, automation: Automation
) -> bool:
    """Whether a target has never been built from what the watched kind of source holds now."""
    decisions = {decision.handle.name: decision for decision in plan}
    for target in targets:
        if (record := _last_record(target, store)) is None:
            return True
        used = record.ancestors | {target.name: record.as_ancestor()}
        for handle in lineage([target]):
            for source in handle.sources:
                is_watched = isinstance(source, FileSource) == (automation.on == "files")
                state = decisions[handle.name].sources.get(source.label)
                before = used[handle.name].sources.get(source.label) if handle.name in used else None
                if is_watched and state is not None and state.identity != before:
                    return True
    return False
