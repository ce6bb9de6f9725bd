"""Existing data as an artifact."""

import os
from dataclasses import dataclass
from typing import Any

from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.recipe import Job, Recipe
from marin_assets.artifacts.graph.sources import FileSource
from marin_assets.errors import MarinError
from marin_assets.fields import check_texts, suggests_keywords
from marin_assets.steps.preview import preview_files
from marin_assets.storage import absolute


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
        return [FileSource(self.source)]

    def build(self, job: Job) -> dict[str, Any]:
        state = job.source(self.sources()[0])
        if os.path.basename(state.location) != os.path.basename(absolute(self.source)):
            raise MarinError(
                f'adopt takes a file or a folder, not the glob {self.source}. Use `handle / "glob"` on it.'
            )
        return preview_files(state.paths())


@suggests_keywords
def adopt(name: str, source: str | os.PathLike[str], version: str) -> ArtifactStep[Any]:
    """A file or folder as an artifact, without copying it. The store records its hashes, so a change is noticed."""
    path = os.fspath(source) if isinstance(source, os.PathLike) else source
    return make_handle(name, version, Adopt(source=path), None)
