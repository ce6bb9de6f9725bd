"""What a piece of syntax does when it runs: what it calls, changes and reads. Names are not looked up yet."""

import ast
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from marin_assets.artifacts.user_code import syntax

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Chain = tuple[str, ...]
"""A name and what is taken from it: `a.b(1)[2].c` is `("a", "b", "()", "[]", "c")`."""

CALL, ITEM = "()", "[]"
ABSOLUTE, PARAMETER, LOCAL = "<import>", "<parameter>", "<local>"
"""How a chain starts that does not start with a global: with a module's full name, or inside the function."""

_MUTATORS = {"add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert", "move_to_end", "pop"}
_MUTATORS |= {"popitem", "popleft", "put", "remove", "reverse", "rotate", "setdefault", "sort", "subtract", "update"}
_MUTATORS |= {"write", "fill", "__setitem__", "__setattr__"}
_CHANGE_ARGUMENT = {"setattr", "delattr", "next", "heappush", "heappop", "heapify", "insort", "shuffle", "__setattr__"}
_GETTERS = ("get", "current", "setdefault", "import_module", "globals", "vars")
_ORDER_FREE = {"sorted", "len", "min", "max", "any", "all"}


@dataclass(frozen=True)
class Call:
    function: Chain
    arguments: tuple[Chain, ...]
    is_for_effect: bool
    """Its result is thrown away, or it is a decorator."""
    is_decorator: bool = False
    strings: tuple[str, ...] = ()
    """Those of its arguments that are written out."""


@dataclass
class Actions:
    calls: list[Call] = field(default_factory=list)
    stores: set[Chain] = field(default_factory=set)
    """What it assigns, apart from plain variables of its own scope."""
    mutations: set[Chain] = field(default_factory=set)
    """The objects that it changes through a method such as `append`, with the method's name."""
    reads: set[Chain] = field(default_factory=set)
    ordered_reads: set[Chain] = field(default_factory=set)
    """Those of the reads in which the order of a set would show."""
    makes_set: bool = False
    strings: set[str] = field(default_factory=set)

    @property
    def changes(self) -> set[Chain]:
        return self.stores | self.mutations


def chain(node: ast.AST) -> Chain:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(value, name):
            return (*chain(value), name)
        case ast.Call(function):
            return (*chain(function), CALL)
        case ast.Subscript(value):
            return (*chain(value), ITEM)
    return (LOCAL,)


def is_alias(value: Chain) -> bool:
    """Whether an expression gives an object that exists already, as `jax.config` and `decimal.getcontext()` do."""
    return value[0] != LOCAL and all(
        value[index - 1].startswith(_GETTERS) for index, part in enumerate(value) if part == CALL
    )


