"""CSV and TSV, as spreadsheets and programs write them."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any

from marin_assets.data.formats import extension_of
from marin_assets.data.readers import records, units
from marin_assets.data.readers.decoding import read_blocks, split_at
from marin_assets.data.readers.records import Record, Records, Unreadable
from marin_assets.data.reading import Reading
from marin_assets.errors import MarinError
from marin_assets.url_credentials import redact_url

_HEADER_WITHIN_LINES = 30
# With one column, a comma is only text. No text holds this character.
_NO_DELIMITER = "\udbff"
_IS_READ = "It is read. If it is no data, delete it."
_QUOTES_ADVICE = "If quotes are only text in this file, pass quoted=False."


def read_csv(file: IO[bytes], path: str, reading: Reading) -> Records:
    rows, start, failure = _read_rows(file, path, reading), list[Record](), None
    try:
        start.extend(itertools.islice(rows, units.ROWS_COMPARED + 1))
    except MarinError as error:  # It comes after the rows before it, which may be all that `sample_count` wants.
        failure = error
    if (is_dropped := _drops_first(start, reading)) is not None:
        outcome = "It has no text, and is left out." if is_dropped else _IS_READ
        print(f"{redact_url(path)}, line {start[0][0]}: this looks like a row of units. {outcome}")
    number, last = 0, None
    for number, last in itertools.chain(start[bool(is_dropped) :], rows):
        yield number, dict(last) if isinstance(last, dict) else last  # The caller takes the text out of it.
    if failure:
        raise failure
    if isinstance(last, dict) and units.is_totals_row(last):
        print(f"{redact_url(path)}, line {number}: this looks like a row of totals. {_IS_READ}")


def drops_units(file: IO[bytes], path: str, reading: Reading) -> bool:
    """Whether `read_csv` leaves out a row of units."""
    return bool(_drops_first(list(itertools.islice(_read_rows(file, path, reading), units.ROWS_COMPARED + 1)), reading))


def _drops_first(start: list[Record], reading: Reading) -> bool | None:
    """None if the first row is not one of units. One with words in the text's column may be data, and stays."""
    first, others = start[0][1] if start else None, [row for _, row in start[1:] if isinstance(row, dict)]
    if not isinstance(first, dict):
        return None
    lacks_text = (text := first.get(reading.text_key.casefold())) is not None and units.has_no_text(text)
    return lacks_text if units.is_units_row(first, others, lacks_text=lacks_text) else None


def _read_rows(file: IO[bytes], path: str, reading: Reading) -> Records:
    csv.field_size_limit(records.MAX_DOCUMENT_CHARACTERS)
    lines = split_at(read_blocks(file, path, reading.encoding), "\n")
    start = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not any(map(_has_content, start)):
        start += next(([line] for line in lines if _has_content(line)), [])
    is_tsv = reading.format == "tsv" or extension_of(path) in (".tsv", ".tab")
    if (header := _find_header(start, reading.delimiter or ("\t;," if is_tsv else ",;\t|"), reading.text_key)) is None:
        return
    index, delimiter, names = header
    if names.count(key := reading.text_key.casefold()) > 1:
        raise MarinError(f"{path}, line {index + 1}: several columns are named {key!r}")
    names = [name if name not in names[:position] else f"{name}_{position + 1}" for position, name in enumerate(names)]
    body = itertools.chain(start[index + 1 :], lines)
    is_spaced = start[index].count(f"{delimiter} ") == len(names) - 1 > 0
    quoting = csv.QUOTE_MINIMAL if reading.quoted else csv.QUOTE_NONE
    dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": is_spaced}
    for number, cells, raw in _rows(body, index + 2, dialect, path):
        if isinstance(cells, str):
            yield number, Unreadable(cells, "\n".join(raw))
        # Files that were joined may each have brought their header.
        elif any(cell.strip() for cell in cells) and raw[0].removeprefix("\ufeff") != start[index]:
            yield number, _as_record(cells, raw, names, delimiter)


def _has_content(line: str) -> bool:
    return bool(line.strip(' \t,;"'))


def _names(line: str, delimiter: str) -> list[str]:
    names = [cell.strip().casefold() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return names[: max((position + 1 for position, name in enumerate(names) if name), default=0)]


def _find_header(lines: list[str], delimiters: str, text_key: str) -> tuple[int, str, list[str]] | None:
    """The first row that names the text's column, if only titles stand above it. Otherwise the first row."""
    key, found = text_key.casefold(), []
    for index, line in enumerate(lines):
        if _has_content(line) and not line.casefold().strip('"').startswith("sep="):
            splits = {delimiter: _names(line[:100_000], delimiter) for delimiter in delimiters}
            best = max(splits, key=lambda each: (key in splits[each], len(splits[each]), each in line))
            found.append((index, best if best in line else _NO_DELIMITER, splits[best]))
    for position, (index, delimiter, names) in enumerate(found):
        above = (list(filter(None, _names(lines[each][:100_000], delimiter))) for each, *_ in found[:position])
        if key in names and (all(len(cells) < len(names) for cells in above) or not _has_content(lines[index - 1])):
            return index, delimiter, names
    return found[0] if found else None


def _rows(
    lines: Iterator[str], number: int, dialect: dict[str, Any], path: str
) -> Iterator[tuple[int, list[str] | str, list[str]]]:
    """Each row's first line number, its cells or what is wrong with it, and its lines."""
    raw: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line + "\n"

    reader = csv.reader(feed(), strict=True, **dialect)
    while True:
        cells: list[str] | str
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise MarinError(f"{path}, line {number}: {records.too_long_message()}") from None
            cells = f"a cell starts with a quote that does not end with it. {_QUOTES_ADVICE}"
            if len(raw) > 1:  # It has swallowed other rows, and there is no telling where the next one starts.
                raise MarinError(f"{path}, line {number}: {cells}") from None
        yield number, cells, raw
        number, raw = number + len(raw), []


def _as_record(cells: list[str], raw: list[str], names: list[str], delimiter: str) -> dict[str, Any] | Unreadable:
    if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
        cause = f"it has {len(cells)} cells and the header has {len(names)}."
        return Unreadable(f"{cause} A cell that holds {delimiter!r} or a line break must be in quotes.", "\n".join(raw))
    if delimiter == "\t" and len(raw) > 1 and all(line.count("\t") == len(names) - 1 for line in raw):
        return Unreadable(f"these are {len(raw)} rows, or one with a quoted cell. {_QUOTES_ADVICE}", "\n".join(raw))
    return dict(zip(names, cells, strict=False))
