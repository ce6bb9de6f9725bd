"""Matching relative file names against globs, the same way for folders, artifacts and Hub repositories."""

import re
from collections.abc import Iterable

from fsspec.utils import glob_translate

_JUNK_FILES = {".DS_Store", "Thumbs.db", "__pycache__", ".ipynb_checkpoints"}


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that a glob matches: `*` stays inside a folder and `**` crosses folders. A folder matches its files."""
    regex = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", re.sub(r"(?<=[^/])\*\*+", "*", pattern))))
    return [name for name in names if regex.match(name) or (name + "/").startswith(pattern.rstrip("/") + "/")]


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))


def is_junk_file(name: str) -> bool:
    """Files that a file browser, Python or Jupyter leaves behind."""
    return not _JUNK_FILES.isdisjoint(name.split("/"))
