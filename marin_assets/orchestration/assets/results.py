"""Artifacts and their checks as Dagster's events."""

from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.graph.checks import FILES_INTACT, Check, CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.orchestration.assets.metadata import materialization_metadata
from marin_assets.redaction import redact


def asset_key(handle: ArtifactStep) -> dg.AssetKey:
    return dg.AssetKey(handle.name.split("/"))


def checks_of(handle: ArtifactStep) -> tuple[Check, ...]:
    return FILES_INTACT, *handle.recipe.checks()


class _CheckSpec(dg.AssetCheckSpec):
    def get_python_identifier(self) -> str:
        """Dagster's own would be the same for `lr-0.1` and `lr_0_1`."""
        return f"{super().get_python_identifier()}_{storage.hash_json(self.asset_key.path)[:6]}"


def check_specs(handle: ArtifactStep) -> list[dg.AssetCheckSpec]:
    key = asset_key(handle)
    return [_CheckSpec(c.name, asset=key, description=c.description, blocking=c.blocking) for c in checks_of(handle)]


def check_events(handle: ArtifactStep, results: CheckResults, selected: Any = ()) -> Iterator[Any]:
    """A result for each check that the run selected, and a plain evaluation for each of the others."""
    for check in checks_of(handle):
        if (result := results.get(check.name)) is not None:
            is_selected = dg.AssetCheckKey(asset_key(handle), check.name) in selected
            yield (dg.AssetCheckResult if is_selected else dg.AssetCheckEvaluation)(
                asset_key=asset_key(handle),
                check_name=check.name,
                passed=result["passed"],
                metadata={},
                description=redact(result["message"]),
                severity=dg.AssetCheckSeverity.ERROR if check.blocking else dg.AssetCheckSeverity.WARN,
            )


def materialization(
    decision: Decision, code_version: str, digests: Mapping[str, str], *, seconds: float | None, is_selected: bool
) -> Any:
    """`digests` has the inputs' data versions: Dagster read them when the step began, before any was built here."""
    handle, record = decision.handle, decision.record
    assert record is not None
    parents = [parent.name for parent in handle.inputs]
    tags = {f"dagster/input_data_version/{name}": digests[name] for name in parents if name in digests}
    metadata = materialization_metadata(decision, seconds)
    if is_selected:
        version = dg.DataVersion(record.digest)
        return dg.MaterializeResult(asset_key=asset_key(handle), metadata=metadata, data_version=version, tags=tags)
    for name in parents:
        tags.setdefault(f"dagster/input_data_version/{name}", "INITIAL")
        tags[f"dagster/input_event_pointer/{name}"] = "NULL"
    tags |= {
        "dagster/code_version": code_version,
        "dagster/data_version": record.digest,
        "dagster/data_version_is_user_provided": "true",
    }
    return dg.AssetMaterialization(asset_key(handle), metadata=metadata, tags=tags)
