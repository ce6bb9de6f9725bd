"""The hash of a user's function or class: the syntax of all that it can reach, and the values of the globals in that.

A worker imports the code again and checks the hash. Some parts may differ there without harm, such as a cache that a
script has filled. Those count in the hash, and are left out of what the worker checks.
"""

import ast
import dataclasses
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.user_code import effects, library_calls
from marin_assets.artifacts.user_code.code_values import CodeDescriber
from marin_assets.artifacts.user_code.effects import Effects, ModuleEffects
from marin_assets.artifacts.user_code.environment import Environment
from marin_assets.artifacts.user_code.module_source import parse
from marin_assets.artifacts.user_code.project import Global, Placed, Project
from marin_assets.artifacts.user_code.reach import Aliases, Reach, Route, changed_when_run
from marin_assets.artifacts.user_code.values import Description, Rules

VERSION = 2
_READS_DOCSTRINGS = {"__doc__", "getdoc", "getsource"}


@dataclass(frozen=True)
class Analysis:
    hash: str
    checked: str
    """The hash of the parts that must be the same in a worker."""
    files: dict[str, str]
    """The text of all the project files that it takes to import the code."""
    roots: list[str]
    """The folders from which those are imported."""
    values: dict[str, str]
    """A short hash of each global's value, to tell the user which one differs."""


class Hasher:
    """Hashes the functions and classes of one module. It keeps what it has read, so it is good for one moment only."""

    def __init__(self, module: str) -> None:
        self.project = Project(module)
        self.environment = Environment(self.project.entry_file)
        self.traced: dict[str, ModuleEffects] = {}
        self._effects: dict[Placed, Effects] = {}
        self._changed: dict[str, set[Global]] = {}
        self._descriptions: dict[tuple[int, Rules, bool], tuple[Any, Description]] = {}

    def analyze(self, name: str) -> Analysis:
        return _Walk(self).run(name)

    def effects(self, placed: Placed) -> Effects:
        if placed not in self._effects:
            traced = self.traced[placed.module].of.get(placed.statement) if placed.module in self.traced else None
            self._effects[placed] = traced or effects.trace(self.project, placed)
        return self._effects[placed]

    def changed_by_functions(self, module: str) -> set[Global]:
        if module not in self._changed:
            statements = (Placed(module, each) for each in self.project.source(module).statements)
            self._changed[module] = set().union(*(changed_when_run(self.project, each) for each in statements))
        return self._changed[module]

    def describe(self, value: Any, rules: Rules, is_exposed: bool, attributes: set[str]) -> Description:
        if (key := (id(value), rules, is_exposed)) in self._descriptions:
            return self._descriptions[key][1]
        found = CodeDescriber(self.project, self.environment, rules, is_exposed, attributes).run(value)
        if not found.depends_on_attributes:
            self._descriptions[key] = value, found
        return found


