"""All the definitions of one graph."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dagster as dg

from marin_assets.artifacts.graph.automation import Automation
from marin_assets.errors import ConfigError
from marin_assets.fields import reject
from marin_assets.orchestration.assets.definitions import define_assets
from marin_assets.orchestration.assets.graph import Graph
from marin_assets.orchestration.assets.paths import ArtifactPaths
from marin_assets.orchestration.assets.run_state import run_resource
from marin_assets.orchestration.automation.orphan_sensor import orphan_sensor
from marin_assets.orchestration.automation.schedules import schedules_and_sensors
from marin_assets.orchestration.automation.store_sensor import store_sensor
from marin_assets.orchestration.settings import gc_paused


def graph_definitions(graph: Graph, automations: Sequence[Automation]) -> dg.Definitions:
    schedules, sensors = schedules_and_sensors(automations, graph.store)
    sensors += [orphan_sensor(graph)] if graph.compute.has_backend else []
    with gc_paused():
        return dg.Definitions(
            assets=define_assets(graph, graph.handles.values(), gives_paths=True),
            schedules=schedules,
            sensors=[*sensors, store_sensor(graph)],
            resources={graph.run_key: run_resource(graph), graph.paths_key: ArtifactPaths(graph)},
        )


def upstream_keys(deps: Mapping[str, Any], names: Iterable[str]) -> dict[str, list[dg.AssetKey]]:
    """`deps` as the user gave it, checked against the names of the graph."""
    known = set(names)
    if not isinstance(deps, Mapping):
        reject("deps", deps, "a dict from our names to lists of your asset keys")
    for name in deps.keys() - known:
        close = difflib.get_close_matches(str(name), known, n=1, cutoff=0.5)
        raise ConfigError(
            f"deps names {name!r}, which is none of the steps." + "".join(f" Did you mean {c}?" for c in close)
        )
    upstream = {
        name: [key for each in (given if isinstance(given, list | tuple | set) else [given]) for key in _keys(each)]
        for name, given in deps.items()
    }
    for name, keys in upstream.items():
        for ours in known & {key.to_user_string() for key in keys}:
            raise ConfigError(
                f"deps makes {name} depend on {ours}, which is a step. Pass its handle as an input instead."
            )
    return upstream


def _keys(given: object) -> Iterable[dg.AssetKey]:
    match given:
        case dg.AssetKey():
            return [given]
        case dg.AssetSpec() | dg.SourceAsset():
            return [given.key]
        case dg.AssetsDefinition():
            return sorted(given.keys)
        case str() if all(given.split("/")):
            return [dg.AssetKey(given.split("/"))]
        case list() | tuple() if given and all(isinstance(part, str) for part in given):
            return [dg.AssetKey(given)]
    return reject(
        "an entry of deps", given, "an asset key such as 'exports/tickets', an AssetKey, an AssetSpec or an asset"
    )
