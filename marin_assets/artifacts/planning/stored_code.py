"""The user's code that a record holds: saying whose it is, and putting it where it can be imported."""

import copy
import os
from collections.abc import Iterator
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.store.record import Record
from marin_assets.redaction import redact


def _names(encoded: Any) -> Iterator[str]:
    if isinstance(encoded, dict) and "$code" in encoded:
        yield f"{encoded['$code']} ({encoded['file']})" if "file" in encoded else str(encoded["$code"])
    elif isinstance(encoded, dict | list):
        for item in encoded.values() if isinstance(encoded, dict) else encoded:
            yield from _names(item)


def announcement(record: Record, config: Any) -> str | None:
    """What to say before `config`, a part of the record's, is decoded with its code. None if it names none."""
    if not (names := list(dict.fromkeys(_names(config)))):
        return None
    owner = f"{record.provenance['user']} stored with {record.name}@{record.version}"
    return f"Running code that {owner}: {', '.join(names)}"


def is_unedited(record: Record) -> bool:
    """Whether each file of the record's code is still in its place, with the same text."""

    def is_same(path: str, text: str) -> bool:
        with open(path, encoding="utf-8", errors="replace") as file:
            return redact(file.read()) == redact(text)

    return all(os.path.isfile(path) and is_same(path, text) for path, text in record.provenance["code"].items())


def write_code(record: Record, config: Any, folder: str) -> Any:
    """Write the record's code below `folder`, and return a copy of `config` that points there."""
    for path, text in record.provenance["code"].items():
        storage.write_bytes(_moved(path, folder), text.encode())
    for code in codec.code_references(config := copy.deepcopy(config)):
        code.update(file=_moved(code["file"], folder), roots=[_moved(root, folder) for root in code["roots"]])
    return config


def _moved(path: str, folder: str) -> str:
    """Below `folder`, whatever the path, and no longer taken for an installed library."""
    return folder + os.path.normpath("/" + path).replace("//", "/").replace("/site-packages/", "/packages/")
