"""Giving new calendar versions to the parts of a graph that have changed, and to those alone."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.graph.names import is_calendar, next_version, version_order
from marin_assets.artifacts.graph.pointers import ArtifactPath, Pointer, as_path
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.record import RECORD_FILE


def _copy(handle: ArtifactStep, version: str, copies: Mapping[str, ArtifactStep]) -> ArtifactStep:
    """The handle at another version, with `copies` as its inputs."""

    def repoint(pointer: Pointer) -> Pointer:
        copy = copies[as_path(pointer).artifact.name]
        return ArtifactPath(copy, pointer.relative) if isinstance(pointer, ArtifactPath) else copy

    copy = dataclasses.replace(handle, version=version, recipe=codec.snapshot(handle.recipe, handle.name, repoint))
    vars(copy).update(defined_at=handle.defined_at, analyses=handle.analyses)
    return copy


def with_versions(targets: Sequence[ArtifactStep], versions: Mapping[str, str]) -> list[ArtifactStep]:
    copies: dict[str, ArtifactStep] = {}
    for handle in lineage(targets):
        copies[handle.name] = _copy(handle, versions.get(handle.name, handle.version), copies)
    return [copies[handle.name] for handle in targets]


def with_new_versions(targets: Sequence[ArtifactStep], store: Store, day: datetime.date) -> list[ArtifactStep]:
    """Each artifact at its newest version if that is still current, and otherwise at a free one of `day`."""
    planner, copies = Planner(store, follow_branches=True), dict[str, ArtifactStep]()
    for handle in lineage(targets):
        root, decision = storage.join(store.prefix, handle.name), None
        built = [v for v in storage.children(root) if is_calendar(v) and storage.locate(root, f"{v}/{RECORD_FILE}")]
        if built:
            decision = planner.decide(_copy(handle, max(built, key=version_order), copies), raise_outages=True)
        if decision is None or decision.action != "cached":
            # Never below the newest, so that the one built last is always the one that sorts last.
            latest = max([f"{day:%Y.%m.%d}", *built], key=version_order)
            decision = planner.decide(_copy(handle, next_version(latest) if latest in built else latest, copies))
        planner.decisions[handle.name], copies[handle.name] = decision, decision.handle
    return [copies[handle.name] for handle in targets]
