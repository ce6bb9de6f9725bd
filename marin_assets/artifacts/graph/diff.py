"""Encoded configs as flat, readable fields, and the differences between two."""

import json
from typing import Any

from marin_assets.redaction import redact

_MAX_VALUE_LENGTH = 100


def flatten(encoded: Any) -> dict[str, str]:
    """Map dotted field names to values as text. The empty name gives the config's own type."""
    values = _flatten(encoded, "")
    return {name: str(v) if isinstance(v, _Name) else json.dumps(v, ensure_ascii=False) for name, v in values.items()}


def flatten_values(encoded: Any) -> dict[str, Any]:
    """Map dotted field names to plain values."""
    return {name: str(v) if isinstance(v, _Name) else v for name, v in _flatten(encoded, "").items() if name}


class _Name(str):
    """The name of a type, a function or an artifact, which is shown without quotes."""


def _flatten(encoded: Any, path: str) -> dict[str, Any]:
    def under(name: object) -> str:
        return f"{path}.{name}" if path else str(name)

    parts: list[tuple[str, Any]]
    match encoded:
        case {"$code": name}:
            return {path: _Name(f"{name} (code {encoded['hash'][:12]})" if "hash" in encoded else name)}
        case {"$artifact": label}:
            return {path: _Name(f"{label}/{encoded['path']}" if "path" in encoded else label)}
        case {"$type": name}:
            parts = [(path, _Name(name)), *((under(key), item) for key, item in encoded.items() if key != "$type")]
        case {"$tuple": items} | {"$set": items}:
            return _flatten(items, path)
        case {"$dict": items}:
            parts = [(f"{path}[{', '.join(flatten(key).values())}]", item) for key, item in items]
        case dict() if encoded:
            parts = [(path if key.startswith("$") else under(key), item) for key, item in encoded.items()]
        case [item] if isinstance(item, dict):
            return _flatten(item, path)
        case list() if any(isinstance(item, dict) for item in encoded):
            parts = [(f"{path}[{index}]", item) for index, item in enumerate(encoded)]
        case _:
            return {path: encoded}
    return {name: value for part, item in parts for name, value in _flatten(item, part).items()}


def field_changes(old: Any, new: Any, old_full: Any, new_full: Any) -> list[str]:
    """What differs between two canonical recipes. The full configs supply the values of fields at their default."""
    before, after = flatten(old), flatten(new)
    old_values, new_values = flatten(old_full), flatten(new_full)
    if before.get("") != after.get(""):
        return [f"the kind of step: {before.get('')} -> {after.get('')}"]
    changes = [
        f"{name}: {_short(old_values.get(name, '(absent)'))} -> {_short(new_values.get(name, '(absent)'))}"
        for name in dict.fromkeys([*before, *after])
        if before.get(name) != after.get(name)
    ]
    return changes or ["the type of an argument, or a value that the record hides as a secret"]


def _short(text: str) -> str:
    text, half = redact(text), _MAX_VALUE_LENGTH // 2
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:half]}...{text[-half:]}"
