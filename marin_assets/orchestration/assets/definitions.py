"""Handles as Dagster assets: each has an op of its own, and so is a step of its own."""

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import dagster as dg

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.orchestration.asset_groups import group_name
from marin_assets.orchestration.assets.graph import Graph, asset_key, identifier
from marin_assets.orchestration.assets.metadata import as_markdown_text
from marin_assets.orchestration.assets.results import check_specs
from marin_assets.orchestration.assets.step import run_step


def define_assets(graph: Graph, handles: Iterable[ArtifactStep], *, gives_paths: bool) -> list[dg.AssetsDefinition]:
    """With `gives_paths`, each asset's value is its artifact's path, which needs the graph's I/O manager."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # Code references are in beta.
        return [_define_asset(graph, handle, gives_paths) for handle in handles]


def _define_asset(graph: Graph, handle: ArtifactStep, gives_paths: bool) -> dg.AssetsDefinition:
    file, line = handle.defined_at
    link = dg.LocalFileCodeReference(file_path=os.path.abspath(file), line_number=line)
    parents = dict.fromkeys([*map(asset_key, handle.inputs), *graph.upstream.get(handle.name, ())])
    output = dg.AssetOut(
        key=asset_key(handle),
        dagster_type=str if gives_paths else dg.Nothing,
        io_manager_key=graph.paths_key if gives_paths else None,
        is_required=False,
        description=as_markdown_text(handle.recipe.describe()),
        group_name=group_name(handle.name),
        kinds={handle.recipe.kind},
        code_version=graph.code_versions[handle.name],
        metadata={
            "version": handle.version,
            "dagster/code_references": dg.CodeReferencesMetadataValue(code_references=[link]),
        },
    )

    @dg.multi_asset(
        name=identifier(handle.name),
        description="Builds the artifact and its missing ancestors, or finds it in the store.",
        outs={"path": output},
        # Left to Dagster, `lr-0.1` and `lr_0_1` would get the same input name.
        ins={identifier(key.to_user_string()): dg.AssetIn(key=key, dagster_type=dg.Nothing) for key in parents},
        check_specs=check_specs(handle),
        can_subset=True,  # So that its checks can run alone.
        required_resource_keys={graph.run_key},
        pool=f"marin_{handle.recipe.kind}",
    )
    def build(context: dg.AssetExecutionContext) -> Iterator[Any]:
        yield from run_step(context, getattr(context.resources, graph.run_key), handle, gives_paths)

    return build
