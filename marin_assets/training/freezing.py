"""`freeze`: which weights a run leaves as they are. This imports no JAX."""

import fnmatch
from collections.abc import Collection, Sequence

from marin_assets.errors import ConfigError


def unfrozen(paths: Collection[str], freeze: Sequence[str]) -> list[str]:
    """A glob matches a weight's whole path, or that of a module around it. `*` also crosses dots."""
    frozen: set[str] = set()
    for glob in freeze:
        matches = {path for path in paths if fnmatch.fnmatchcase(path, glob) or fnmatch.fnmatchcase(path, f"{glob}.*")}
        if not matches:
            raise ConfigError(f"freeze: {glob!r} matches no weight. The model has {', '.join(sorted(paths))}.")
        frozen |= matches
    if freeze and len(frozen) == len(paths):
        raise ConfigError(f"freeze={list(freeze)} leaves no weight to train")
    return [path for path in paths if path not in frozen]
