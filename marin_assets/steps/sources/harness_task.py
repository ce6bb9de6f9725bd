"""A harness task as a source, so that a changed prompt, function or dataset is never taken for the old one.

Its identity is a hash of its files, and then `repository@commit` for each dataset on the Hub, with spaces between.
"""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.sources import SourceState, observe_files
from marin_assets.errors import MarinError, Unavailable
from marin_assets.fields import texts_in
from marin_assets.inference.harness.definitions import define, definition_hash, harness_folder

_FILE_LOADERS = ("json", "csv", "parquet", "text", "arrow")


def is_task_file(task: str) -> bool:
    return task.lower().endswith((".yaml", ".yml"))


def commits_of(state: SourceState | None) -> dict[str, str]:
    return dict(part.split("@") for part in state.identity.split()[1:]) if state else {}


@dataclass(frozen=True)
class TaskSource:
    task: str

    @property
    def label(self) -> str:
        return f"{self.task} (task)"

    def observe(self, known: SourceState | None, pinned: bool) -> SourceState:
        own = Path(storage.absolute(self.task)) if is_task_file(self.task) else None
        if own and not own.is_file():
            raise Unavailable(f"there is no task file {own}")
        definition, harness = define(own or self.task), harness_folder()
        for config in definition.tasks:
            _check_runnable(config)
        theirs = {path for path in definition.files if path.is_relative_to(harness)}
        data = dict(pair for config in definition.tasks if own for pair in _local_data(config, own.parent))
        state = _observe(own, definition.files - theirs, data, known) if own else SourceState("")
        commits = commits_of(known) if pinned else {}
        repositories = sorted({config["dataset_path"] for config in definition.tasks if _is_on_hub(config, data)})
        pins = [f"{name}@{commits.get(name) or _latest_commit(name)}" for name in repositories]
        identity = storage.hash_json([definition_hash(theirs), state.identity]) if own else definition_hash(theirs)
        return SourceState(" ".join([identity, *pins]), state.location, state.files)


def _check_runnable(config: dict[str, Any]) -> None:
    if config.get("unsafe_code"):
        raise MarinError(f"the task {config['task']} executes what the model writes, which is not supported")
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise MarinError(f"the task {config['task']} needs images or audio")


def _is_on_hub(config: dict[str, Any], local: dict[str, list[str]]) -> bool:
    path = config.get("dataset_path")
    return isinstance(path, str) and "custom_dataset" not in config and path not in (*_FILE_LOADERS, *local, "")


def _latest_commit(repository: str) -> str:
    from marin_assets.data.hub import Repository

    return Repository(repository, "dataset").info().sha


def _local_data(config: dict[str, Any], beside: Path) -> Iterator[tuple[str, list[str]]]:
    """Each path as it is written, with its files. It is looked for from here, as the harness does, and by the file."""

    def matches(pattern: str) -> list[str]:
        for root in (os.getcwd(), beside):
            if names := glob.glob(os.path.expanduser(pattern), root_dir=root, recursive=True):
                return [os.path.normpath(os.path.join(root, name)) for name in sorted(names)]
        return []

    path = str(config.get("dataset_path"))
    if path in _FILE_LOADERS:
        options = config.get("dataset_kwargs") or {}
        if "custom_dataset" not in config and ("data_dir" in options or not options.get("data_files")):
            raise MarinError(f"the task {config['task']} must name its data in data_files, and without a data_dir")
        for pattern in texts_in(options.get("data_files")):
            if not storage.is_local(pattern):
                raise MarinError(f"the task {config['task']} reads a URL, which cannot be pinned. Download the file.")
            if not (files := list(filter(os.path.isfile, matches(pattern)))):
                raise Unavailable(f"the task {config['task']} reads {pattern}, which matches no file")
            yield pattern, files
    elif folders := list(filter(os.path.isdir, matches(path))):
        yield path, folders[:1]


def _observe(own: Path, files: set[Path], data: dict[str, list[str]], known: SourceState | None) -> SourceState:
    """The task file's entry also says what each written path means, since a worker may be somewhere else."""
    paths = {*map(str, files), *(path for found in data.values() for path in found)}
    location = os.path.commonpath([os.path.dirname(path) for path in paths])
    inside = {storage.join(path, name) for path in paths for name in storage.list_files(path) or [""]}
    state = observe_files(location, sorted(os.path.relpath(path, location) for path in inside), known)
    meanings = {written: [os.path.relpath(path, location) for path in found] for written, found in data.items()}
    name = os.path.relpath(own, location)
    return SourceState(state.identity, location, state.files | {name: state.files[name] | {"paths": meanings}})
