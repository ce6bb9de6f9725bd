"""What a top-level statement does as its module is imported, through all the project functions that it calls."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from marin_assets.artifacts.user_code import actions, library_calls
from marin_assets.artifacts.user_code.actions import CALL, PARAMETER, Actions, Call, Chain, Function
from marin_assets.artifacts.user_code.module_source import CONSTRUCTORS, Statement
from marin_assets.artifacts.user_code.project import Global, Placed, Project

ANY_NAME = "*"
_OWN_NAMESPACE = re.compile(r"builtins\.(globals|vars|locals)\.\(\)|sys\.modules\.\[\]")


@dataclass
class Effects:
    writes: set[Global] = field(default_factory=set)
    reads: set[Global] = field(default_factory=set)
    ordered_reads: set[Global] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    traits: set[str] = field(default_factory=set)
    """See `library_calls`."""


def changed_by(project: Project, module: str, change: Chain, is_method: bool, depth: int = 0) -> Effects:
    """What it changes to assign to a chain, or to call the method that the chain ends in."""
    resolution, found = project.resolve(module, change), Effects()
    ends = [rest for name, rest in resolution.globals.items() if name.name not in project.source(name.module).origins]
    if is_method and ends and not any(ends):
        return found  # A function that happens to have a name such as `update`.
    found.writes |= {Global(each, ANY_NAME) for each in resolution.modules}
    for name, rest in resolution.globals.items():
        source = project.source(name.module)
        if name.name not in source.origins or not rest:
            found.writes.add(name)
        for binder in source.binders.get(name.name, ()) if rest and depth < 3 else ():
            value = getattr(binder.node, "value", None)
            if value is not None and actions.is_alias(original := actions.chain(value)):
                through = changed_by(project, name.module, (*original, *rest), is_method, depth + 1)
                found.writes |= through.writes
                found.traits |= through.traits
    for library in resolution.libraries:
        if _OWN_NAMESPACE.match(".".join(library)):
            found.writes.add(Global(module, ANY_NAME))
        elif library_calls.is_setting(library[:-1] if is_method else library, is_method):
            found.traits.add(library_calls.SETS_LIBRARY_STATE)
    return found


def changes_arguments(project: Project, module: str, call: Call) -> bool:
    names = project.resolve(module, call.function).globals
    binders = (binder.statement for name in names for binder in project.binders(name))
    changes = (change for binder in binders for change in binder.when_called.changes)
    return any(change[0] == PARAMETER and change[1] not in ("self", "cls") for change in changes)


class _Trace:
    def __init__(self, project: Project) -> None:
        self.project, self.effects = project, Effects()
        self._done: set[tuple[str, Function, int]] = set()
        self._classes: dict[Placed, None] = {}
        self._methods: dict[str, int] = {}
        self._variables: set[Global] = set()

    def run(self, start: Placed) -> Effects:
        self._do(start.module, start.statement.at_import)
        count = -1
        while count != (count := len(self._done) + len(self._classes) + len(self._methods)):
            for module, statement in list(self._classes):
                for method in statement.functions:
                    if (name := getattr(method, "name", "")) in self._methods:
                        self._enter(module, statement, method, self._methods[name])
        known = {getattr(method, "name", "") for _, statement in self._classes for method in statement.functions}
        self.effects.traits.update(*map(library_calls.traits_of_method, self._methods.keys() - known))
        return self.effects

    def _enter(self, module: str, statement: Statement, function: Function, depth: int) -> None:
        if (module, function, depth) not in self._done:
            self._done.add((module, function, depth))
            self._do(module, statement.calling(function, depth))

    def _change(self, module: str, change: Chain, is_method: bool = False) -> None:
        found = changed_by(self.project, module, change, is_method)
        self.effects.writes |= found.writes
        self.effects.traits |= found.traits

    def _do(self, module: str, done: Actions) -> None:
        self.effects.strings |= done.strings
        self.effects.traits |= {library_calls.UNORDERED} if done.makes_set else set()
        for change in done.changes:
            self._change(module, change, is_method=change in done.mutations)
        for read in done.reads:
            resolution = self.project.resolve(module, read)
            self.effects.reads.update(resolution.globals)
            self.effects.ordered_reads.update(resolution.globals if read in done.ordered_reads else ())
            for library in resolution.libraries:
                self.effects.traits |= library_calls.traits_of_read(library, read in done.ordered_reads)
        for call in done.calls:
            self._call(module, call)

    def _call(self, module: str, call: Call) -> None:
        resolution = self.project.resolve(module, call.function)
        self.effects.traits |= {library_calls.READS_FILE} if library_calls.opens_to_read(call) else set()
        for library in resolution.libraries:
            self.effects.traits |= library_calls.traits_of_call(library, call)
            if library == ("builtins", "exec"):
                self.effects.writes.add(Global(module, ANY_NAME))
        if (
            not resolution.globals
            and not resolution.libraries
            and len(call.function) > 1 + (call.function[0] == PARAMETER)
        ):
            self._methods.setdefault(call.function[-1], 0)
        for name, rest in resolution.globals.items():
            for binder in self.project.binders(name):
                if not binder.statement.is_import:
                    self._call_global(name, binder, rest, call)
        if changes_arguments(self.project, module, call):
            for argument in call.arguments:
                self._change(module, (*argument, actions.ITEM))

    def _call_global(self, name: Global, binder: Placed, rest: Chain, call: Call) -> None:
        module, statement = binder
        depth, methods = rest.count(CALL), [part for part in rest if part.isidentifier()]
        self._methods |= {method: max(depth, self._methods.get(method, 0)) for method in methods[-1:]}
        if self._is_step(binder):
            self.effects.traits.add(library_calls.MAKES_HANDLES)
        elif isinstance(statement.node, ast.ClassDef):
            self._meet_classes(binder)
            is_hook = methods == ["__init_subclass__"]
            self._methods |= dict.fromkeys(CONSTRUCTORS if not is_hook or self._has_metaclass() else (), 0)
            is_hooked = is_hook and (self._has_metaclass() or self._defines("__init_subclass__"))
            self.effects.writes |= {name} if is_hooked or (methods and call.is_for_effect) else set()
        elif functions := [each for each in statement.functions if getattr(each, "name", "") == name.name]:
            self.effects.writes |= {name} if methods and call.is_for_effect else set()
            for function in functions:
                self._enter(module, statement, function, depth)
        elif name.name not in self.project.source(module).origins:
            self._call_variable(name, binder, rest, call)

    def _call_variable(self, name: Global, binder: Placed, rest: Chain, call: Call) -> None:
        """An instance, a closure or a partial: it may run and change whatever it was made from."""
        if call.is_for_effect:
            self._change(name.module, (name.name, *rest, *[CALL] * (not rest)), is_method=True)
        if name in self._variables:
            return
        self._variables.add(name)
        self._meet_classes(binder)
        if rest and rest[0] != CALL:
            return
        self._methods.setdefault("__call__", 0)
        for function in binder.statement.functions:
            self._enter(*binder, function, 1)
        for part, part_binder in self._parts(binder):
            if self._is_step(part_binder) or isinstance(part_binder.statement.node, ast.ClassDef):
                continue
            for function in part_binder.statement.functions[:1]:
                self._enter(*part_binder, function, 2)
            if call.is_for_effect and not part_binder.statement.is_definition and not part_binder.statement.is_import:
                self.effects.writes.add(part)

    def _parts(self, binder: Placed) -> Iterator[tuple[Global, Placed]]:
        for read in binder.statement.at_import.reads:
            for name in self.project.resolve(binder.module, read).globals:
                yield from ((name, each) for each in self.project.binders(name))

    def _meet_classes(self, binder: Placed) -> None:
        """Note the classes whose methods an object may have."""
        if isinstance(binder.statement.node, ast.ClassDef):
            self._classes[binder] = None
        for _, part in self._parts(binder):
            if isinstance(part.statement.node, ast.ClassDef) and part not in self._classes:
                self._meet_classes(part)

    def _defines(self, method: str) -> bool:
        return any(
            getattr(each, "name", "") == method for _, statement in self._classes for each in statement.functions
        )

    def _has_metaclass(self) -> bool:
        bases = (actions.chain(base) for _, each in self._classes for base in getattr(each.node, "bases", ()))
        return any(read[-1] in ("type", "ABCMeta") for read in bases)

    def _is_step(self, binder: Placed) -> bool:
        """Calling a step makes a handle, and does not run its body."""
        calls = () if isinstance(binder.statement.node, ast.ClassDef) else binder.statement.at_import.calls
        libraries = (each for call in calls for each in self.project.resolve(binder.module, call.function).libraries)
        return any(each[0] == "marin_assets" and "step" in each for each in libraries)


@dataclass
class ModuleEffects:
    """Those of a module's statements, up to the one at which a worker stops importing it."""

    of: dict[Statement, Effects] = field(default_factory=dict)
    writers: dict[Global, list[Statement]] = field(default_factory=dict)
    readers: dict[Global, list[Statement]] = field(default_factory=dict)
    settings: list[Statement] = field(default_factory=list)
    """The statements that set the state of a library."""


def trace(project: Project, statement: Placed) -> Effects:
    return _Trace(project).run(statement)


def trace_module(project: Project, module: str) -> ModuleEffects:
    found, has_runner = ModuleEffects(), False
    for statement in project.source(module).statements:
        effects = found.of[statement] = trace(project, Placed(module, statement))
        for name in effects.writes:
            found.writers.setdefault(name, []).append(statement)
        for name in () if library_calls.MAKES_HANDLES in effects.traits else effects.reads:
            found.readers.setdefault(name, []).append(statement)
        if library_calls.SETS_LIBRARY_STATE in effects.traits:
            found.settings.append(statement)
        has_runner |= library_calls.MAKES_RUNNER in effects.traits
        calls = (call.function for call in statement.at_import.calls)
        starts_run = any(call[-1] == "run" and not _is_library(project, module, call[:-1]) for call in calls)
        if has_runner and starts_run and isinstance(statement.node, ast.Expr | ast.Assign):
            break
    return found


def _is_library(project: Project, module: str, chain: Chain) -> bool:
    return not chain or any(each[0] != "marin_assets" for each in project.resolve(module, chain).libraries)
