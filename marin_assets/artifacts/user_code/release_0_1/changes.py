"""Which globals a statement changes, as release 0.1 judged it."""

import ast

from marin_assets.artifacts.user_code.syntax import free_names, same_scope

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CONTAINERS = ("dict", "list", "set", "defaultdict", "OrderedDict", "Counter")


def changed_names(statement: ast.AST) -> set[str]:
    """The names whose objects a statement may change in place: `x[k] = v`, `x.a = v`, a bare `x.f()` or `f(x)`."""
    targets: list[ast.expr] = []
    for node in same_scope(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            call = node.value
            targets += [call.func] if isinstance(call.func, ast.Attribute) else []
            only_reads = isinstance(call.func, ast.Name) and call.func.id == "print"
            targets += [] if only_reads else [*call.args, *(keyword.value for keyword in call.keywords)]
        elif isinstance(node, _DEFINITIONS):
            calls = [item.func if isinstance(item, ast.Call) else item for item in node.decorator_list]
            targets += [call for call in calls if isinstance(call, ast.Attribute)]
    names = set()
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
    return names


def written_globals(definition: ast.AST) -> set[str]:
    """The globals that a function, or a class's methods, assign or change in place when they run."""
    declared = {name for node in ast.walk(definition) if isinstance(node, ast.Global) for name in node.names}
    inner = (node for node in ast.walk(definition) if isinstance(node, ast.stmt) and node is not definition)
    return declared | (set().union(*map(changed_names, inner)) & {name[0] for name in free_names(definition)})


def called_names(statement: ast.AST) -> set[str]:
    """The plain names that a top-level statement calls as it runs, as decorators too."""
    called: list[ast.expr] = []
    for node in same_scope(statement):
        called += [node] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
    functions = (item.func if isinstance(item, ast.Call) else item for item in called)
    return {function.id for function in functions if isinstance(function, ast.Name)}


def is_constant_or_empty(statement: ast.stmt) -> bool:
    """Whether an assignment gives a value that cannot depend on the environment: a literal, or a new container."""
    value = getattr(statement, "value", None)
    if isinstance(value, ast.Call):
        is_container = ast.unparse(value.func).rpartition(".")[2] in _CONTAINERS
        return is_container and not value.keywords and all(isinstance(argument, ast.Name) for argument in value.args)
    return value is not None and not any(isinstance(node, ast.Name) for node in ast.walk(value))
