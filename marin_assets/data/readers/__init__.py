"""Documents from the files of a corpus, streamed. A bad record stops the read with its line or row and the cause."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any, NamedTuple

from marin_assets import storage
from marin_assets.data.formats import UNKNOWN_FORMAT, extension_of, format_of, known_format
from marin_assets.data.readers import records
from marin_assets.data.readers.csv_files import read_csv
from marin_assets.data.readers.decoding import BinaryFile
from marin_assets.data.readers.json_files import read_json
from marin_assets.data.readers.parts import FilePart
from marin_assets.data.readers.records import Record, RecordError, Records, Unreadable, take_text
from marin_assets.data.readers.rows import with_rows
from marin_assets.data.readers.text_files import read_text
from marin_assets.data.reading import Reading
from marin_assets.errors import MarinError

_UNITS = {"parquet": "row", "arrow": "row", "warc": "record"}
_KEPT_OF_OVERSIZED = 1 << 16
_PLAIN = Reading()


class BadRecord(NamedTuple):
    place: str
    cause: str
    content: str


def _records(file: IO[bytes], path: str, kind: str, reading: Reading, only_text: bool) -> Records:
    if kind in ("parquet", "arrow"):
        from marin_assets.data.readers.columnar import read_arrow, read_parquet

        return (read_parquet if kind == "parquet" else read_arrow)(file, path, reading.text_key if only_text else None)
    if kind in ("html", "warc"):
        from marin_assets.data.readers.web import read_html, read_warc

        return (read_html if kind == "html" else read_warc)(file, path, reading)
    return {"json": read_json, "text": read_text}.get(kind, read_csv)(file, path, reading)


def raw_records(path: str, kind: str | None, reading: Reading, only_text: bool = False) -> Generator[Record]:
    """A file that is binary, or of no known format, is one unreadable record."""
    if kind is None:
        yield 1, Unreadable(UNKNOWN_FORMAT, "")
        return
    with storage.open_file(path) as file:
        try:
            yield from _records(file, path, kind, reading, only_text)
        except BinaryFile:
            yield 1, Unreadable(BinaryFile.cause, "")


def kind_of(path: str, reading: Reading) -> str | None:
    return reading.format if reading.format and extension_of(path) != ".parquet" else known_format(path)


def place_of(kind: str | None, number: int) -> str:
    return f"{_UNITS.get(kind or '', 'line')} {number}"


def bad_record(path: str, place: str, record: Unreadable, reading: Reading) -> BadRecord:
    if not reading.skip_bad_records:
        cause = records.shown_cause(record.cause)
        raise MarinError(f"{path}, {place}: {cause} To skip such records, pass skip_bad_records=True.")
    is_oversized = len(record.content) > records.MAX_DOCUMENT_CHARACTERS
    content = record.content[:_KEPT_OF_OVERSIZED] if is_oversized else record.content
    return BadRecord(place, *(text.encode(errors="backslashreplace").decode() for text in (record.cause, content)))


def scan(path: str, reading: Reading) -> Iterator[tuple[str, dict[str, Any]] | BadRecord]:
    """Each document's text and other fields."""
    return (found for _, _, found in scan_rows(path, reading))


def scan_rows(
    path: str, reading: Reading, *, only_text: bool = False, markup: bool = False, part: FilePart | None = None
) -> Iterator[tuple[int, int, tuple[str, dict[str, Any]] | BadRecord]]:
    """Each document's row, line, text and other fields. A web page gives its main text, or with `markup` its HTML."""
    kind, count = kind_of(path, reading), 0
    is_extracted = kind in ("html", "warc") and not markup
    if is_extracted:
        from marin_assets.data.readers.web import to_main_text
    with contextlib.closing((part.records if part else raw_records)(path, kind, reading, only_text)) as found_records:
        for row, line, record in with_rows(found_records, path, kind, reading):
            if isinstance(record, dict):
                text = None
                try:
                    text = take_text(record, reading.text_key)
                    found = (to_main_text(text, record) if is_extracted else text), record
                except RecordError as error:
                    content = text or json.dumps(record, ensure_ascii=False, default=repr)
                    record = Unreadable(str(error), content)
            if isinstance(record, Unreadable):
                yield row, line, bad_record(path, place_of(kind, line or row), record, reading)
                continue
            yield row, line, found
            if (count := count + 1) == reading.sample_count:
                return


def read_documents(
    path: str, reading: Reading = _PLAIN, on_bad: Callable[[BadRecord], None] = lambda record: None
) -> Iterator[str]:
    for _, _, found in scan_rows(path, reading, only_text=True):
        if isinstance(found, BadRecord):
            on_bad(found)
        else:
            yield found[0]


def read_records(path: str, text_key: str = "text") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record of a file, with its line for messages. A line of a text file is one with only `text_key`."""
    kind = format_of(path)
    for number, record in raw_records(path, kind, Reading(text_key=text_key)):
        where = f"{path}, {place_of(kind, number)}"
        if isinstance(record, Unreadable):
            raise MarinError(f"{where}: {records.shown_cause(record.cause)}")
        yield where, record


def text_of(value: object, where: str, key: str) -> str:
    """A field of such a record that must be text."""
    try:
        return records.as_text(value, key)
    except RecordError as error:
        raise MarinError(f"{where}: {error}") from None
