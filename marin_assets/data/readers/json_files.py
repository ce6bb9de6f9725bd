"""JSON: an object on each line, an array, or objects that run over several lines. None is ever loaded whole."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from marin_assets.data.formats import extension_of
from marin_assets.data.readers import records
from marin_assets.data.readers.decoding import nonblank_lines, peek_text, read_blocks
from marin_assets.data.readers.records import RecordError, Records, Unreadable, describe_type
from marin_assets.data.reading import Reading
from marin_assets.errors import MarinError

_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPERS = ("data", "rows", "records", "items", "documents", "examples", "results", "entries", "train")
_DECODER = json.JSONDecoder()
# The longest token that a block's end can cut into something invalid is a pair of escaped surrogates.
_CUT_CHARACTERS = 16


def is_json_lines(start: str, path: str) -> bool:
    first, line_end, _ = start.lstrip().partition("\n")
    opens = first.rstrip().endswith(("{", "[", ",")) if extension_of(path) == ".json" else first.rstrip() == "{"
    return not first.startswith("[") and not (opens and line_end)


def read_json(file: IO[bytes], path: str, reading: Reading) -> Records:
    start, blocks = peek_text(read_blocks(file, path, reading.encoding))
    found = json_lines(blocks) if is_json_lines(start, path) else _values(_Cursor(blocks, path), reading.text_key)
    return _unwrapped(found, reading) if extension_of(path) == ".json" else found


def _parse(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):  # The slower parser also takes NaN, and says better what is wrong.
        return _DECODER.decode(line)


def json_lines(blocks: Iterator[str]) -> Records:
    for number, line in nonblank_lines(blocks):
        if len(line) > records.MAX_DOCUMENT_CHARACTERS:
            yield number, Unreadable(records.too_long_message(), line)
            continue
        try:
            record = _parse(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            yield number, Unreadable(f"not valid JSON ({cause}). Each line must be one whole JSON object.", line)
            continue
        if not isinstance(record, dict):
            record = Unreadable(f"it is {describe_type(record)}. Each line must be one JSON object.", line)
        yield number, record


class _Cursor:
    def __init__(self, blocks: Iterator[str], path: str) -> None:
        self._blocks, self._path = blocks, path
        self._text, self._at, self.line = "", 0, 1

    def error(self, cause: str, lines_on: int = 0) -> MarinError:
        return MarinError(f"{self._path}, line {self.line + lines_on}: {cause}")

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        held = self._text[self._at :]
        if len(held) > records.MAX_DOCUMENT_CHARACTERS:
            raise self.error(records.too_long_message())
        more = "".join(itertools.islice(self._blocks, (len(held) >> 16) + 2))
        self._text, self._at = held + more, 0
        return bool(more)

    def next_character(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        is_next = self.next_character() == character
        self._at += is_next
        return is_next

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                lines_on = self._text.count("\n", self._at, error.pos)
                may_be_cut = error.pos >= len(self._text) - _CUT_CHARACTERS or error.msg.startswith("Unterminated")
                if not may_be_cut or not self._read_more():
                    raise self.error(f"not valid JSON ({error.msg.removesuffix(' at')})", lines_on) from None
            except (ValueError, RecursionError) as error:
                raise self.error(f"not valid JSON ({error})") from None
            else:
                self._move_to(end)
                return value


def _values(cursor: _Cursor, text_key: str) -> Records:
    def item() -> tuple[int, dict[str, Any] | Unreadable]:
        cursor.next_character()
        return cursor.line, _as_record(cursor.value(), text_key)

    if not cursor.skip("["):
        while cursor.next_character():
            yield item()
            cursor.skip(",")
        return
    while not cursor.skip("]"):
        yield item()
        if not cursor.skip(",") and cursor.next_character() != "]":
            raise cursor.error("not valid JSON (the array goes on without a comma, or is never closed)")
    if cursor.next_character():
        raise cursor.error("there is more after the array. A file holds one array, or one object on each line.")


def _as_record(value: Any, text_key: str) -> dict[str, Any] | Unreadable:
    if isinstance(value, dict | str):
        return value if isinstance(value, dict) else {text_key: value}
    return Unreadable(f"it is {describe_type(value)}, not an object or a string.", json.dumps(value))


def _unwrapped(found: Records, reading: Reading) -> Records:
    """A file such as `{"version": 1, "data": [...]}` stands for the objects of its one list."""
    first = list(itertools.islice(found, 1))
    lists = _lists_of_objects(first[0][1], reading.text_key) if first else []
    first += itertools.islice(found, len(lists) == 1)
    if len(lists) == 1 and len(first) == 1:
        return ((first[0][0], _as_record(item, reading.text_key)) for item in lists[0])
    return itertools.chain(first, found)


def _lists_of_objects(record: dict[str, Any] | Unreadable, text_key: str) -> list[list[Any]]:
    if isinstance(record, Unreadable):
        return []
    try:
        records.find_top_name(record, text_key)
    except RecordError:
        wrapped = (value for name, value in record.items() if name.casefold() in _WRAPPERS)
        return [value for value in wrapped if isinstance(value, list) and value and isinstance(value[0], dict)]
    return []
