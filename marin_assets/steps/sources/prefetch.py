"""Fetching, in the coordinator, what workers without internet would. They share its disk, and so the Hub's cache."""

import dataclasses
import posixpath
from collections.abc import Iterable, Mapping

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import Pointer, as_path
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.sources import RESTS_ON, SourceState, is_web_url
from marin_assets.artifacts.store import Store
from marin_assets.data.declarations import ADDED_TOKENS_FILE
from marin_assets.data.formats import TOKENIZER_FILES
from marin_assets.errors import MarinError
from marin_assets.inference.model_files import ModelFiles
from marin_assets.lm.hf.peft_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WHOLE_WEIGHTS, is_adapter
from marin_assets.steps.sources.adapter import pinned_base
from marin_assets.steps.sources.adopt import Adopt
from marin_assets.steps.sources.model import merged_beside, model_sources
from marin_assets.url_credentials import redact_url


def prefetch_tokenizer(repository: str, commit: str) -> None:
    from marin_assets.data.hub import Repository

    for name in (*TOKENIZER_FILES, ADDED_TOKENS_FILE):
        Repository(repository, "model", commit).prefetch(name)


def _prefetch_model(repository: str, commit: str, weights: str = WHOLE_WEIGHTS[0]) -> None:
    from marin_assets.data.hub import Repository

    prefetch_tokenizer(repository, commit)
    fetch = Repository(repository, "model", commit).prefetch
    fetch(ADAPTER_CONFIG)
    if fetch(weights) is None and (index := fetch(f"{weights}.index.json")):
        for shard in sorted(set(storage.read_json(index)["weight_map"].values())):
            fetch(shard)


def prefetch_models(models: Iterable[str | Pointer | None], sources: Mapping[str, SourceState], cache: str) -> None:
    """Those on the Hub, and the bases there of those that are adapters."""
    for model in models:
        if isinstance(model, str):
            state = sources[model_sources(model)[0].label]
            commit, _, base = state.identity.partition(RESTS_ON)
            if not state.files:
                _prefetch_model(model, commit, ADAPTER_WEIGHTS if base else WHOLE_WEIGHTS[0])
            if "@" in base:
                _prefetch_model(*base.split("@"))
        elif model is not None and is_adapter((files := _input_files(model, cache)).locate):
            _prefetch_model(*pinned_base(files))


def _input_files(model: Pointer, cache: str) -> ModelFiles:
    artifact = as_path(model).artifact
    if isinstance(artifact, ArtifactStep) and isinstance(artifact.recipe, Adopt):
        root = storage.absolute(artifact.recipe.source)
    else:
        root = Store.from_environment(posixpath.dirname(cache)).folder(artifact.name, artifact.version).path
    return ModelFiles.in_folder(merged_beside(storage.join(root, as_path(model).relative)), str(model))


def _copy_of(state: SourceState, cache: str) -> str | None:
    """Where a file from the web is kept. Its name stays, because that tells its format."""
    if not is_web_url(state.location):
        return None
    return storage.join(cache, "web", state.files[""]["sha256"], posixpath.basename(state.location.partition("?")[0]))


def prefetch_web_files(sources: Mapping[str, SourceState], cache: str) -> None:
    """For a step that needs accelerators, and so cannot run beside the coordinator for the sake of a small file."""
    for state in sources.values():
        if (copy := _copy_of(state, cache)) and not _is_intact(copy, state):
            storage.copy_file(state.location, copy)
            if not _is_intact(copy, state):
                storage.remove_file(copy)
                raise MarinError(f"{redact_url(state.location)} has changed since the run began. Run again.")


def _is_intact(copy: str, state: SourceState) -> bool:
    return storage.exists(copy) and storage.sha256(copy) == state.files[""]["sha256"]


def with_web_copies(job: Job) -> Job:
    """The job, reading those copies where there are any."""
    copies = {
        label: dataclasses.replace(state, location=copy)
        for label, state in job.sources.items()
        if (copy := _copy_of(state, job.cache)) and _is_intact(copy, state)
    }
    return dataclasses.replace(job, sources={**job.sources, **copies})
