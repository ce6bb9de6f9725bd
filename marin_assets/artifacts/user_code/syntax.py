"""Python syntax trees: a form that ignores layout and is the same on every supported Python, and the names they use.

Stored hashes of every release depend on what these functions return.
"""

import ast
from collections.abc import Iterator
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_IGNORED_FIELDS = {"ctx", "kind", "type_comment"}


def canonical(node: Any) -> Any:
    """A tree as JSON. Empty fields are left out, because each Python adds some."""
    if isinstance(node, list):
        return [canonical(item) for item in node]
    if isinstance(node, ast.Constant):
        return constant(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", _string_parts(node)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
        fields["body"] = node.body[1:]
    return [type(node).__name__, {name: canonical(value) for name, value in fields.items() if value not in (None, [])}]


def constant(value: Any) -> list[Any]:
    if isinstance(value, complex):
        return ["complex", value.real.hex(), value.imag.hex()]
    if isinstance(value, float | bytes):
        return [type(value).__name__, value.hex()]
    if type(value) is int:
        return ["int", hex(value)]
    return [type(value).__name__, None if value is Ellipsis else value]


def _string_parts(node: ast.JoinedStr) -> list[Any]:
    """Python 3.12 splits the literal text of an f-string differently, and leaves empty pieces in it."""
    parts: list[Any] = [""]
    for value in node.values:
        if isinstance(value, ast.Constant):
            parts[-1] += value.value
        else:
            parts += [canonical(value), ""]
    return parts


def same_scope(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all below it, short of the insides of functions, classes and comprehensions."""
    yield node
    if not isinstance(node, (*_DEFINITIONS, *_COMPREHENSIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from same_scope(child)


def bound_names(statement: ast.AST) -> set[str]:
    """The names that a statement assigns or defines, imports aside."""
    names = set()
    for node in same_scope(statement):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
    return names


def free_names(node: ast.AST) -> set[tuple[str, ...]]:
    """The outer names that a node reads, each with the attributes taken from it: `a.b.c` gives `("a", "b", "c")`."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        return {(node.id, *attributes)} if isinstance(node.ctx, ast.Load) else set()
    inside: list[ast.AST] = []
    local: set[str] = set()
    if isinstance(node, (*_FUNCTIONS, ast.Lambda)):
        inside = list(node.body) if isinstance(node.body, list) else [node.body]
        local = {item.arg for item in same_scope(node.args) if isinstance(item, ast.arg)}
        local = local.union(*map(bound_names, inside))
        # `try: import x` with `except ImportError: x = None` still uses the module.
        imports = (item for item in ast.walk(node) if isinstance(item, ast.Import | ast.ImportFrom))
        local -= {(alias.asname or alias.name).partition(".")[0] for item in imports for alias in item.names}
        local -= {name for item in ast.walk(node) if isinstance(item, ast.Global) for name in item.names}
    elif isinstance(node, _COMPREHENSIONS):
        inside = list(ast.iter_child_nodes(node))
        local = local.union(*(bound_names(generator.target) for generator in node.generators))
    names = free_names(node.generators[0].iter) if isinstance(node, _COMPREHENSIONS) else set()
    for child in ast.iter_child_nodes(node):
        names |= {name for name in free_names(child) if not (name[0] in local and child in inside)}
    return names


def is_main_block(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(
            test=ast.Compare(left=ast.Name("__name__"), ops=[ast.Eq()], comparators=[ast.Constant("__main__")])
        ):
            return not statement.orelse
    return False
