"""One file, parsed: its top-level statements, and the names that they bind. It depends on the file's text alone."""

import ast
import importlib.util
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType

from marin_assets import storage
from marin_assets.artifacts.user_code import actions, syntax
from marin_assets.artifacts.user_code.actions import Actions, Chain, Function

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
ANY_DEPTH = 100
_DOTTED_NAME = r"[^\W\d]\w*(?:\.\w+)*"


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    package: str
    _calls: dict[tuple[Function, int], Actions] = field(default_factory=dict)
    _digests: dict[Function, str] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        return storage.hash_json(syntax.canonical(self.node))

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.node))

    @cached_property
    def binds(self) -> set[str]:
        own = list(syntax.same_scope(self.node))
        captures = [getattr(n, "name", None) or getattr(n, "rest", None) for n in own if isinstance(n, ast.pattern)]
        walruses = [node.target.id for node in actions.executed(self.node) if isinstance(node, ast.NamedExpr)]
        return syntax.bound_names(self.node) | set(filter(None, captures)) | set(walruses)

    @cached_property
    def uses(self) -> list[Chain]:
        """The globals that it or its functions read."""
        increased = {actions.chain(node.target)[:1] for node in self.nodes if isinstance(node, ast.AugAssign)}
        assigned = {change for change in self.at_import.stores | self.when_called.stores if len(change) == 1}
        return sorted(syntax.free_names(self.node) | (increased & assigned) | self._quoted_names())

    def _quoted_names(self) -> set[Chain]:
        """Those that a library looks up: a field's type in quotes, and `@LIMIT` in a query of pandas."""
        types = (part for node in self.nodes if isinstance(node, ast.AnnAssign) for part in ast.walk(node.annotation))
        texts = [part.value for part in types if isinstance(part, ast.Constant) and isinstance(part.value, str)]
        names = [name for name in re.findall(_DOTTED_NAME, " ".join(texts)) if not name.islower()]  # Not "batch seq".
        if not self.attributes.isdisjoint(("query", "eval")):
            names += re.findall(f"@({_DOTTED_NAME})", " ".join(self.strings))
        return {tuple(name.split(".")) for name in names}

    @cached_property
    def read_when_called(self) -> set[str]:
        inside = (node for function in self.functions for part in actions.body_of(function) for node in ast.walk(part))
        return {node.id for node in inside if isinstance(node, ast.Name)}

    @cached_property
    def loop_variables(self) -> set[str]:
        """Those of `for` and of `with`."""
        targets = (getattr(n, "optional_vars", None) or getattr(n, "target", None) for n in self._loops())
        return set().union(*(syntax.bound_names(target) for target in targets if target))

    def _loops(self) -> list[ast.AST]:
        return [node for node in syntax.same_scope(self.node) if isinstance(node, ast.For | ast.withitem)]

    @cached_property
    def imports(self) -> list[tuple[str, Chain, Chain]]:
        return list(actions.imports(self.nodes, self.package))

    @cached_property
    def inner_imports(self) -> list[tuple[str, Chain, Chain]]:
        own = set(syntax.same_scope(self.node))
        return list(actions.imports((node for node in self.nodes if node not in own), self.package))

    @cached_property
    def attributes(self) -> set[str]:
        return {node.attr for node in self.nodes if isinstance(node, ast.Attribute)}

    @cached_property
    def strings(self) -> set[str]:
        constants = (node.value for node in self.nodes if isinstance(node, ast.Constant))
        return {value for value in constants if isinstance(value, str)} - set(self.docstrings)

    @cached_property
    def assigned_keys(self) -> set[str]:
        """The `key` of each `x["key"] = ...` and `x.setdefault("key", ...)`."""
        keys = set()
        for node in self.nodes:
            match node:
                case ast.Subscript(_, ast.Constant(str(key)), ast.Store()):
                    keys.add(key)
                case ast.Call(ast.Attribute(attr="setdefault"), [ast.Constant(str(key)), *_]):
                    keys.add(key)
        return keys

    @cached_property
    def docstrings(self) -> list[str]:
        found = (ast.get_docstring(node, clean=False) for node in self.nodes if isinstance(node, Definition))
        return [text for text in found if text is not None]

    @cached_property
    def functions(self) -> list[Function]:
        return [node for node in self.nodes if isinstance(node, Function)]

    @cached_property
    def at_import(self) -> Actions:
        return actions.of_statement(self.node, self.package)

    @cached_property
    def when_called(self) -> Actions:
        """All that the functions and methods in it may do."""
        outermost = [node for node in actions.executed(self.node) if isinstance(node, Function)]
        each = [self.calling(function, ANY_DEPTH) for function in outermost]
        return Actions(
            calls=[call for one in each for call in one.calls],
            stores=set().union(*(one.stores for one in each)),
            mutations=set().union(*(one.mutations for one in each)),
            reads=set().union(*(one.reads for one in each)),
        )

    def digest_of(self, function: Function) -> str:
        if function not in self._digests:
            self._digests[function] = storage.hash_json(syntax.canonical(function))
        return self._digests[function]

    def calling(self, function: Function, depth: int = 0) -> Actions:
        if (function, depth) not in self._calls:
            self._calls[function, depth] = actions.of_call(function, self.package, depth)
        return self._calls[function, depth]

    @cached_property
    def changed_variables(self) -> set[str]:
        """The parameters and closure variables that its functions change."""
        changes = (change for function in self.functions for change in self.calling(function).changes)
        return {change[1] if change[0] == actions.PARAMETER else change[0] for change in changes}

    @cached_property
    def changed_attributes(self) -> dict[str, set[str]]:
        """The attributes that its functions change, each with the names of those functions."""
        found: dict[str, set[str]] = {}
        for function in self.functions:
            name = getattr(function, "name", "__call__")
            for change in self.calling(function).changes:
                for attribute in change[2 if change[0] == actions.PARAMETER else 1 :]:
                    found.setdefault(attribute, set()).add(name)
        return found

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, Definition)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.node, ast.Assign | ast.AnnAssign) and isinstance(self.node.value, ast.Constant)


