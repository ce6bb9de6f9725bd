"""Who built an artifact, from which code, with which libraries and on what hardware."""

import contextlib
import importlib.metadata
import os
import platform
import subprocess
from typing import Any

from marin_assets.artifacts import user_code
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep

_LIBRARIES = (
    "marin-assets dagster jax jaxlib equinox optax orbax-checkpoint numpy tokenizers huggingface-hub pyarrow fsspec"
)


def describe_code(handle: ArtifactStep) -> dict[str, Any]:
    file, line = handle.defined_at
    sources: dict[str, str] = {}
    if os.path.isfile(file):
        with open(file, encoding="utf-8", errors="replace") as text:
            sources[os.path.abspath(file)] = text.read()
    folder = os.path.dirname(os.path.abspath(file)) if sources and "/site-packages/" not in file else os.getcwd()
    for code in codec.code_in(handle.recipe):
        sources |= user_code.source_files(code, handle.analyses)
    return {"defined_at": f"{file}:{line}", "directory": os.getcwd(), "git": _git_state(folder), "code": sources}


def _git_state(folder: str) -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=30).stdout.decode("latin-1")

    try:
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain"))}
    except (OSError, subprocess.SubprocessError):
        return None


def describe_machine() -> dict[str, Any]:
    """Called in the worker, which need not be where the coordinator is."""
    libraries = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            libraries[name] = importlib.metadata.version(name)
    system = platform.uname()
    hardware = {"host": system.node, "system": f"{system.system} {system.machine}", "cores": os.cpu_count()}
    return {"libraries": libraries, "hardware": hardware}
