"""Artifacts and their checks as Dagster's events."""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.graph.checks import FILES_INTACT, Check, CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.artifacts.store.folder import Folder
from marin_assets.orchestration.assets.graph import Graph, asset_key
from marin_assets.orchestration.assets.metadata import as_markdown_text, materialization_metadata
from marin_assets.redaction import redact

BUILD_SUCCEEDED = Check("build_succeeded", "It did not fail and was not refused when a run last needed it.", False)
"""Dagster colours an asset by its whole run. A check shows a failure at once, with its cause, and outlasts a cancel."""

SUCCESS = BUILD_SUCCEEDED.result(True, "it is in the store")
ERROR_KEY = "error"
"""The metadata of a failed `BUILD_SUCCEEDED` that has its message as it is."""
DATA_VERSION_TAG, CODE_VERSION_TAG = "dagster/data_version", "dagster/code_version"
FOLDER_TAG = "marin/folder"
"""Tells materializations in different stores apart, also of an adopted artifact, whose path is in none."""


def folder_mark(folder: Folder) -> str:
    return storage.hash_json(folder.path)[:16]


def checks_of(handle: ArtifactStep) -> tuple[Check, ...]:
    return BUILD_SUCCEEDED, FILES_INTACT, *handle.recipe.checks()


def check_specs(handle: ArtifactStep) -> list[dg.AssetCheckSpec]:
    key = asset_key(handle)
    return [
        _CheckSpec(check.name, asset=key, description=_describe(check), blocking=check.blocking)
        for check in checks_of(handle)
    ]


@functools.cache
def _describe(check: Check) -> str:
    """A thousand assets share a few checks."""
    return as_markdown_text(check.description)


class _CheckSpec(dg.AssetCheckSpec):
    def get_python_identifier(self) -> str:
        """It names an output of the op, and Dagster's own would keep characters that it does not allow there."""
        return f"check_{self.name}"


def check_events(
    handle: ArtifactStep, results: CheckResults, selected: Collection[dg.AssetCheckKey] = ()
) -> Iterator[Any]:
    """A result for each check that the step has selected, and a plain evaluation for each of the others."""
    errors = {check.name for check in checks_of(handle) if check.blocking or check is BUILD_SUCCEEDED}
    for name, result in results.items():
        is_selected = dg.AssetCheckKey(asset_key(handle), name) in selected
        is_failed_build = name == BUILD_SUCCEEDED.name and not result["passed"]
        is_error = result.get("blocking", name in errors)
        yield (dg.AssetCheckResult if is_selected else dg.AssetCheckEvaluation)(
            asset_key=asset_key(handle),
            check_name=name,
            passed=result["passed"],
            metadata={ERROR_KEY: redact(result["message"])} if is_failed_build else {},
            description=as_markdown_text(result["message"]),
            severity=dg.AssetCheckSeverity.ERROR if is_error else dg.AssetCheckSeverity.WARN,
        )


def _input_versions(handle: ArtifactStep, digests: Mapping[str, str]) -> dict[str, str]:
    return {f"dagster/input_data_version/{p.name}": digests[p.name] for p in handle.inputs if p.name in digests}


def step_result(
    decision: Decision, digests: Mapping[str, str], seconds: float | None, gives_path: bool
) -> dg.MaterializeResult:
    """`digests` has the inputs' data versions: Dagster read them when the step began, before it built any."""
    assert decision.record is not None
    return dg.MaterializeResult(
        asset_key=asset_key(decision.handle),
        metadata=materialization_metadata(decision, seconds),
        data_version=dg.DataVersion(decision.record.digest),
        tags=_input_versions(decision.handle, digests) | {FOLDER_TAG: folder_mark(decision.folder)},
        **({"value": decision.path} if gives_path else dict[str, Any]()),
    )


def materialization(
    graph: Graph, instance: dg.DagsterInstance, decision: Decision, digests: Mapping[str, str], seconds: float | None
) -> dg.AssetMaterialization:
    """For an artifact without a step of its own. It has the tags by which Dagster tells what is out of date."""
    handle, record = decision.handle, decision.record
    assert record is not None
    versions = dict.fromkeys((parent.name for parent in handle.inputs), "INITIAL")
    for key in graph.upstream.get(handle.name, ()):
        latest = instance.get_latest_data_version_record(key)
        event = latest and (latest.asset_materialization or latest.asset_observation)
        versions[key.to_user_string()] = ((event and event.tags) or {}).get(DATA_VERSION_TAG, "INITIAL")
    tags = {
        **{f"dagster/input_data_version/{name}": version for name, version in versions.items()},
        **{f"dagster/input_event_pointer/{name}": "NULL" for name in versions},
        **_input_versions(handle, digests),
        FOLDER_TAG: folder_mark(decision.folder),
        CODE_VERSION_TAG: graph.code_versions[handle.name],
        DATA_VERSION_TAG: record.digest,
        "dagster/data_version_is_user_provided": "true",
    }
    return dg.AssetMaterialization(asset_key(handle), metadata=materialization_metadata(decision, seconds), tags=tags)


def other_version(graph: Graph, handle: ArtifactStep, event: dg.AssetMaterialization | None) -> str | None:
    """The event's version, if an automation built the same experiment under another one than the handle's."""
    if not event or (event.tags or {}).get(CODE_VERSION_TAG) != graph.code_versions[handle.name]:
        return None
    version = str(event.metadata["version"].value) if "version" in event.metadata else handle.version
    return None if version == handle.version else version
