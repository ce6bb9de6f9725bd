"""A global's value as JSON, as far as it is plain data. For the rest, only the source of its assignment is hashed."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import pathlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from marin_assets import storage
from marin_assets.artifacts.user_code import syntax
from marin_assets.artifacts.user_code.modules import MIRROR

_MAX_DEPTH = 12


class Project(Protocol):
    entry_file: str

    def is_project(self, module: str) -> bool: ...

    def visit_code(self, code: Any) -> None: ...


def describe_value(value: Any, project: Project, within: tuple[int, ...] = ()) -> Any:
    def inner(items: Iterable[Any]) -> list[Any]:
        if id(value) in within or len(within) >= _MAX_DEPTH:
            return []
        return [describe_value(item, project, (*within, id(value))) for item in items]

    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str | pathlib.PurePath):
        return _portable(str(value), project.entry_file)
    if value is None or type(value) in (bool, int, float, complex, bytes):
        return syntax.constant(value)
    if isinstance(value, list | tuple):
        return inner(value)
    if isinstance(value, set | frozenset | Mapping) and value is not os.environ:
        # In any order: a dict that was built from a set has another in every process.
        return sorted(map(storage.hash_json, inner(value.items() if isinstance(value, Mapping) else value)))
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if inspect.isfunction(value) or inspect.isclass(value):
        project.visit_code(value)
        is_ours = isinstance(value.__module__, str) and project.is_project(value.__module__)
        return [value.__qualname__, *(inner(_settings(value)) if is_ours else ())]
    return inner(_parts(value, project)) or None


def _settings(code: Any) -> list[Any]:
    """What was evaluated when a function or class was defined."""
    if inspect.isclass(code):
        return [{name: item for name, item in vars(code).items() if not name.startswith("_")}]
    if (body := vars(code).get("step_body")) is not None:
        return _settings(body)  # The factory around it is ours, and must not tie the hash to a release.
    cells = []
    for cell in code.__closure__ or ():
        with contextlib.suppress(ValueError):
            cells.append(cell.cell_contents)
    # A decorator's wrapper often keeps a cache among its cells, so only what cannot change counts.
    fixed = [item for item in cells if isinstance(item, str | int | float | tuple | frozenset) or callable(item)]
    return [code.__defaults__, code.__kwdefaults__, fixed]


def _parts(value: Any, project: Project) -> list[Any]:
    if isinstance(value, re.Pattern):
        return [value.pattern, int(value.flags)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if project.is_project(type(value).__module__) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
        if dataclasses.is_dataclass(value):
            return [type(value), *(getattr(value, field.name, None) for field in dataclasses.fields(value))]
        return [type(value), getattr(value, "__dict__", None)]
    wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    return [wrapped] if inspect.isfunction(wrapped) else []


def _original_path(text: str) -> str:
    """A path in a cluster's copy of the project, as it is on the machine that sent the copy."""
    return re.sub(rf"^/.*/{MIRROR}(/|$)", "/", text) if MIRROR in text else text


def _portable(text: str, entry_file: str) -> str:
    """Paths that derive from `__file__` must not tie the hash to where the project is checked out."""
    text, folder = _original_path(text), os.path.dirname(_original_path(entry_file))
    for levels_up in range(3):
        if folder.count("/") > 1 and (text + "/").startswith(folder + "/"):
            return "../" * levels_up + "." + text.removeprefix(folder)
        folder = os.path.dirname(folder)
    return text
