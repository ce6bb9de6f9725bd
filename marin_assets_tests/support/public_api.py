"""The public API as data, for tests that must hold for all of it."""

import importlib
import importlib.util
import inspect
import typing

import marin_assets
from marin_assets_tests.support.project import CHECKOUT


def public_names():
    """Without aliases."""
    names = {name: getattr(marin_assets, name) for name in marin_assets.__all__}
    return {name: value for name, value in names.items() if getattr(value, "__name__", name) == name}


def layer_names():
    if importlib.util.find_spec("marin_assets.layers") is None:
        return {}
    layers = importlib.import_module("marin_assets.layers")
    return {f"layers.{name}": getattr(layers, name) for name in layers.__all__}


def public_callables():
    """Every function and class, and each method that the reference names."""
    reference = "".join(page.read_text() for page in CHECKOUT.glob("docs/reference/*.md"))
    found = {name: value for name, value in public_names().items() if callable(value)}
    for owner, kind in list(found.items()):
        members = vars(kind) if inspect.isclass(kind) else ()
        found |= {f"{owner}.{name}": getattr(kind, name) for name in members if f"\n{owner}.{name}(" in reference}
    return found


def parameters(function):
    """With the keys of `**options: Unpack[...]` in its place, if it has such."""
    if inspect.isclass(function) and not inspect.isfunction(function.__init__):
        return {}
    found = {}
    for name, each in inspect.signature(function).parameters.items():
        options = next(filter(typing.is_typeddict, typing.get_args(each.annotation)), None)
        if each.kind is each.VAR_KEYWORD and options:
            kinds = options.__annotations__.items()
            found |= {key: inspect.Parameter(key, each.KEYWORD_ONLY, default=None, annotation=t) for key, t in kinds}
        elif name != "self":
            found[name] = each
    return found


def keywords(function):
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [name for name, each in parameters(function).items() if each.kind in kinds]