def imports(nodes: Iterable[ast.AST], package: str) -> Iterator[tuple[str, Chain, Chain]]:
    """Each name that is imported, what it stands for, and the longest name that may be a module to load."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                full = tuple(alias.name.split("."))
                yield (alias.asname, full, full) if alias.asname else (full[0], full[:1], full)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            module = tuple(importlib.util.resolve_name("." * node.level + (node.module or ""), package).split("."))
            for alias in node.names:
                full = module if alias.name == "*" else (*module, alias.name)
                yield alias.asname or alias.name, full, full


def body_of(function: Function) -> Sequence[ast.AST]:
    return function.body if isinstance(function.body, list) else [function.body]


def executed(node: ast.AST, depth: int = 0) -> Iterator[ast.AST]:
    """A node and what runs with it. That takes in the bodies of `depth` levels of the functions that it defines."""
    yield node
    if isinstance(node, Function):
        outside = [*getattr(node, "decorator_list", ()), *node.args.defaults, *filter(None, node.args.kw_defaults)]
        children = [(child, depth) for child in outside] + [(child, depth - 1) for child in body_of(node) if depth]
    else:
        annotation = getattr(node, "annotation", None)
        children = [(child, depth) for child in ast.iter_child_nodes(node) if child is not annotation]
    for child, child_depth in children:
        yield from executed(child, child_depth)


def of_statement(statement: ast.stmt, package: str, depth: int = 0) -> Actions:
    """What a top-level statement does."""
    return _collect(list(executed(statement, depth)), package, is_top_level=True)


def of_call(function: Function, package: str, depth: int = 0) -> Actions:
    """What calling a function does."""
    nodes = [function.args, *(node for child in body_of(function) for node in executed(child, depth))]
    return _collect(nodes, package, is_top_level=False)


def _inner_names(nodes: list[ast.AST], package: str, is_top_level: bool) -> dict[str, Chain]:
    """What each name stands for that is not a global."""
    names: dict[str, Chain] = {}
    for node in nodes:
        if isinstance(node, ast.comprehension):
            names |= dict.fromkeys(syntax.bound_names(node.target), (LOCAL,))
        elif isinstance(node, ast.stmt) and not is_top_level:
            names |= dict.fromkeys(syntax.bound_names(node), (LOCAL,))
    for node in nodes:
        arguments = node.args if isinstance(node, Function) and not is_top_level else node
        if isinstance(arguments, ast.arguments):
            names |= {each.arg: (PARAMETER, each.arg) for each in ast.walk(arguments) if isinstance(each, ast.arg)}
    if is_top_level:
        return names
    names |= {name: (ABSOLUTE, *origin) for name, origin, _ in imports(nodes, package)}
    for node in nodes:
        match node:
            case ast.Global(declared) | ast.Nonlocal(declared):
                names |= {name: (name,) for name in declared}
            case ast.Assign([ast.Name(name)], value) | ast.For(ast.Name(name), value) if names.get(name) == (LOCAL,):
                if is_alias(found := chain(value)):
                    names[name] = (*names.get(found[0], found[:1]), *found[1:], *[ITEM] * isinstance(node, ast.For))
    return names


def _order_free(nodes: list[ast.AST]) -> set[ast.AST]:
    """The nodes whose value may be a set without its order having an effect."""
    parts: list[ast.expr] = []
    for node in nodes:
        match node:
            case ast.Call(ast.Name(name), arguments, []) if name in _ORDER_FREE:
                parts += arguments
            case ast.Compare():
                parts.append(node)
    return {inner for part in parts for inner in ast.walk(part)}


def _collect(nodes: list[ast.AST], package: str, is_top_level: bool) -> Actions:
    names, actions, order_free = _inner_names(nodes, package, is_top_level), Actions(), _order_free(nodes)
    discarded = {node.value for node in nodes if isinstance(node, ast.Expr)}
    partial = {node.value for node in nodes if isinstance(node, ast.Attribute)}

    def full(node: ast.AST) -> Chain:
        first, *rest = chain(node)
        return (*names.get(first, (first,)), *rest)

    for node in nodes:
        for decorator in getattr(node, "decorator_list", ()):
            actions.calls.append(Call(full(decorator), ((LOCAL,),), True, is_decorator=True))
        match node:
            case ast.Call(function, positional, keywords):
                given = [*positional, *(keyword.value for keyword in keywords)]
                strings = tuple(a.value for a in given if isinstance(a, ast.Constant) and isinstance(a.value, str))
                call = Call(full(function), tuple(map(full, given)), node in discarded, strings=strings)
                actions.calls.append(call)
                if call.function[-1] in _CHANGE_ARGUMENT and call.arguments:
                    attribute = getattr(positional[1], "value", None) if len(positional) > 1 else None
                    actions.stores.add((*call.arguments[0], attribute if isinstance(attribute, str) else ITEM))
                elif call.function[-1] in _MUTATORS and len(call.function) > 1:
                    actions.mutations.add(call.function)
                actions.makes_set |= call.function in (("set",), ("frozenset",)) and node not in order_free
            case ast.ClassDef(bases=bases, keywords=keywords):
                parents = [*bases, *(keyword.value for keyword in keywords if keyword.arg == "metaclass")]
                hooks = [(*full(parent), "__init_subclass__") for parent in parents]
                actions.calls += [Call(hook, (), False) for hook in hooks]
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                actions.stores.add(full(node))
            case ast.AugAssign(ast.Name(name) as target) if names.get(name) != (PARAMETER, name):
                actions.stores.add(full(target))
            case ast.Name(name, ast.Store() | ast.Del()) if names.get(name) == (name,):
                actions.stores.add((name,))
            case ast.Name(ctx=ast.Load()) | ast.Attribute() if node not in partial:
                actions.reads.add(full(node))
                actions.ordered_reads |= set() if node in order_free else {full(node)}
            case ast.Set() | ast.SetComp() | ast.BinOp(ast.Call(ast.Attribute(attr="keys" | "items"))):
                actions.makes_set |= node not in order_free
            case ast.Constant(str(text)):
                actions.strings.add(text)
    return actions
