"""Reading the harness's YAML files by ourselves. Its own index of them takes a quarter of a minute to build."""

import difflib
import importlib.util
import os
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from marin_assets import storage
from marin_assets.errors import MarinError, Unavailable
from marin_assets.fields import texts_in

Config = dict[str, Any]


class _Function(str):
    """What a `!function` tag names."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    pass


_Loader.add_constructor("!function", lambda loader, node: _Function(loader.construct_scalar(node)))


@dataclass
class Definition:
    """All that a task, a group or a tag consists of."""

    tasks: list[Config] = field(default_factory=list)
    files: set[Path] = field(default_factory=set)
    entries: dict[Path, Config] = field(default_factory=dict)
    """The files that the harness must know by name, in the order in which they were found."""


def harness_folder() -> Path:
    spec = importlib.util.find_spec("lm_eval")
    if spec is None or spec.origin is None:
        raise Unavailable("task evaluations need the `eval` extra. Install it.")
    return Path(spec.origin).parent / "tasks"


def definition_hash(files: set[Path]) -> str:
    return storage.hash_json(sorted([path.name, storage.sha256(str(path))] for path in files))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _read(path: Path, above: tuple[Path, ...] = ()) -> tuple[Config, set[Path]]:
    """A file's config with what it includes, and the files that this draws on."""
    if path in above:
        raise MarinError(f"{path} includes itself")
    try:
        config = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, OSError) as error:
        raise MarinError(f"cannot read the task file {path}: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise MarinError(f"{path} is not a task file: it must be a section of keys and values")
    includes, options = _as_list(config.pop("include", None)), config.get("dataset_kwargs")
    if not all(isinstance(name, str) for name in includes) or not isinstance(options, dict | None):
        raise MarinError(f"{path}: `include` must name files, and `dataset_kwargs` must be a section")
    functions = (text for text in texts_in(config) if isinstance(text, _Function))
    modules = (path.parent / (name.rpartition(".")[0].replace(".", "/") + ".py") for name in functions)
    merged: Config = {}
    files = {path, *filter(Path.is_file, modules)}
    for name in includes:
        included, more = _read(Path(os.path.normpath(path.parent / name)), (*above, path))
        merged, files = merged | included, files | more
    return merged | config, files


@cache
def _texts(root: Path) -> dict[Path, bytes]:
    """Each folder's task files as one text. Templates have names such as `_default_yaml`."""
    return {
        Path(folder): b"\n".join(Path(folder, name).read_bytes() for name in names if name.endswith("yaml"))
        for folder, _, names in sorted(os.walk(root))
    }


def _index(folder: Path) -> dict[str, list[Path]]:
    """The files of a folder by the names that they answer to."""
    index: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*.yaml")):
        try:
            config = _read(path)[0]
        except MarinError:
            continue
        for name in [config.get("group") or config.get("task"), *_as_list(config.get("tag"))]:
            if isinstance(name, str):
                index.setdefault(name, []).append(path)
    return index


_harness_index = cache(_index)


def _find(name: str, beside: Path | None) -> list[Path]:
    root = harness_folder()
    if beside and (found := (_harness_index if beside.is_relative_to(root) else _index)(beside).get(name)):
        return found
    line = re.compile(
        rb"(?:task|group|tag|-):? *[\"']?" + re.escape(name.encode()) + rb"[\"']?\s*(?:#|$)", re.MULTILINE
    )
    folders = (folder for folder, text in _texts(root).items() if name.encode() in text and line.search(text))
    if found := [path for folder in folders for path in _harness_index(folder).get(name, ())]:
        return found
    names = {each for text in _texts(root).values() for each in re.findall(rb"(?m)^(?:task|group): *\"?([\w-]+)", text)}
    close = difflib.get_close_matches(name, sorted(map(bytes.decode, names)), n=1)
    advice = f"Did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists them."
    own = "A group's own tasks must be .yaml files beside it." if beside else "A file must end in .yaml or .jsonl."
    raise MarinError(f"the harness has no task {name}. {advice} {own}")


def define(task: str | Path) -> Definition:
    """Of a name in the harness, or of a user's file."""
    definition = Definition()
    if isinstance(task, Path):
        _add_file(task, {}, definition, ())
    else:
        _add_name({"task": task}, None, definition, ())
    return definition


def _add_file(path: Path, overrides: Config, into: Definition, above: tuple[Path, ...]) -> None:
    if path in above:
        raise MarinError(f"the group in {path} contains itself")
    config, files = _read(path)
    into.files |= files
    into.entries[path] = config
    _add(config | overrides, path, into, (*above, path))


def _add(config: Config, path: Path, into: Definition, above: tuple[Path, ...]) -> None:
    if not config.get("task"):
        raise MarinError(f"{path} is not a task file: it has no `task`")
    if isinstance(config["task"], str) and "group" not in config:
        into.tasks.append(config)
        return
    for member in _as_list(config["task"]):
        inherited = {key: value for key, value in config.items() if key.startswith("dataset_")}
        member = member if isinstance(member, dict) else {"task": member}
        if "include" in member:
            included, files = _read(Path(os.path.normpath(path.parent / member["include"])))
            member, into.files = included | member, into.files | files
        if "group" in member and "task" not in member:
            member = {"task": member["group"]}
        if "group" in member or "dataset_path" in member or not isinstance(member.get("task"), str):
            _add(inherited | member, path, into, above)
        else:
            _add_name(inherited | member, path.parent, into, above)


def _add_name(member: Config, beside: Path | None, into: Definition, above: tuple[Path, ...]) -> None:
    for path in _find(member["task"], beside):
        _add_file(path, {key: value for key, value in member.items() if key != "task"}, into, above)
