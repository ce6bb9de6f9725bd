"""Telling the user's modules from libraries, and importing them from files."""

import hashlib
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from functools import cache
from types import CodeType, ModuleType

MIRROR = "marin-mirror"
"""A folder of this name holds files of another machine, at their absolute paths."""


class StopImport(BaseException):
    """Ends the import of a script that starts a run at its top level. All that the run needs is defined by then."""


_importing: list[str] = []


def is_importing() -> bool:
    """Whether `import_file` is running a script for its definitions."""
    return bool(_importing)


def is_library_module(name: str) -> bool:
    """Whether a module is part of marin-assets itself. Shipped experiments count as user code."""
    return name.partition(".")[0] == "marin_assets" and not name.startswith("marin_assets.experiments")


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(os.path.realpath(folder) + os.sep for folder in [*folders, site.getusersitepackages()])


def is_project_file(path: str | None) -> bool:
    if path is None or not path.endswith(".py"):
        return False
    return not os.path.realpath(path).startswith(_installed_folders()) and "/site-packages/" not in path


def project_modules() -> dict[str, str]:
    """The user's modules that have been imported, with their files. A namespace package has an empty one."""
    found = {}
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        file = attributes.get("__file__") or ""
        places = [file] if file else [f"{path}/.py" for path in attributes.get("__path__", ())]
        is_ours = name.partition(".")[0] in ("marin_assets", "__main__", "__mp_main__", "sitecustomize")
        if places and not is_ours and all(os.path.isabs(place) and is_project_file(place) for place in places):
            found[name] = file
    return found


def find_file(name: str) -> str | None:
    """The file of a module, found without importing it or its packages."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    spec = _find_spec(name)
    return spec.origin if spec else None


def _find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    package, _, last = name.rpartition(".")
    if not package:
        return getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    parent = _find_spec(package)
    if parent is None or not parent.submodule_search_locations:
        return None
    # The bare name keeps a namespace package from looking for its parent among the imported modules.
    spec = importlib.machinery.PathFinder.find_spec(last, list(parent.submodule_search_locations))
    if spec is not None and spec.origin is None:
        spec.submodule_search_locations = [os.path.join(folder, last) for folder in parent.submodule_search_locations]
    return spec


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Ignores cached bytecode, which misses an edit that keeps a file's size and falls in the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _SourceFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.origin and is_project_file(spec.origin) and not is_library_module(name):
            spec.loader = _SourceLoader(name, spec.origin)
        return spec


def import_projects_from_source() -> None:
    """From now on, what runs of the user's modules is what their hash was computed from."""
    # The finder asks `sysconfig`, whose first use imports a module. Python 3.13 fails if that comes back to the finder.
    _installed_folders()
    if _SourceFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _SourceFinder)


def script_name(path: str) -> str:
    """The module name of a file that cannot be imported under its own."""
    return "_script_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


def import_file(path: str, package: str = "") -> ModuleType:
    """Import a script as `python path` would, except that it is not `__main__`."""
    folder, filename = os.path.split(os.path.abspath(path))
    path = os.path.join(folder, filename)
    if not package and folder not in sys.path:
        sys.path.insert(0, folder)
    name = ".".join(filter(None, [package, filename.removesuffix(".py")]))
    if not all(part.isidentifier() for part in name.split(".")) or find_file(name) != path:
        name = script_name(path)
    elif package:
        importlib.import_module(package)  # Its `__init__.py` may import this very module.
    if name in sys.modules:
        return sys.modules[name]
    loader = _SourceLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _importing.append(name)
    try:
        loader.exec_module(module)
    except StopImport:
        pass
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _importing.pop()
    if package and name.startswith(package + ".") and not hasattr(sys.modules[package], name.rpartition(".")[2]):
        setattr(sys.modules[package], name.rpartition(".")[2], module)
    return module
