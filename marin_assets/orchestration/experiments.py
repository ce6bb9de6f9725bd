"""Finding an experiment by a shipped name, a module or a file, and getting its handles."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from marin_assets.artifacts.graph.automation import Automation
from marin_assets.artifacts.graph.handle import ArtifactStep, as_handles
from marin_assets.artifacts.user_code.modules import find_file, import_file, import_projects_from_source
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.errors import ConfigError, MarinError

# What the UI shows when nothing is named. Nothing that costs money belongs here.
LAPTOP_EXPERIMENTS = ("quickstart", "speedrun", "tinystories")


def shipped_experiments() -> list[str]:
    folder = os.path.join(os.path.dirname(os.path.dirname(__file__)), "experiments")
    return [module.name for module in pkgutil.iter_modules([folder]) if not module.name.startswith("_")]


def named_experiments() -> list[str]:
    names = [name.strip() for name in os.environ.get("MARIN_EXPERIMENTS", "").split(",")]
    return list(filter(None, names)) or list(LAPTOP_EXPERIMENTS)


def load_experiments(names: Sequence[str]) -> list[ArtifactStep]:
    return load_declarations(names)[0]


def load_declarations(names: Sequence[str]) -> tuple[list[ArtifactStep], list[Automation]]:
    declared = [item for name in names for item in _load(name)]
    handles = [handle for item in declared for handle in as_handles(item, "a step")]
    return handles, [item for item in declared if isinstance(item, Automation)]


def experiment_module(name: str) -> ModuleType | None:
    """The module of an experiment that has been loaded, unless it is a shipped one."""
    return None if name in shipped_experiments() else _import(name)


def _load(name: str) -> list[Any]:
    try:
        module = _import(name)
        if not callable(getattr(module, "build", None)):
            raise MarinError("it has no build() function. Define one that returns a handle or a list of handles.")
        result = module.build()
        items = list(result) if isinstance(result, list | tuple | Iterator) else [result]
        as_handles(items if len(items) != 1 else items[0], "what build() returns")
        return items
    except Exception as error:
        raise MarinError(f"experiment {name}: {describe_error(error, with_place=ConfigError)}") from error


def _import(name: str) -> ModuleType:
    if name in shipped_experiments():
        return importlib.import_module(f"marin_assets.experiments.{name}")
    import_projects_from_source()
    if name.endswith(".py") or "/" in name:
        path = os.path.expanduser(name)
        if not os.path.isfile(path):
            raise MarinError(f"there is no file {os.path.abspath(path)}")
        return import_file(path)
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    file = find_file(name) if all(part.isidentifier() for part in name.split(".")) else None
    if file is None:
        raise MarinError(f"it is neither a module, a .py file, nor one of {', '.join(shipped_experiments())}")
    is_plain = file.endswith(".py") and not file.endswith("__init__.py")
    return import_file(file, name.rpartition(".")[0]) if is_plain else importlib.import_module(name)
