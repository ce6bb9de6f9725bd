"""Configs as JSON, and back.

Whatever JSON lacks is an object with a `$` key: `$type` (a built-in config), `$code` (a user's function or class),
`$instance` (a user's dataclass), `$enum`, `$artifact`, `$tuple`, `$set`, `$dict` (one with unusual keys), `$path` and
`$float` (infinity and NaN). This is a stored format: fingerprints hash it.
"""

import dataclasses
import enum
import json
import math
import numbers
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from marin_assets.artifacts import user_code
from marin_assets.artifacts.graph.pointers import ArtifactPath, ArtifactRef, Pointer, as_path
from marin_assets.artifacts.user_code.modules import is_library_module
from marin_assets.errors import ConfigError, MarinError
from marin_assets.fields import from_numpy


def _is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(value) if field.init]


def _state(value: Any) -> dict[str, Any]:
    """All that a user's dataclass holds, with whatever its `__post_init__` worked out."""
    fields = (field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
    return {name: getattr(value, name) for name in [*fields, *sorted(getattr(value, "__dict__", ()))]}


def _restore(kind: Any, state: dict[str, Any]) -> Any:
    """Without `__init__`: a `__post_init__` that converts its fields must not run a second time."""
    value = object.__new__(kind)
    for name, item in state.items():
        object.__setattr__(value, name, item)
    return value


def snapshot(value: Any, where: str, replace: Callable[[Pointer], Any] = lambda pointer: pointer) -> Any:
    """A private copy of a user's argument, which later edits cannot reach. Refuses what cannot be stored."""

    def copy(item: Any, step: str = "") -> Any:
        return snapshot(item, where + step, replace)

    value = from_numpy(value)
    if isinstance(value, ArtifactRef | ArtifactPath):
        return replace(value)
    if isinstance(value, enum.Enum):
        user_code.check(type(value), where)
        return value
    if value is None or isinstance(value, bool | pathlib.PurePath):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(copy(item, f"[{index}]") for index, item in enumerate(value))
    if isinstance(value, Mapping):
        return {copy(key): copy(item, f"[{key!r}]") for key, item in value.items()}
    if _is_dataclass_instance(value):
        if not is_library_module(type(value).__module__):
            user_code.check(type(value), where)
            return _restore(type(value), {name: copy(item, f".{name}") for name, item in _state(value).items()})
        return type(value)(**{f.name: copy(getattr(value, f.name), f".{f.name}") for f in _fields(value)})
    if callable(value):
        user_code.check(value, where)
        return value
    raise ConfigError(
        f"{where} is a {type(value).__name__}, which cannot be stored in a recipe. Use numbers, strings, paths, "
        "lists, dicts, dataclasses, handles, or top-level functions and classes."
    )


def walk(value: Any) -> Iterator[Any]:
    """Every value inside a config, without going into other artifacts."""
    yield value
    if isinstance(value, Mapping):
        value = list(value.items())
    elif _is_dataclass_instance(value) and not isinstance(value, ArtifactRef):
        value = list(_state(value).values())
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from walk(item)


def references(config: Any) -> list[ArtifactRef]:
    return [value for value in walk(config) if isinstance(value, ArtifactRef)]


def code_in(config: Any) -> list[Any]:
    """The user's functions and classes that a config holds, or holds instances of."""
    found = [type(v) if _is_dataclass_instance(v) or isinstance(v, enum.Enum) else v for v in walk(config)]
    return [value for value in found if callable(value) and not is_library_module(value.__module__)]


def code_references(encoded: Any) -> list[dict[str, Any]]:
    """The `$code` entries of an encoded config that name a file of the user's."""
    if isinstance(encoded, dict) and "$code" in encoded and "file" in encoded:
        return [encoded]
    items = encoded.values() if isinstance(encoded, dict) else encoded if isinstance(encoded, list) else ()
    return [reference for item in items for reference in code_references(item)]


def encode(
    value: Any, *, canonical: bool, analyses: user_code.Analyses | None = None, as_released: bool = False
) -> Any:
    """The JSON form. The canonical one leaves out operational fields, defaults, and where code is kept.

    `as_released` gives code the hash that release 0.1 gave it.
    """
    analyses = user_code.Analyses() if analyses is None else analyses

    def inner(item: Any) -> Any:
        return encode(item, canonical=canonical, analyses=analyses, as_released=as_released)

    def in_order(items: Any, key: Callable[[Any], Any] = lambda item: item) -> list[Any]:
        return sorted(items, key=lambda item: _sort_key(key(item), analyses, as_released))

    if isinstance(value, enum.Enum):
        return {"$enum": inner(type(value)), "member": value.name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, ArtifactRef | ArtifactPath):
        path = as_path(value)
        return {"$artifact": str(path.artifact), **({"path": path.relative} if path.relative else {})}
    if isinstance(value, pathlib.PurePath):
        return {"$path": str(value)}
    if isinstance(value, list):
        return [inner(item) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": [inner(item) for item in value]}
    if isinstance(value, set | frozenset):
        return {"$set": [inner(item) for item in in_order(value)]}
    if isinstance(value, Mapping):
        items = in_order(value.items(), key=lambda item: item[0])
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: inner(item) for key, item in items}
        return {"$dict": [[inner(key), inner(item)] for key, item in items]}
    if _is_dataclass_instance(value):
        return _encode_dataclass(value, canonical, inner)
    return user_code.encode(value, analyses, with_location=not canonical, as_released=as_released)


def _sort_key(value: Any, analyses: user_code.Analyses, as_released: bool) -> tuple[int, Any]:
    if isinstance(value, int | float):
        return 0, value
    if isinstance(value, str):
        return 1, value
    return 2, json.dumps(encode(value, canonical=True, analyses=analyses, as_released=as_released), sort_keys=True)


def _encode_dataclass(value: Any, canonical: bool, inner: Callable[[Any], Any]) -> dict[str, Any]:
    if not is_library_module(type(value).__module__):
        return {"$instance": inner(type(value)), **{name: inner(item) for name, item in _state(value).items()}}
    encoded = {"$type": type(value).__name__}
    for field in _fields(value):
        if canonical and field.metadata.get("operational"):
            continue
        item = getattr(value, field.name)
        form = inner(item)
        # Built-in configs store every sequence as a tuple, so theirs need no tag.
        form = form["$tuple"] if isinstance(item, tuple) else form
        has_default = field.default is not dataclasses.MISSING
        if not (canonical and has_default and type(item) is type(field.default) and item == field.default):
            encoded[field.name] = form
    return encoded


def _unloaded(*arguments: Any, **keywords: Any) -> None:
    """Stands in for a record's code, which only its worker imports."""


def decode(encoded: Any, types: Mapping[str, type], *, with_code: bool = True) -> Any:
    """The reverse of `encode`, with references in the place of handles. Imports the user's code and checks its hash."""

    def inner(item: Any) -> Any:
        return decode(item, types, with_code=with_code)

    def fields() -> dict[str, Any]:
        return {key: inner(item) for key, item in encoded.items() if not key.startswith("$")}

    match encoded:
        case list():
            return [inner(item) for item in encoded]
        case {"$type": name}:
            if name not in types:
                raise MarinError(f"this release of marin-assets knows no {name}; upgrade it")
            return types[name](**fields())
        case {"$instance": _} | {"$code": _} | {"$enum": _} if not with_code:
            return _unloaded
        case {"$instance": code}:
            return _restore(inner(code), fields())
        case {"$code": _}:
            return user_code.load(encoded)
        case {"$enum": code, "member": member}:
            return inner(code)[member]
        case {"$artifact": label}:
            reference = ArtifactRef(*label.split("@"))
            return reference / encoded["path"] if "path" in encoded else reference
        case {"$tuple": items}:
            return tuple(inner(items))
        case {"$set": items}:
            return frozenset(inner(items))
        case {"$dict": items}:
            return dict(inner(items))
        case {"$path": path}:
            return pathlib.Path(path)
        case {"$float": text}:
            return float(text)
        case dict():
            return fields()
    return encoded
