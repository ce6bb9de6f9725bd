"""The hash of a user's function or class: its syntax, and that of every project function, class and constant it uses.

Names are followed through the source, so a module that is imported inside a function counts without being imported.
For modules that are imported anyway, the values of globals count too: `int(os.environ["N"])` hides a change.
"""

import ast
import importlib.util
import inspect
import os
import pathlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.user_code import syntax
from marin_assets.artifacts.user_code.modules import find_file, is_library_module, is_project_file
from marin_assets.artifacts.user_code.release_0_1 import changes
from marin_assets.artifacts.user_code.release_0_1.global_values import describe_value

# A factory from `step` is our function under the user's name. It had this line in release 0.1, and hashes depend on it.
_FACTORY_LINE = 73
# Release 0.1 had these definitions in the quickstart. In a checkout, they count in the hash of a step that uses them.
_QUICKSTART, _MOVED_TO = "marin_assets.experiments.quickstart", "marin_assets.experiments._python_text"


@dataclass(frozen=True)
class Analysis:
    hash: str
    files: dict[str, str]
    """The text of all the project files that it takes to import the code."""
    roots: list[str]
    """The folders from which those are imported."""
    values: dict[str, str]
    """A short hash of each global's value, to tell the user which one differs."""


@dataclass
class _Source:
    """One file's top-level statements and imports, by the names that they bind."""

    text: str
    body: list[ast.stmt] = field(default_factory=list)
    statements: dict[str, list[ast.stmt]] = field(default_factory=dict)
    imports: dict[str, list[str]] = field(default_factory=dict)


