"""A Hub repository as a source, identified by its commit."""

import re
from dataclasses import dataclass
from typing import Literal

from marin_assets.artifacts.graph.sources import SourceState

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# `dclm-baseline-1.0` and `corpus.v2` end in a version, not in a file extension.
_FILE_EXTENSION = re.compile(r"\.(?!v\d+$)[A-Za-z][A-Za-z0-9]{0,7}$")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_repository_id(text: object) -> bool:
    return isinstance(text, str) and _HUB_ID.fullmatch(text) is not None


def means_hub(text: object) -> bool:
    """Whether something that could also be a path means a Hub repository."""
    return is_repository_id(text) and _FILE_EXTENSION.search(str(text)) is None


@dataclass(frozen=True)
class HubSource:
    id: str
    type: Literal["dataset", "model"]
    revision: str | None = None
    role: str = ""

    @property
    def label(self) -> str:
        return f"{self.id} ({self.role})" if self.role else self.id

    def observe(self, known: SourceState | None, pinned: bool) -> SourceState:
        if self.revision and _COMMIT.fullmatch(self.revision):
            return SourceState(self.revision)
        if pinned and known:
            return known
        from marin_assets.data.hub import Repository

        return SourceState(Repository(self.id, self.type, self.revision).info().sha)
