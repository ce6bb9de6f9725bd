"""What the assets of one set of definitions share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.store import Store
from marin_assets.compute.placement import Compute


def asset_key(handle: ArtifactStep) -> dg.AssetKey:
    return dg.AssetKey(handle.name.split("/"))


def identifier(name: str) -> str:
    """A name as Dagster allows it for an op or an input. `lr-0.1` and `lr_0_1` stay apart, and none is a keyword."""
    plain = re.sub(r"\W", "_", name.replace("/", "__"), flags=re.ASCII)
    is_unambiguous = "/" in name and re.fullmatch(r"[A-Za-z0-9]+([_/][A-Za-z0-9]+)*", name)
    return plain if is_unambiguous else f"{plain}_{storage.hash_json(name)[:6]}"


@dataclass(frozen=True, eq=False)
class Graph:
    targets: Sequence[ArtifactStep]
    store: Store
    compute: Compute = field(default_factory=Compute)
    upstream: Mapping[str, Sequence[dg.AssetKey]] = field(default_factory=dict)
    """The assets of someone else's that an artifact depends on, by its name."""
    retry_failed: bool = True
    has_own_executor: bool = False
    """Whether all steps of a run are known to share a process."""

    @cached_property
    def handles(self) -> dict[str, ArtifactStep]:
        """By name, inputs first."""
        return {handle.name: handle for handle in lineage(self.targets)}

    @cached_property
    def code_versions(self) -> dict[str, str]:
        """Dagster does not pass being out of date on to descendants, so each covers those of its inputs."""
        versions: dict[str, str] = {}
        for name, handle in self.handles.items():
            inputs = {parent.name: versions[parent.name] for parent in handle.inputs}
            edition = handle.recipe.edition if handle.is_dev else None
            versions[name] = storage.hash_json([handle.version, handle.fingerprint, edition, inputs])[:16]
        return versions

    def own_name(self, name: str) -> str:
        """For a resource or a sensor, so that a project can have several sets of our definitions."""
        return name if self.has_own_executor else f"{name}_{identifier(self.targets[0].name)}"

    @cached_property
    def run_key(self) -> str:
        return self.own_name("marin_assets_run")

    @cached_property
    def paths_key(self) -> str:
        return self.own_name("marin_assets_paths")
