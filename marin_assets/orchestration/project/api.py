"""`dagster_definitions`. Dagster is imported only when it is called, so `from marin_assets import *` stays quick."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from marin_assets.artifacts.graph.automation import Automation
from marin_assets.artifacts.graph.handle import ArtifactStep, as_handles
from marin_assets.fields import suggests_keywords
from marin_assets.orchestration.settings import open_settings

if TYPE_CHECKING:
    import dagster as dg


@suggests_keywords
def dagster_definitions(
    steps: ArtifactStep | Iterable[ArtifactStep | Iterable[ArtifactStep]],
    *,
    deps: Mapping[str, Any] | None = None,
    prefix: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
) -> "dg.Definitions":
    """Turn handles into Dagster definitions, to merge with those of your own project.

    Each handle and each of its ancestors becomes an asset whose key is its name. An asset of yours that takes one as
    an input gets the artifact's path. The definitions set no executor, and their resources have keys of their own.

    Args:
        steps: What an experiment's `build()` returns: a handle, an automation, or a list of them.
        deps: Your assets that ours depend on, such as `{"tokenized/tickets": ["exports/tickets"]}`. Each is a key with
            slashes, an `AssetKey`, an `AssetSpec` or the asset itself.
        prefix: The store, as a folder or a bucket's URL. By default the cluster's, or else `MARIN_PREFIX`.
        cluster: The cluster of `.marin.yaml` that the steps run on. By default `MARIN_CLUSTER`, or else this machine.

    Returns:
        `dagster.Definitions` with the assets, their checks, schedules and sensors, and the resources that they need.

    Example:
        tickets = tokenized("tokenized/tickets", "exports/tickets.jsonl", "openai-community/gpt2", "dev")
        ours = dagster_definitions(tickets, deps={"tokenized/tickets": ["exports/tickets"]})
    """
    from marin_assets.orchestration.assets.graph import Graph
    from marin_assets.orchestration.project.definitions import graph_definitions, upstream_keys

    declared = (
        list(steps) if isinstance(steps, Iterable) and not isinstance(steps, Automation | str | dict) else [steps]
    )
    graph = Graph(as_handles(declared, "steps"), *open_settings(prefix, cluster))
    graph = dataclasses.replace(graph, upstream=upstream_keys({} if deps is None else deps, graph.handles))
    return graph_definitions(graph, [each for each in declared if isinstance(each, Automation)])
