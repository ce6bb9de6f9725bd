"""The hash of a user's function or class: the syntax of all that it can reach, and the values of the globals in that.

A worker imports the code again and checks the hash. Some parts may differ there without harm, such as a cache that a
script has filled. Those count in the hash, and are left out of what the worker checks.
"""

import dataclasses
import sys
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.user_code import inputs, library_calls
from marin_assets.artifacts.user_code.code_values import CodeDescriber
from marin_assets.artifacts.user_code.effects import ModuleEffects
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
        self._changed: dict[str, set[Global]] = {}
        self._descriptions: dict[tuple[int, Rules, bool], tuple[Any, Description]] = {}

    def analyze(self, name: str) -> Analysis:
        return _Walk(self).run(name)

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
        reach, label = self.reach, self.project.label
        for name in {name for aliases in reach.globals for name in aliases}:
            if forms := [[label(module), each.is_import or each.digest] for module, each in reach.writers(name)]:
                self.checked.add(self._part(name, self.project.source(name.module).origins.get(name.name), forms))
        for name in self.unhashable & reach.read_when_run:
            self.unchecked.add(self._part(name, "module", self.project.source(name.module).digest))
        with_docstrings = not _READS_DOCSTRINGS.isdisjoint(reach.attributes)
        for module, each in reach.statements:
            self.checked.add(storage.hash_json([label(module), each.digest, with_docstrings and each.docstrings]))
        settings = [Placed(module, each) for module in reach.modules for each in reach.effects(module).settings]
        self.checked.add(storage.hash_json([statement.digest for _, statement in settings]))
        self._add_inputs(settings, with_files=True)

    def _add_inputs(self, statements: list[Placed], with_files: bool) -> None:
        arguments = self.reach, self.hasher.environment, statements
        found = [*inputs.variables(*arguments), *(inputs.files(*arguments) if with_files else ())]
        self.unchecked.update(map(storage.hash_json, found))

    def _add_global(self, aliases: Aliases, route: Route) -> list[Description]:
        makers = [each for name in aliases for each in self.reach.makers(name)]
        if any(name.name == "__getattr__" for name in aliases):
            self._add_inputs(list(map(inputs.lookup_call, makers)), with_files=True)
        values = self._values(aliases, makers)
        if not values or any(module not in self.reach.imported for module, _ in makers):
            # What a module that is imported later makes or changes is there in one process and not in the next.
            self._add_inputs([each for name in aliases for each in self.reach.writers(name)], with_files=True)
            self.reach.widened.update(values)
            return []
        is_state = self._is_state(aliases, route)
        return [self._add_value(name, value, makers, route, is_state) for name, value in values.items()]

    def _add_value(self, name: Global, value: Any, makers: list[Placed], route: Route, is_state: bool) -> Description:
        """Returns the description of what is firm in it: all but state, order and libraries' objects."""
        traits = inputs.history(self.reach, makers).traits
        rules = Rules(name.module, library_calls.VOLATILE in traits, library_calls.UNORDERED in traits)
        is_left_out = is_state or (rules.is_volatile and route < Route.DIRECT and not callable(value))
        whole = firm = Description(has_state=True) if is_left_out else self._describe(value, rules, route)
        if route == Route.AT_IMPORT:
            self.unchecked.add(self._part(name, firm.digest))
        else:
            self.checked.add(self._part(name, firm.digest))
            self.values.setdefault(name.name, set()).add(firm.digest)
        # How state starts is known from the source and the environment, unless more than those went into it.
        with_state = any(library_calls.READS_OUTSIDE in self.reach.effects_of(each).traits for each in makers)
        has_more = firm.has_libraries or (firm.has_order and not rules.is_unordered) or (firm.has_state and with_state)
        if has_more and not (is_left_out and rules.is_volatile):
            wider = dataclasses.replace(rules, with_state=with_state, with_libraries=True)
            whole = self._describe(value, wider, Route.AT_IMPORT if is_state else route)
            self.unchecked.add(self._part(name, whole.digest))
        if whole.has_unhashable and any(not each.is_import for _, each in self.project.binders(name)):
            self.unhashable.add(name)
        if firm.has_state or firm.has_unhashable:
            self.reach.widened.add(name)
        is_missing_parts = whole.has_unhashable or firm.has_libraries or firm.is_partial
        is_missing_parts |= (firm.has_state and rules.is_volatile) or (firm.has_order and rules.is_unordered)
        if is_missing_parts or firm.has_state or firm.has_unhashable or rules.is_unordered:
            self._add_inputs(makers, with_files=is_missing_parts)
        return firm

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

    def _is_state(self, aliases: Aliases, route: Route) -> bool:
        """Whether its value depends on what has run since the import."""
        if route == Route.AT_IMPORT:
            is_set_in_main = any(name.name in self.project.source(name.module).set_in_main for name in aliases)
            changed = (self.hasher.changed_by_functions(module) for module in self.reach.modules)
            return is_set_in_main or any(not each.isdisjoint(aliases) for each in changed)
        return not self.reach.changed_when_run.isdisjoint(aliases)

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
