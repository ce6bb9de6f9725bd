"""Giving new calendar versions to the parts of a graph that have changed, and to those alone."""

import dataclasses
import datetime
import itertools
from collections.abc import Callable, Mapping, Sequence

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.graph.names import is_calendar, version_order
from marin_assets.artifacts.graph.pointers import ArtifactPath, Pointer, as_path
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.record import RECORD_FILE


def _rewrite(
    targets: Sequence[ArtifactStep], choose: Callable[[ArtifactStep, Callable[[str], ArtifactStep]], ArtifactStep]
) -> list[ArtifactStep]:
    """Copy a graph, inputs first. `choose` gets a handle and a way to make it, on its new inputs, at any version."""
    copies: dict[str, ArtifactStep] = {}

    def repoint(pointer: Pointer) -> Pointer:
        copy = copies[as_path(pointer).artifact.name]
        return ArtifactPath(copy, pointer.relative) if isinstance(pointer, ArtifactPath) else copy

    for handle in lineage(targets):
        recipe = codec.snapshot(handle.recipe, handle.name, replace=repoint)

        def at(version: str, handle: ArtifactStep = handle, recipe: object = recipe) -> ArtifactStep:
            copy = dataclasses.replace(handle, version=version, recipe=recipe)  # type: ignore[arg-type]
            vars(copy).update(defined_at=handle.defined_at, analyses=handle.analyses)
            return copy

        copies[handle.name] = choose(handle, at)
    return [copies[handle.name] for handle in targets]


def with_versions(targets: Sequence[ArtifactStep], versions: Mapping[str, str]) -> list[ArtifactStep]:
    return _rewrite(targets, lambda handle, at: at(versions.get(handle.name, handle.version)))


def dated(targets: Sequence[ArtifactStep], store: Store, day: datetime.date) -> list[ArtifactStep]:
    """Each artifact at its newest version if that is still current, and otherwise at a free one of `day`."""
    planner = Planner(store, follow_branches=True)

    def choose(handle: ArtifactStep, at: Callable[[str], ArtifactStep]) -> ArtifactStep:
        root = storage.join(store.prefix, handle.name)
        built = [v for v in storage.children(root) if is_calendar(v) and storage.locate(root, f"{v}/{RECORD_FILE}")]
        if built:
            decision = planner.decide(newest := at(max(built, key=version_order)), raise_outages=True)
            if decision.action == "cached":
                planner.decisions[handle.name] = decision
                return newest
        # Never below the newest, so that the one built last is always the one that sorts last.
        latest = max([f"{day:%Y.%m.%d}", *built], key=version_order)
        versions = (f"{latest[:10]}.{n}" if n else latest[:10] for n in itertools.count(int(latest[11:] or 0)))
        fresh = at(next(version for version in versions if version not in built))
        planner.decisions[handle.name] = planner.decide(fresh)
        return fresh

    return _rewrite(targets, choose)
