"""What the readers of all formats yield, and finding the text in it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from marin_assets.errors import MarinError
from marin_assets.redaction import redacted_start

MAX_DOCUMENT_CHARACTERS = 64 << 20

_JSON_TYPES = {
    bool: "a boolean",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "an object",
    str: "a string",
}


class Unreadable(NamedTuple):
    """A broken record, in a file whose later records can still be read."""

    cause: str
    content: str


Record = tuple[int, dict[str, Any] | Unreadable]
"""With the number of its line or row."""
Records = Iterator[Record]


class RecordError(MarinError):
    """What is wrong with one record. The caller adds its file and line."""


def shown_cause(cause: str) -> str:
    """Some of the JSON parser's messages end in "at". Artifacts store causes, so mending those would change digests."""
    return cause.replace(" at at column ", " at column ")


def too_long_message() -> str:
    return f"longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. Split it up."


def describe_type(value: object) -> str:
    return "null" if value is None else _JSON_TYPES.get(type(value), f"of type {type(value).__name__}")


def describe_fields(fields: Iterable[str]) -> str:
    return ", ".join(repr(redacted_start(name, 60)) for name in itertools.islice(fields, 30)) or "none"


def check_text(text: str) -> str:
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise RecordError(too_long_message())
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        if 0xDC80 <= code <= 0xDCFF:
            raise RecordError(
                f"not valid UTF-8 (byte 0x{code & 0xFF:02x} at column {error.start + 1}). "
                "If the file has another encoding, name it, as in encoding='cp1252'."
            ) from None
        raise RecordError(f"not valid UTF-8 (lone surrogate U+{code:04X} at column {error.start + 1}).") from None
    return text


def _advice(value: object, key: str) -> str:
    if not isinstance(value, dict) or not value:
        return ""
    if all(str(name).isdecimal() for name in value):
        return " If pandas wrote this file, save it with orient='records'."
    return f" Name a field inside it, as in '{key}.{next(iter(value))}'."


def as_text(value: object, key: str) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise RecordError(f"the field {key!r} is {describe_type(value)}, not text.{_advice(value, key)}")
    return check_text(value)


def find_name(names: Iterable[str], key: str) -> str | None:
    """The name that is `key`, or else the one that differs from it only in case and in spaces around it."""
    similar = [name for name in names if name.strip().casefold() == key.casefold()]
    if similar.count(key) == 1:
        return key
    if len(similar) > 1:
        raise RecordError(f"several fields could be {key!r}: {describe_fields(similar)}.")
    return similar[0] if similar else None


def find_top_name(names: Iterable[str], key: str) -> str:
    """The field of a record that holds `key`, which may be a path such as `page.text`."""
    names = list(names)
    if (name := find_name(names, key) or find_name(names, key.partition(".")[0])) is None:
        raise RecordError(f"no field {key!r}. Its fields are {describe_fields(names)}; choose one with text_key=.")
    return name


def take_text(record: dict[str, Any], key: str) -> str:
    """Remove the text from a record, and return it. A record without any stays as it is."""
    holder: Any = record
    name: Any = key if key in record else find_top_name(record, key)
    for part in key.split(".")[1:] if "." not in name else ():
        holder = holder[name]
        if isinstance(holder, list) and part.removeprefix("-").isdecimal() and -len(holder) <= int(part) < len(holder):
            name = int(part)
        elif not isinstance(holder, dict):
            raise RecordError(f"no field {key!r}: {name!r} is {describe_type(holder)} without {part!r}.")
        elif (inner := find_name(holder, part)) is None:
            raise RecordError(f"no field {key!r}: {name!r} has the fields {describe_fields(holder)}.")
        else:
            name = inner
    text = as_text(holder[name], key)
    del holder[name]
    return text
