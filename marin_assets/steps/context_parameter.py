"""Telling whether a function asks for a `StepContext`."""

import ast
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from marin_assets.errors import ConfigError
from marin_assets.steps.context import StepContext

_PACKAGE = "marin_assets"


def takes_context(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    parameter = parameters.get("context")
    if parameter is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return False
    if not _means_context(_resolved(parameter.annotation, inspect.unwrap(function))):
        return False
    if parameter.kind is parameter.POSITIONAL_ONLY or next(iter(parameters)) == "context":
        raise ConfigError(
            f"{function.__name__} must take the output folder first, and its context by keyword: "
            f"def {function.__name__}(output, *, context: StepContext, ...)"
        )
    return True


def _means_context(annotation: Any) -> bool:
    if type(annotation).__name__ == "TypeAliasType":  # From `type Context = StepContext`.
        return _means_context(annotation.__value__)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return all(each is types.NoneType or _means_context(each) for each in typing.get_args(annotation))
    return annotation is StepContext


def _resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    """Only this one is evaluated: the other parameters' may name types that exist only for a type checker."""
    holder, names = types.SimpleNamespace(__annotations__={"context": annotation}), getattr(function, "__globals__", {})
    try:
        try:
            return typing.get_type_hints(holder, names, {})["context"]
        except NameError:
            return typing.get_type_hints(holder, _imported_from_us(function) | names, {})["context"]
    except Exception:  # An annotation may be any text.
        return None


@functools.cache
def _imported_from_us(function: Callable[..., Any]) -> dict[str, Any]:
    """What the imports in the function's file would give, even those under `if TYPE_CHECKING:`."""
    names: dict[str, Any] = {}
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[function.__module__]))):
        if isinstance(node, ast.ImportFrom) and node.module == _PACKAGE:
            names |= {each.asname or "StepContext": StepContext for each in node.names if each.name == "StepContext"}
        elif isinstance(node, ast.Import):
            names |= {each.asname or _PACKAGE: sys.modules[_PACKAGE] for each in node.names if each.name == _PACKAGE}
    return names