def _imports(nodes: Iterable[ast.AST], package: str) -> Iterator[tuple[str, str]]:
    """Each imported name with the dotted name that it stands for."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top, top)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield alias.asname or alias.name, module if alias.name == "*" else f"{module}.{alias.name}"


@lru_cache(maxsize=256)
def _parse(content: bytes, package: str) -> _Source:
    source = _Source(importlib.util.decode_source(content))
    body = [statement for statement in ast.parse(content).body if not syntax.is_main_block(statement)]
    writes = {
        item.name: changes.written_globals(item) for item in body if isinstance(item, ast.FunctionDef | ast.ClassDef)
    }
    for statement in body:
        # `@register` and `setup()` change whatever those functions write to.
        indirect = set().union(*(writes.get(name, ()) for name in changes.called_names(statement)))
        for name in syntax.bound_names(statement) | changes.changed_names(statement) | indirect:
            source.statements.setdefault(name, []).append(statement)
        for name, origin in _imports(syntax.same_scope(statement), package):
            source.imports.setdefault(name, []).append(origin)
    source.body = body
    return source


class _Walker:
    def __init__(self, entry: str) -> None:
        self.entry = entry
        self.entry_file = os.path.abspath(find_file(entry) or "")
        self.parts: set[str] = set()
        self.files: dict[str, str] = {}
        self.values: dict[str, str] = {}
        self._is_project: dict[str, bool] = {}
        self._visited: set[tuple[str, str, bool]] = set()
        self._sources: dict[str, tuple[_Source, str]] = {}

    def is_project(self, module: str) -> bool:
        if module not in self._is_project:
            self._is_project[module] = self._belongs(module)
        return self._is_project[module]

    def _belongs(self, module: str) -> bool:
        if is_library_module(module):
            return False
        file = find_file(module) or ""
        same_package = module.partition(".")[0] == self.entry.partition(".")[0]
        return is_project_file(file) or (same_package and file.endswith(".py"))

    def _source(self, module: str) -> tuple[_Source, str]:
        """The module's source, and the package against which its relative imports resolve."""
        if module not in self._sources:
            file = os.path.abspath(find_file(module) or "")
            package = module if file.endswith("/__init__.py") else module.rpartition(".")[0]
            package = getattr(sys.modules.get(module), "__package__", package) or ""
            self._sources[module] = _parse(storage.read_bytes(file), package), package
            self.files[file] = self._sources[module][0].text
        return self._sources[module]

    def gather_imports(self) -> list[str]:
        """Read the project modules that the visited ones import, used or not, and return their import roots."""
        pending, roots = list(self._sources), set()
        for module in pending:
            source, package = self._source(module)
            file = os.path.abspath(find_file(module) or "")
            roots.add(str(pathlib.Path(file).parents[len(package.split(".")) if package else 0]))
            imports = ast.walk(ast.Module(source.body, []))
            names = [package, *(origin for _, origin in _imports(imports, package))]
            names += [alias.name for item in source.body if isinstance(item, ast.Import) for alias in item.names]
            for parts in (name.split(".") for name in names if name):
                prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
                pending += [name for name in prefixes if name not in pending and self.is_project(name)]
        return sorted(roots)

    def _add(self, module: str, name: str, *description: Any) -> None:
        is_entry = os.path.abspath(find_file(module) or "") == self.entry_file
        label = "" if is_entry else _QUICKSTART if module == _MOVED_TO else module
        self.parts.add(storage.hash_json([label, name, *description]))

    def visit(self, module: str, names: tuple[str, ...], imported: bool) -> None:
        """Cover `module.names[0]`. `imported` is false once the search has followed an import inside a function."""
        source, _ = self._source(module)
        name, attributes = names[0], names[1:]
        if module == _QUICKSTART and source.imports.get(name) == [f"{_MOVED_TO}.{name}"]:
            self.visit(_MOVED_TO, names, imported)
            return
        if (module, ".".join(names), imported) in self._visited:
            return
        self._visited.add((module, ".".join(names), imported))
        for origin in source.imports.get(name, ()):
            self._add(module, name, "import", origin)
            self._follow([*origin.split("."), *attributes], imported)
        if name not in source.imports and name not in source.statements:
            for origin in source.imports.get("*", ()):
                self._follow([*origin.split("."), *names], imported)
        statements = source.statements.get(name, [])
        if name in source.imports and not any(self._is_project_name(origin) for origin in source.imports[name]):
            # `os.chdir(...)` at the top of a script is not part of every function that uses `os`. A seed is.
            statements = [s for s in statements if name in syntax.bound_names(s) or "seed(" in ast.unparse(s)]
        if not statements:
            return
        self._add(module, name, "source", syntax.canonical(statements))
        if imported and name in vars(sys.modules.get(module, object)):
            value = describe_value(vars(sys.modules[module])[name], self)
            self._add(module, name, "value", value)
            self.values[name] = storage.hash_json([self.values.get(name), value])[:8]
        for statement in statements:
            self._visit_uses(module, statement, imported)

    def _visit_uses(self, module: str, statement: ast.stmt, imported: bool) -> None:
        source, package = self._source(module)
        inner_imports = list(_imports(ast.walk(statement), package))
        written = changes.written_globals(statement) if isinstance(statement, ast.FunctionDef | ast.ClassDef) else set()
        for used in sorted(syntax.free_names(statement)):
            # A cache that this function itself fills may hold anything by now, so only its source counts.
            first = source.statements.get(used[0], [])[:1]
            is_cache = used[0] in written and bool(first) and changes.is_constant_or_empty(first[0])
            self.visit(module, used, imported and not is_cache)
            for alias, origin in inner_imports:
                if alias == used[0]:
                    self._follow([*origin.split("."), *used[1:]], imported=False)

    def visit_code(self, code: Any) -> None:
        """Cover a function or class that turned up as a value. One without a name is found by its line."""
        module, name = code.__module__, code.__qualname__
        if not isinstance(module, str) or not self.is_project(module):
            return
        if getattr(sys.modules.get(module), name, None) is code:
            self.visit(module, (name,), imported=True)
            return
        line = code.__code__.co_firstlineno if inspect.isfunction(code) else 0
        if inspect.isfunction(code) and is_library_module(code.__globals__.get("__name__", "")):
            line = _FACTORY_LINE
        for statement in self._source(module)[0].body:
            start = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])
            contains_it = start <= line <= (statement.end_lineno or 0) or name.split(".")[0] in syntax.bound_names(
                statement
            )
            if contains_it and (module, f"line {start}", True) not in self._visited:
                self._visited.add((module, f"line {start}", True))
                self._add(module, "", "source", syntax.canonical(statement))
                self._visit_uses(module, statement, imported=True)

    def _is_project_name(self, dotted: str) -> bool:
        return self._split(dotted.split(".")) is not None

    def _split(self, path: list[str]) -> tuple[str, tuple[str, ...]] | None:
        """The longest project module that a dotted name starts with, and the rest of the name."""
        for length in range(len(path), 0, -1):
            if self.is_project(module := ".".join(path[:length])):
                return module, tuple(path[length:])
        return None

    def _follow(self, path: list[str], imported: bool) -> None:
        found = self._split(path)
        if found is None:
            return
        module, names = found
        if names and not names[0].startswith("__"):
            self.visit(module, names, imported)
            return
        # The module itself is passed around, so anything in it may be used.
        source, _ = self._source(module)
        for name in [*source.statements, *source.imports]:
            self.visit(module, (name,), imported)
        # `from .clean import clean` in a package hides the module behind a name of its own.
        package, _, last = module.rpartition(".")
        if package and self.is_project(package) and last in self._source(package)[0].imports:
            self.visit(package, (last,), imported)


def analyze(code: Any) -> Analysis:
    walker = _Walker(code.__module__)
    walker.visit(code.__module__, (code.__qualname__,), imported=True)
    roots = walker.gather_imports()
    return Analysis(storage.hash_json(sorted(walker.parts)), walker.files, roots, walker.values)
