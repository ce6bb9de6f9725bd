"""Which of the user's files are sent to a cluster with their code."""

import os
import pathlib
import re
import subprocess
from collections.abc import Iterator

from marin_assets.errors import MarinError
from marin_assets.globs import is_hidden

MAX_FILE_BYTES = 10 << 20
MAX_FILES = 20_000

_MARKERS = ("pyproject.toml", "requirements.txt", ".git")
_KEY_FILE = re.compile(r"\.(pem|key|p12|pfx|env)$|(^|/)(id_(rsa|ecdsa|ed25519)|kubeconfig|credentials(\.json)?)$")
_EXCLUDED_FOLDERS = {"__pycache__", "node_modules", "local_store", "wandb"}
_EXCLUDED_MARKERS = {"pyvenv.cfg", "conda-meta", ".locks"}


def project_root(path: str) -> str:
    """The nearest folder that looks like a project's, or else the file's own. A home folder is no project."""
    start = pathlib.Path(path if os.path.isdir(path) else os.path.dirname(path))
    above = (folder for folder in start.parents if folder != pathlib.Path.home() and folder != folder.parent)
    return str(next(filter(_is_marked, [start, *above]), start))


def _is_marked(folder: pathlib.Path) -> bool:
    return any(os.path.exists(folder / name) for name in _MARKERS)


def project_files(root: str) -> list[str]:
    """What git does not ignore, apart from hidden files and keys. Of a folder that is no project, only Python files."""
    if not _is_marked(pathlib.Path(root)):
        names = [name for name in os.listdir(root) if name.endswith(".py")]
    elif (listed := _git_files(root)) is None:
        names = list(_walk(root))
    else:
        # Git lists a submodule as one entry.
        inner = [name for name in listed if os.path.exists(os.path.join(root, name, ".git"))]
        names = [name for name in listed if not _in_excluded_folder(root, name)]
        names += [os.path.relpath(path, root) for name in inner for path in project_files(os.path.join(root, name))]
    if len(names) > MAX_FILES:
        raise MarinError(f"the project {root} has more than {MAX_FILES:,} files. List its data in .gitignore.")
    paths = (os.path.join(root, name) for name in names if not is_hidden(name) and not _KEY_FILE.search(name))
    return sorted(filter(os.path.isfile, paths))


def _git_files(root: str) -> list[str] | None:
    command = ["git", "--no-optional-locks", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        listing = subprocess.run(command, cwd=root, capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return [os.fsdecode(name) for name in listing.split(b"\0") if name] or None


def _is_excluded(folder: str) -> bool:
    """A virtual environment, a store or a cache."""
    has_marker = any(os.path.exists(os.path.join(folder, marker)) for marker in _EXCLUDED_MARKERS)
    return has_marker or os.path.basename(folder) in _EXCLUDED_FOLDERS


def _in_excluded_folder(root: str, name: str) -> bool:
    return "/" in name and ("__pycache__/" in name or _is_excluded(os.path.join(root, name.partition("/")[0])))


def _walk(root: str) -> Iterator[str]:
    count = 0
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not is_hidden(name) and not _is_excluded(os.path.join(folder, name))]
        yield from (os.path.relpath(os.path.join(folder, name), root) for name in names)
        if (count := count + len(names)) > MAX_FILES:
            return
