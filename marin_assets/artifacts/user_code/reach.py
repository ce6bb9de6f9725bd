"""Following names through the source: the statements and the globals that a function or class can reach."""

import ast
import enum

from marin_assets.artifacts.user_code import effects
from marin_assets.artifacts.user_code.actions import ABSOLUTE, ITEM, Chain
from marin_assets.artifacts.user_code.effects import ANY_NAME, Effects, ModuleEffects
from marin_assets.artifacts.user_code.project import Global, Placed, Project

_REFLECTION = {"globals", "eval", "exec"}
_IMPORTERS = {"import_module", "__import__", "resolve_name", "run_module", "locate"}

Aliases = tuple[Global, ...]
"""The names that one object has on its way through imports."""


class Route(enum.IntEnum):
    AT_IMPORT = 0
    """Through code that only runs while modules are imported."""
    INNER_IMPORT = 1
    """Through an import inside a function, or by reflection."""
    DIRECT = 2


class Reach:
    def __init__(self, project: Project, traced: dict[str, ModuleEffects]) -> None:
        self.project, self._traced = project, traced
        self.imported = set(project.loaded_with(project.entry))
        """The modules that any process has once it has the code. Only their globals have a value to go by."""
        self.modules: dict[str, None] = {}
        """Those, and the ones that the code imports as it runs, in order."""
        self.globals: dict[Aliases, Route] = {}
        self.statements: dict[Placed, Route] = {}
        self.widened: set[Global] = set()
        """Globals without a full value, for which every statement counts that so much as reads them."""
        self.read_when_run: set[Global] = set()
        """The others only went into the making of these."""
        self.changed_when_run: set[Global] = set()
        self.attributes: set[str] = set()
        self._writers: dict[tuple[Global, bool, int], list[Placed]] = {}
        self._made_before: dict[tuple[Placed, bool, int], set[tuple[Placed, bool]]] = {}
        self._pending: list[tuple[Placed, Route]] = []
        self.load(project.entry)

    def effects(self, module: str) -> ModuleEffects:
        if module not in self._traced:
            self._traced[module] = effects.trace_module(self.project, module)
        return self._traced[module]

    def effects_of(self, placed: Placed) -> Effects:
        return self.effects(placed.module).of.get(placed.statement) or effects.trace(self.project, placed)

    def makers(self, name: Global) -> list[Placed]:
        """The statements that bind a global or change it."""
        writers = (
            Placed(module, each) for module in self.modules for each in self.effects(module).writers.get(name, ())
        )
        return [*self.project.binders(name), *writers]

    def made_before(self, placed: Placed, shows_order: bool) -> set[tuple[Placed, bool]]:
        """The makers of what a statement reads, each with whether the order of a set from it would show."""
        if (key := (placed, shows_order, len(self.modules))) not in self._made_before:
            traced = self.effects_of(placed)
            self._made_before[key] = {
                (each, shows_order and name in traced.ordered_reads)
                for name in traced.reads
                for each in self.makers(name)
            }
        return self._made_before[key]

    def load(self, module: str, is_imported: bool = False) -> None:
        for each in self.project.loaded_with(module):
            self.imported |= {each} if is_imported else set()
            if each not in self.modules:
                self.modules[each] = None
                for statement in self.effects(each).settings:
                    self.add_statement(Placed(each, statement), Route.AT_IMPORT)

    def writers(self, name: Global) -> list[Placed]:
        """The statements that give a global its value, in the order in which they run."""
        if (key := (name, name in self.widened, len(self.modules))) not in self._writers:
            self._writers[key] = self._find_writers(name)
        return self._writers[key]

    def _find_writers(self, name: Global) -> list[Placed]:
        source, found = self.project.source(name.module), []
        for module in self.modules:
            traced = self.effects(module)
            own = {*traced.writers.get(name, ()), *traced.writers.get(Global(name.module, ANY_NAME), ())}
            own.update(traced.readers.get(name, ()) if name in self.widened else ())
            if module == name.module:
                own.update(source.binders.get(name.name, ()))
                stars = source.origins.get("*", ()) if own else ()
                if any(self.project.offers(star, name.name) for star in stars):
                    own.update(source.binders["*"])  # It matters which of them comes last.
            found += [
                Placed(module, each) for each in sorted(own, key=lambda each: (each.node.lineno, each.node.col_offset))
            ]
        return found

    def add_chain(self, module: str, chain: Chain, route: Route, is_read_when_run: bool = True) -> None:
        resolution = self.project.resolve(module, chain)
        self.read_when_run.update(resolution.globals if is_read_when_run else ())
        self.attributes.update(chain[1:])
        for name in resolution.globals:
            self.load(name.module)
        aliases = tuple(resolution.globals)
        if aliases and self.globals.get(aliases, -1) < route:
            self.globals[aliases] = route
        for whole in resolution.modules:
            self.add_module(whole, route)

    def add_module(self, module: str, route: Route, seen: frozenset[str] = frozenset()) -> None:
        """The module itself is passed around, so anything in it may be used."""
        self.load(module)
        source, traced = self.project.source(module), self.effects(module).of
        for name, binders in source.binders.items():
            if name != "*" and any(binder in traced for binder in binders):
                resolution = self.project.resolve(module, (name,))
                aliases = tuple(resolution.globals)
                self.read_when_run.update(aliases)
                self.globals[aliases] = max(route, self.globals.get(aliases, route))
                for inner in set(resolution.modules) - seen - {module}:
                    self.add_module(inner, route, seen | {module})
        for star in {".".join(origin) for origin in source.origins.get("*", ())} - seen - {module}:
            if self.project.file(star):
                self.add_module(self.project.own_name(star), route, seen | {module})

    def add_statement(self, placed: Placed, route: Route) -> None:
        if self.statements.get(placed, -1) < route and not placed.statement.is_import:
            self.statements[placed] = route
            self._pending.append((placed, route))

    def complete(self) -> None:
        """Add all that follows from what has been added."""
        before = None
        while before != (before := (dict(self.globals), len(self.modules), len(self.widened), len(self.statements))):
            for aliases, route in list(self.globals.items()):
                for name in aliases:
                    self._add_writers(name, route, aliases[-1].module not in self.imported)
            while self._pending:
                self._follow(*self._pending.pop())
            if "__subclasses__" in self.attributes:
                self._add_subclasses()

    def _add_writers(self, name: Global, route: Route, is_unloaded: bool) -> None:
        binders = self.project.binders(name)
        is_fixed = all(each.is_definition or each.is_import for _, each in binders) or (
            len(binders) == 1 and binders[0].statement.is_constant
        )
        if is_unloaded and not is_fixed:
            self.widened.add(name)
        for placed in self.writers(name):
            self.add_statement(placed, route)
            if name in self.widened and not placed.statement.is_definition:
                # `alias = table`, and then `alias.append(1)`.
                for bound in placed.statement.binds - self._temporaries(placed):
                    self.add_chain(placed.module, (bound,), Route.AT_IMPORT, is_read_when_run=False)

    def _add_subclasses(self) -> None:
        reached = {name for aliases in self.globals for name in aliases}
        for module in list(self.modules):
            for statement, traced in self.effects(module).of.items():
                if isinstance(statement.node, ast.ClassDef) and traced.reads & reached:
                    self.add_chain(module, (statement.node.name,), Route.INNER_IMPORT)

    def _follow(self, placed: Placed, route: Route) -> None:
        module, statement = placed
        self.attributes |= statement.attributes | statement.strings  # A string may be for `getattr`.
        late = min(route, Route.INNER_IMPORT)
        for _, _, name in statement.inner_imports:
            for each in self.project.modules_in(name):
                self.load(each)
        called = {call.function for call in statement.at_import.calls} - statement.when_called.reads
        temporaries = self._temporaries(placed)
        for chain in (chain for chain in statement.uses if chain[0] not in temporaries):
            onward = Route.AT_IMPORT if chain in called and len(chain) == 1 else route
            self.add_chain(module, chain, onward, chain[0] in statement.read_when_called)
            for alias, origin, _ in statement.inner_imports:
                if alias == chain[0]:
                    self.add_chain(module, (ABSOLUTE, *origin, *chain[1:]), late)
        self._follow_reflection(placed, late)
        if route > Route.AT_IMPORT:
            self.changed_when_run |= changed_when_run(self.project, placed)

    def _temporaries(self, placed: Placed) -> set[str]:
        """What a loop or a `with` leaves behind, such as a closed file or the last item of a set."""
        module, statement = placed
        binders = self.project.source(module).binders
        own = {name for name in statement.binds if len(binders[name]) == 1} if statement.loop_variables else set()
        return (own | statement.loop_variables) - statement.read_when_called

    def _follow_reflection(self, placed: Placed, route: Route) -> None:
        module, statement = placed
        calls = [*statement.at_import.calls, *statement.when_called.calls]
        reads_modules = any(chain[-2:] == ("sys", "modules") for chain in statement.uses)
        if reads_modules or any(len(call.function) == 1 and call.function[0] in _REFLECTION for call in calls):
            self.add_module(module, Route.AT_IMPORT)
        if reads_modules or any(call.function[-1] in _IMPORTERS for call in calls):
            # The name may be put together from any of the words in the file.
            words = set().union(*(each.strings for each in self.project.source(module).statements))
            for name in sorted(self._modules_named(words, statement.package)):
                self.add_module(self.project.own_name(name), route)

    def _modules_named(self, words: set[str], package: str) -> set[str]:
        found = set()
        for word in (word.partition(":")[0].partition("{")[0].partition("%")[0] for word in words):
            name = (package + word if word.startswith(".") else word).removesuffix(".")
            if all(part.isidentifier() for part in name.split(".")):
                found.update(self.project.modules_in(tuple(name.split(".")))[-1:])
                found.update(self.project.submodules(name) if word.endswith(".") else ())
        return found


def changed_when_run(project: Project, placed: Placed) -> set[Global]:
    """The globals that the functions of a statement change."""
    module, actions = placed.module, placed.statement.when_called
    changes = [(change, change in actions.mutations) for change in actions.changes]
    for call in actions.calls:
        if effects.changes_arguments(project, module, call):
            changes += [((*argument, ITEM), False) for argument in call.arguments]
    return set().union(*(effects.changed_by(project, module, *change).writes for change in changes))
