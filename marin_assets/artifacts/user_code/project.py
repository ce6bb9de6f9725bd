"""The user's modules as they are on disk at one moment, and where a name in one of them leads."""

import builtins
import os
import pathlib
import pkgutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from marin_assets import storage
from marin_assets.artifacts.user_code.actions import ABSOLUTE, LOCAL, PARAMETER, Chain
from marin_assets.artifacts.user_code.module_source import ModuleSource, Statement, parse
from marin_assets.artifacts.user_code.modules import find_file, is_library_module, is_project_file

_MAX_CHAIN = 32


class Global(NamedTuple):
    module: str
    name: str


class Placed(NamedTuple):
    module: str
    statement: Statement


@dataclass
class Resolution:
    """All that a chain may stand for."""

    globals: dict[Global, Chain] = field(default_factory=dict)
    """Each name that the object has on the way through imports, with what the chain takes from it."""
    modules: list[str] = field(default_factory=list)
    """Project modules, where the chain ends at the module itself."""
    libraries: list[Chain] = field(default_factory=list)
    """Full names outside the project."""


class Project:
    def __init__(self, entry: str) -> None:
        """`entry` is the module of the code to hash."""
        self.entry = entry
        self.entry_file = os.path.abspath(find_file(entry) or "")
        self._files: dict[str, str | None] = {}
        self._sources: dict[str, ModuleSource] = {}
        self._resolutions: dict[tuple[str, Chain], Resolution] = {}
        self._loaded_with: dict[str, list[str]] = {}
        self._needed: dict[frozenset[str], tuple[dict[str, str], list[str]]] = {}

    def file(self, module: str) -> str | None:
        """None for a module that is not the user's."""
        if module not in self._files:
            is_possible = all(module.split(".")) and not is_library_module(module)
            file = (find_file(module) or "") if is_possible else ""
            same_package = module.partition(".")[0] == self.entry.partition(".")[0]
            belongs = (is_project_file(file) or (same_package and file.endswith(".py"))) and os.path.isfile(file)
            self._files[module] = os.path.abspath(file) if belongs or module == self.entry else None
        return self._files[module]

    def own_name(self, module: str) -> str:
        """A script can be imported under a second name, and is still one module."""
        return self.entry if self.file(module) == self.entry_file else module

    def label(self, module: str) -> str:
        """Its name in a hash. A script's depends on how it was started."""
        return "" if self.file(module) == self.entry_file else module

    def _package(self, module: str) -> str:
        package = module if (self.file(module) or "").endswith("/__init__.py") else module.rpartition(".")[0]
        return getattr(sys.modules.get(module), "__package__", package) or ""

    def source(self, module: str) -> ModuleSource:
        if module not in self._sources:
            content = storage.read_bytes(self.file(module) or "")
            try:
                self._sources[module] = parse(content, self._package(module))
            except (SyntaxError, UnicodeDecodeError):
                # Whoever imports it gets the error, and no result can depend on it.
                self._sources[module] = ModuleSource(content.decode(errors="replace"))
        return self._sources[module]

    def binders(self, name: Global) -> list[Placed]:
        return [Placed(name.module, statement) for statement in self.source(name.module).binders.get(name.name, ())]

    def modules_in(self, name: Chain) -> list[str]:
        """The project modules that importing a dotted name loads, outermost first."""
        top = find_file(name[0]) if name[0].isidentifier() and name[0] in sys.modules else None
        if top and not self.file(name[0]) and name[0] != "marin_assets":
            return []
        length = next((index for index, part in enumerate(name) if not part.isidentifier()), len(name))
        return [prefix for count in range(length) if self.file(prefix := ".".join(name[: count + 1]))]

    def submodules(self, package: str) -> list[str]:
        """Those of a project package, with or without an `__init__.py`."""
        folders = [os.path.join(root, *package.split(".")) for root in sys.path]
        names = sorted({f"{package}.{each.name}" for each in pkgutil.iter_modules(filter(os.path.isdir, folders))})
        return [name for name in names if self.file(name)]

    def loaded_with(self, module: str) -> list[str]:
        """The project modules that importing one runs, in the order in which they finish."""
        if module not in self._loaded_with:
            started, finished = set[str](), list[str]()

            def load(name: str) -> None:
                if name not in started:
                    started.add(name)
                    for imported in [tuple(self._package(name).split(".")), *self.source(name).loads]:
                        for each in self.modules_in(imported):
                            load(self.own_name(each))
                    finished.append(name)

            load(self.own_name(module))
            self._loaded_with[module] = finished
        return self._loaded_with[module]

    def needed_by(self, modules: Iterable[str]) -> tuple[dict[str, str], list[str]]:
        """The text of each file that the modules may import, used or not, and the folders to import them from."""
        if (key := frozenset(modules)) not in self._needed:
            pending, files, roots = sorted(key), {}, set()
            for module in pending:
                file, package, source = self.file(module) or "", self._package(module), self.source(module)
                files[file] = source.text
                roots.add(str(pathlib.Path(file).parents[len(package.split(".")) if package else 0]))
                names = [name for statement in source.statements for _, _, name in statement.imports]
                for name in [tuple(package.split(".")), *names]:
                    pending += [each for each in self.modules_in(name) if each not in pending]
            self._needed[key] = files, sorted(roots)
        return self._needed[key]

    def resolve(self, module: str, chain: Chain) -> Resolution:
        if (module, chain) not in self._resolutions:
            found = self._resolutions[module, chain] = Resolution()
            if chain[0] == ABSOLUTE:
                self._follow(chain[1:], found, set())
            elif chain[0] not in (LOCAL, PARAMETER):
                self._look_up(module, chain, found, set())
                if chain[0] not in self.source(module).binders and hasattr(builtins, chain[0]):
                    found.libraries.append(("builtins", *chain))
        return self._resolutions[module, chain]

    def _look_up(self, module: str, chain: Chain, found: Resolution, seen: set[tuple[str, Chain]]) -> None:
        if (module, chain) in seen or len(chain) > _MAX_CHAIN:
            return
        seen.add((module, chain))
        source, name = self.source(module), chain[0]
        found.globals.setdefault(Global(module, name), chain[1:])
        for origin in source.origins.get(name, ()):
            self._follow((*origin, *chain[1:]), found, seen)
        for origin in source.origins.get("*", ()):
            if self.offers(origin, name):
                self._follow((*origin, *chain), found, seen)
            elif not self.file(".".join(origin)) and name not in source.binders and not hasattr(builtins, name):
                found.libraries.append((*origin, *chain))

    def offers(self, origin: Chain, name: str, seen: tuple[Chain, ...] = ()) -> bool:
        """Whether `from origin import *` may take the name from the project."""
        if origin in seen or not self.file(module := ".".join(origin)):
            return False
        source = self.source(module)
        if name in source.binders or self.file(f"{module}.{name}") or "globals()" in source.text:
            return True
        return any(self.offers(star, name, (*seen, origin)) for star in source.origins.get("*", ()))

    def _follow(self, name: Chain, found: Resolution, seen: set[tuple[str, Chain]]) -> None:
        if not (modules := self.modules_in(name)):
            if submodules := self.submodules(".".join(name)) if self._is_namespace(name) else []:
                found.modules += submodules
            else:
                found.libraries.append(name)
            return
        module, rest = self.own_name(modules[-1]), name[modules[-1].count(".") + 1 :]
        source = self.source(module)
        if rest and rest[0].isidentifier() and rest[0] != "__dict__":
            self._look_up(module, rest, found, seen)
            if rest[0] not in source.binders and "__getattr__" in source.binders:
                self._look_up(module, ("__getattr__",), found, seen)
            return
        found.modules.append(module)
        # `from .clean import clean` in a package hides the module behind a name of its own.
        package, _, last = modules[-1].rpartition(".")
        if package and self.file(package) and last in self.source(package).binders:
            self._look_up(self.own_name(package), (last, *rest), found, seen)

    def _is_namespace(self, name: Chain) -> bool:
        is_plain = all(part.isidentifier() for part in name) and name[0] not in sys.stdlib_module_names
        return is_plain and find_file(name[0]) is None
