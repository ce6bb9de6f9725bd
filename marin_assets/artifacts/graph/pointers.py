"""How a config points at another artifact."""

import posixpath
from dataclasses import dataclass

from marin_assets.fields import reject


@dataclass(frozen=True, eq=False)
class ArtifactRef:
    """An artifact's name and version. Workers see these in the place of handles."""

    name: str
    version: str

    def __truediv__(self, relative: str) -> "ArtifactPath":
        return ArtifactPath(self, "") / relative

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


@dataclass(frozen=True)
class ArtifactPath:
    """A file, folder or glob inside an artifact, written `handle / "data/*.parquet"`."""

    artifact: ArtifactRef
    relative: str

    def __truediv__(self, relative: str) -> "ArtifactPath":
        if not isinstance(relative, str) or not relative or relative.startswith("/") or ".." in relative.split("/"):
            reject(f"a path under {self}", relative, "a relative path that stays inside the artifact")
        return ArtifactPath(self.artifact, posixpath.normpath(posixpath.join(self.relative, relative)))

    def __str__(self) -> str:
        return posixpath.join(str(self.artifact), self.relative).rstrip("/")


Pointer = ArtifactRef | ArtifactPath


def as_path(pointer: Pointer) -> ArtifactPath:
    return pointer if isinstance(pointer, ArtifactPath) else ArtifactPath(pointer, "")
