"""An argument that names a model: a checkpoint's handle, a Hub id or a folder."""

import os
from typing import Any

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import ArtifactPath, Pointer
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.sources import FileSource, Source
from marin_assets.errors import ConfigError
from marin_assets.fields import reject
from marin_assets.inference.model_files import HF_FOLDER, ModelFiles
from marin_assets.steps.sources.corpus import path_text
from marin_assets.steps.sources.hub import HubSource, means_hub
from marin_assets.steps.sources.tokenizer_files import TokenizerFiles

ModelName = str | os.PathLike[str] | Pointer


def check_kind(field: str, value: object, kind: str, expected: str) -> None:
    if not isinstance(value, Pointer) or (
        isinstance(value, ArtifactStep) and value.recipe.kind not in (kind, "adopted", "step")
    ):
        reject(field, value, expected)


def checked_model(field: str, value: Any) -> str | Pointer:
    value = path_text(value)
    if not (isinstance(value, str) and value):
        check_kind(field, value, "checkpoint", "a Hub id, a folder or a checkpoint's handle")
    owner = value.artifact if isinstance(value, ArtifactPath) else None
    if isinstance(owner, ArtifactStep) and owner.recipe.kind == "checkpoint" and value.relative not in (".", HF_FOLDER):
        raise ConfigError(
            f"{field}: {value} holds no model. A checkpoint's weights are those of its last step, in {HF_FOLDER}/, "
            "and its saved states only serve to resume it. Pass the checkpoint's handle itself."
        )
    return value


def _model_folder(folder: str) -> FileSource:
    return FileSource(folder, TokenizerFiles(folder, (HF_FOLDER,), with_weights=True), "config.json or safetensors")


def model_sources(model: str | Pointer | None) -> list[Source]:
    if not isinstance(model, str):
        return []
    if means_hub(model):
        return [HubSource(model, "model")]
    return [_model_folder(model)]


def identity_of(model: str | Pointer, job: Job) -> str:
    """It changes whenever the model's files do."""
    if isinstance(model, str):
        return job.source(model_sources(model)[0]).identity
    return _model_folder(job.path(model)).observe(None, False).identity


def open_model(model: str | Pointer, job: Job) -> ModelFiles:
    if not isinstance(model, str):
        return ModelFiles.in_folder(job.path(model), str(model))
    state = job.source(model_sources(model)[0])
    return ModelFiles.in_folder(state.location, model) if state.files else ModelFiles.on_hub(model, state.identity)