@dataclass(eq=False)
class ModuleSource:
    text: str
    statements: list[Statement] = field(default_factory=list)
    """Without the `if __name__ == "__main__"` block, which no worker runs."""
    binders: dict[str, list[Statement]] = field(default_factory=dict)
    origins: dict[str, list[Chain]] = field(default_factory=dict)
    """What each imported name stands for. Under `*` are the modules that are imported whole."""
    loads: list[Chain] = field(default_factory=list)
    """What importing it imports, in order."""
    set_in_main: set[str] = field(default_factory=set)

    @cached_property
    def digest(self) -> str:
        return storage.hash_json([statement.digest for statement in self.statements if not _is_text(statement.node)])

    @cached_property
    def _functions(self) -> dict[str, list[tuple[Statement, Function]]]:
        found: dict[str, list[tuple[Statement, Function]]] = {}
        for statement in self.statements:
            for function in statement.functions:
                found.setdefault(getattr(function, "name", "<lambda>"), []).append((statement, function))
        return found

    def locate(self, code: CodeType) -> tuple[Statement, Function] | None:
        """The syntax of a function. Its place in the file is asked last, as an edit since the import moves it."""
        found = self._functions.get(code.co_name, [])
        outermost = code.co_qualname.partition(".")[0]
        found = [each for each in found if outermost in each[0].binds] or found
        if len(found) > 1:
            found = [each for each in found if _first_line(each[1]) == code.co_firstlineno]
        if len(found) > 1:
            found = [each for each in found if _contains(each[1], code)]
        return found[-1] if found else None


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _first_line(function: Function) -> int:
    return min(node.lineno for node in [function, *getattr(function, "decorator_list", ())])


def _contains(function: Function, code: CodeType) -> bool:
    body = actions.body_of(function)[0]
    start, end = (
        (getattr(body, "lineno", 0), getattr(body, "col_offset", 0)),
        (function.end_lineno, function.end_col_offset),
    )
    places = [(line, column) for line, _, column, end_column in code.co_positions() if column or end_column]
    return all(start <= place < end for place in places)


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.If) and actions.chain(node.test)[-1] == "TYPE_CHECKING":
        return (inner for child in node.orelse for inner in _run_at_import(child))
    return syntax.same_scope(node)


@lru_cache(maxsize=1024)
def parse(content: bytes, package: str) -> ModuleSource:
    source = ModuleSource(importlib.util.decode_source(content))
    for node in ast.parse(content).body:
        statement = Statement(node, package)
        if isinstance(node, ast.If) and syntax.is_main_block(ast.If(node.test, [], [])):
            main = Statement(ast.If(node.test, node.body, []), package)
            source.set_in_main |= main.binds | {name for name, _, _ in main.imports}
            for other in node.orelse:
                _add(source, Statement(other, package))
        else:
            _add(source, statement)
    return source


def _add(source: ModuleSource, statement: Statement) -> None:
    source.statements.append(statement)
    imported = list(actions.imports(syntax.same_scope(statement.node), statement.package))
    for name, origin, _ in imported:
        source.origins.setdefault(name, []).append(origin)
    for name in statement.binds | {name for name, _, _ in imported}:
        source.binders.setdefault(name, []).append(statement)
    source.loads += [module for _, _, module in actions.imports(_run_at_import(statement.node), statement.package)]