class _Walk:
    def __init__(self, hasher: Hasher) -> None:
        self.hasher, self.project = hasher, hasher.project
        self.reach = Reach(self.project, hasher.traced)
        self.checked: set[str] = set()
        self.unchecked: set[str] = set()
        self.unhashable: set[Global] = set()
        self.values: dict[str, set[str]] = {}
        self.files: dict[str, str] = {}

    def run(self, name: str) -> Analysis:
        self.reach.add_chain(self.project.entry, (name,), Route.DIRECT)
        done: dict[Aliases, Route] = {}
        while True:
            self.reach.complete()
            if not (new := {key: route for key, route in self.reach.globals.items() if done.get(key) != route}):
                break
            done |= new
            # What the values lead to is added afterwards, so that their order is of no account.
            found = [(each, route) for aliases, route in new.items() for each in self._add_global(aliases, route)]
            for description, route in sorted(found, key=lambda each: each[0].digest):
                self._follow(description, route)
        self._add_sources()
        files, roots = self.project.needed_by(self.reach.modules)
        checked = storage.hash_json([VERSION, name, sorted(self.checked)])
        values = {key: storage.hash_json(sorted(digests))[:8] for key, digests in sorted(self.values.items())}
        return Analysis(
            storage.hash_json([checked, sorted(self.unchecked)]), checked, files | self.files, roots, values
        )

    def _part(self, name: Global, *description: Any) -> str:
        return storage.hash_json([self.project.label(name.module), name.name, *description])

    def _add_sources(self) -> None:
        label = self.project.label
        for name in {name for aliases in self.reach.globals for name in aliases}:
            writers = self.reach.writers(name)
            forms = [[label(module), None if each.is_import else each.digest] for module, each in writers]
            if writers:
                self.checked.add(self._part(name, self.project.source(name.module).origins.get(name.name), forms))
        for name in self.unhashable & self.reach.read_when_run:
            self.unchecked.add(self._part(name, "module", self.project.source(name.module).digest))
        reads_docstrings = not _READS_DOCSTRINGS.isdisjoint(self.reach.attributes)
        for module, statement in self.reach.statements:
            self.checked.add(
                storage.hash_json([label(module), statement.digest, reads_docstrings and statement.docstrings])
            )
        settings = [
            Placed(module, each) for module in self.reach.modules for each in self.reach.effects(module).settings
        ]
        self.checked.add(storage.hash_json([statement.digest for _, statement in settings]))
        self._add_inputs(settings)

    def _history(self, statements: Iterable[Placed]) -> Effects:
        """What went into the values that these statements make, through other globals too."""
        history, pending = Effects(), [(each, True) for each in statements]
        seen = set(pending)
        for placed, shows_order in pending:
            traced = self.hasher.effects(placed)
            history.traits |= traced.traits - (set() if shows_order else {library_calls.UNORDERED})
            history.strings |= traced.strings
            for name in traced.reads:
                earlier = {(each, shows_order and name in traced.ordered_reads) for each in self._makers(name)}
                pending += earlier - seen
                seen |= earlier
        return history

    def _makers(self, name: Global) -> list[Placed]:
        writers = (Placed(m, each) for m in self.reach.modules for each in self.reach.effects(m).writers.get(name, ()))
        return [*self.project.binders(name), *writers]

    def _add_inputs(self, statements: list[Placed]) -> None:
        """In the place of a value that there is no hash of: the variables and arguments from which it was made."""
        history = self._history(statements)
        if library_calls.READS_ENVIRONMENT in history.traits:
            variables = self.hasher.environment.variables(history.strings - self._variables_set())
            self.unchecked.update(storage.hash_json(["variable", *each]) for each in variables.items())
        if library_calls.READS_ARGUMENTS in history.traits and self.project.entry == "__main__":
            self.unchecked.add(storage.hash_json(list(map(self.hasher.environment.portable, sys.argv[1:]))))

    def _variables_set(self) -> set[str]:
        """Those that a module imported later sets. They are in the environment only once the code has run."""
        later = (self.reach.effects(module) for module in self.reach.modules if module not in self.reach.imported)
        setters = (each for traced in later for each in traced.settings if "environ" in each.attributes)
        return {word for each in setters for word in each.assigned_keys}

    def _add_global(self, aliases: Aliases, route: Route) -> list[Description]:
        makers = [each for name in aliases for each in self._makers(name)]
        if any(name.name == "__getattr__" for name in aliases):
            self._add_lookups(makers)
        values = self._values(aliases, makers)
        if not values or any(module not in self.reach.imported for module, _ in makers):
            self._add_inputs([each for name in aliases for each in self.reach.writers(name)])
        traits = self._history(makers).traits if values else set()
        is_volatile = library_calls.VOLATILE in traits
        is_state = self._is_state(aliases, makers, route)
        is_unordered = library_calls.UNORDERED in traits
        reads_outside = any(library_calls.READS_OUTSIDE in self.hasher.effects(each).traits for each in makers)
        descriptions = []
        for name, value in values.items():
            rules = Rules(name.module, False, False, is_volatile, is_unordered)
            is_left_out = is_state or (is_volatile and route < Route.DIRECT and not callable(value))
            firm = Description(has_state=True) if is_left_out else self._describe(value, rules, route)
            (self.checked if route > Route.AT_IMPORT else self.unchecked).add(self._part(name, firm.digest))
            self.values.setdefault(name.name, set()).update([firm.digest] if route > Route.AT_IMPORT else [])
            whole = firm
            if (firm.has_libraries or (firm.has_state and reads_outside)) and not (is_left_out and is_volatile):
                rules = dataclasses.replace(rules, with_state=reads_outside, with_libraries=True)
                whole = self._describe(value, rules, Route.AT_IMPORT if is_state else route)
                self.unchecked.add(self._part(name, whole.digest))
            if whole.has_unhashable and any(not each.is_import for _, each in self.project.binders(name)):
                self.unhashable.add(name)
            if firm.has_state or firm.has_unhashable:
                self.reach.widened.add(name)
            if firm.has_state or firm.has_unhashable or firm.has_libraries or is_unordered:
                self._add_inputs(makers)
            descriptions.append(firm)
        return descriptions

    def _describe(self, value: Any, rules: Rules, route: Route) -> Description:
        return self.hasher.describe(value, rules, route == Route.DIRECT, self.reach.attributes)

    def _values(self, aliases: Aliases, makers: list[Placed]) -> dict[Global, Any]:
        """The value of each name that importing its module gives it. A library's own objects are known by name."""
        values = {}
        is_made_here = any(not each.is_import and (each.binds or not each.imports) for _, each in makers)
        for name in aliases:
            source, namespace = self.project.source(name.module), getattr(sys.modules.get(name.module), "__dict__", {})
            if name.module not in self.reach.imported or name.name not in namespace:
                continue
            is_bound = name.name in source.binders or (is_made_here and "*" in source.binders)
            is_written = name.name not in source.set_in_main and bool(self.reach.writers(name))
            is_library = not is_made_here and (name.name in source.origins or "*" in source.origins)
            is_module = isinstance(namespace[name.name], type(sys)) and name.name in source.origins
            is_automatic = name.name.startswith("__") and not is_bound
            if name.name == "__doc__" or ((is_bound or is_written) and not (is_library or is_module or is_automatic)):
                values[name] = namespace[name.name]
        return values

    def _is_state(self, aliases: Aliases, makers: list[Placed], route: Route) -> bool:
        """Whether its value depends on what has run since the import."""
        if any(module not in self.reach.imported for module, _ in makers):
            return True
        if route == Route.AT_IMPORT:
            is_set_in_main = any(name.name in self.project.source(name.module).set_in_main for name in aliases)
            changed = (self.hasher.changed_by_functions(module) for module in self.reach.modules)
            return is_set_in_main or any(not each.isdisjoint(aliases) for each in changed)
        return not self.reach.changed_when_run.isdisjoint(aliases)

    def _add_lookups(self, functions: list[Placed]) -> None:
        """A module's `__getattr__` stands in for its globals, but may be costly, so it is not called."""
        for module, statement in functions:
            call = ast.copy_location(ast.Expr(ast.Call(ast.Name("__getattr__", ast.Load()), [], [])), statement.node)
            self._add_inputs([Placed(module, type(statement)(call, statement.package))])

    def _follow(self, description: Description, route: Route) -> None:
        modules = {module for module, _ in description.names | description.statements} | description.modules
        for module in sorted(modules):
            self.reach.load(module, is_imported=True)
        for name in sorted(description.names):
            self.reach.add_chain(name.module, (name.name,), route)
        for placed in sorted(description.statements, key=lambda each: (each.module, each.statement.node.lineno)):
            self.reach.add_statement(placed, route)
        for module in sorted(description.modules):
            self.reach.add_module(self.project.own_name(module), min(route, Route.INNER_IMPORT))
        for file in description.files:
            source = parse(storage.read_bytes(file), "")
            self.checked.add(source.digest)
            self.files[file] = source.text
