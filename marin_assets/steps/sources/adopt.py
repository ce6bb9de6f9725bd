"""Existing data as an artifact."""

import os
from dataclasses import dataclass
from typing import Any

from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.recipe import Job, Recipe
from marin_assets.artifacts.graph.sources import FileSource
from marin_assets.errors import MarinError
from marin_assets.fields import check_texts, suggests_keywords
from marin_assets.globs import is_hidden
from marin_assets.steps.preview import preview_files
from marin_assets.storage import absolute, join


@dataclass(frozen=True, kw_only=True)
class Adopt(Recipe):
    kind = "adopted"
    adopts = True
    is_light = True

    source: str

    def __post_init__(self) -> None:
        check_texts(self, "source")

    def describe(self) -> str:
        return f"The existing data at {self.sources()[0].label}."

    def sources(self) -> list[FileSource]:
        return [FileSource(self.source, with_hidden=True)]

    def build(self, job: Job) -> dict[str, Any]:
        state = job.source(self.sources()[0])
        if os.path.basename(state.location) != os.path.basename(absolute(self.source)):
            raise MarinError(
                f'adopt takes a file or a folder, not the glob {self.source}. Use `handle / "glob"` on it.'
            )
        return preview_files([join(state.location, name) for name in state.files if not is_hidden(name)])


@suggests_keywords
def adopt(name: str, source: str | os.PathLike[str], version: str) -> ArtifactStep[Any]:
    """Make an existing file or folder an artifact, without copying it.

    The store records the hashes of its files, so the steps that read it notice a change.

    Args:
        name: The artifact's name in the store, such as `"raw/corpus"`.
        source: The path or URL of a file or a folder. It cannot be a glob.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.

    Returns:
        A handle. `handle / "*.jsonl"` picks files inside a folder.

    Example:
        corpus = adopt("raw/corpus", "./corpus", "dev")
        cache = tokenized("tokenized/corpus", corpus / "*.jsonl", "openai-community/gpt2", "dev")
    """
    path = os.fspath(source) if isinstance(source, os.PathLike) else source
    return make_handle(name, version, Adopt(source=path), None)
