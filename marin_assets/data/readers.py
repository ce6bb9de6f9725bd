"""Documents from Parquet, JSON Lines and text files, streamed. A bad record stops the read with its place and cause."""

import codecs
import contextlib
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import zstandard
from fsspec.compression import compr

from marin_assets import storage
from marin_assets.data.formats import format_of, split_compression
from marin_assets.errors import MarinError

MAX_DOCUMENT_CHARACTERS = 64 << 20

_PARQUET_BATCH_ROWS = 256
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_TYPES = {
    bool: "a boolean",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "an object",
    str: "a string",
}


def read_documents(path: str, text_key: str = "text", limit: int | None = None) -> Iterator[str]:
    """The first `limit` documents of a file. A text file holds one on each line that is not blank."""
    file_format = format_of(path)
    with storage.open_file(path) as file:
        if file_format == "parquet":
            documents = _parquet_documents(file, path, text_key)
        elif file_format == "jsonl":
            documents = (_json_document(line, f"{path}, line {n}", text_key) for n, line in read_lines(file, path))
        else:
            documents = (line for _, line in read_lines(file, path))
        yield from itertools.islice(documents, limit)


def read_records(path: str, text_key: str = "text") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record of a file, with its place for messages. A line of a text file is one with only `text_key`."""
    file_format = format_of(path)
    with storage.open_file(path) as file:
        if file_format == "parquet":
            with open_parquet(file, path) as parquet:
                batches = parquet.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
            return
        for number, line in read_lines(file, path):
            where = f"{path}, line {number}"
            yield where, _json_record(line, where) if file_format == "jsonl" else {text_key: line}


def read_lines(file: IO[bytes], path: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, whatever the compression, byte-order mark and line ends."""
    number = 0
    with _naming_damage(lambda: f"{path}, after line {number}"), _decode(file, split_compression(path)[1]) as text:
        while line := text.readline(MAX_DOCUMENT_CHARACTERS + 2):
            number += 1
            line = line.removesuffix("\n").removeprefix("\ufeff")
            if len(line) > MAX_DOCUMENT_CHARACTERS or (line and not line.isspace()):
                yield number, _checked(line, f"{path}, line {number}")
            if number == 1 and "\0" in line[:2]:
                raise MarinError(
                    f"{path}, line 1: it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8."
                )


@contextlib.contextmanager
def _naming_damage(where: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise MarinError(f"{where()}: the file is damaged or cut short ({error})") from error


class _Zstandard(io.RawIOBase):
    """Unlike the library's own reader, this one notices a file that ends in the middle of a frame."""

    # A byte can expand 32,768 times, so small reads are what bounds the memory.
    _READ_BYTES = 1024

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._frame: Any = None
        self._unused = b""
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            compressed, self._unused = self._unused or self._file.read(self._READ_BYTES), b""
            if not compressed:
                if self._frame is not None:
                    raise EOFError("it ends in the middle of a frame")
                return 0
            self._frame = self._frame or zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            self._ready = memoryview(self._frame.decompress(compressed))
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


def _decode(file: Any, compression: str | None) -> io.TextIOWrapper:
    if compression is not None:
        file = _Zstandard(file) if compression == "zstd" else compr[compression](file, mode="rb")
    buffered = io.BufferedReader(file, 1 << 16)
    start = buffered.peek(4)
    encoding = next((name for mark, name in _ENCODINGS if start.startswith(mark)), "utf-8")
    # Bad bytes come through as surrogates, so that the error can name their line.
    return io.TextIOWrapper(buffered, encoding, errors="surrogateescape" if encoding == "utf-8" else "surrogatepass")


def _checked(text: str, where: str) -> str:
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise MarinError(f"{where}: longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. Split it up.")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        what = f"byte 0x{code & 0xFF:02x}" if 0xDC80 <= code <= 0xDCFF else f"lone surrogate U+{code:04X}"
        raise MarinError(f"{where}: not valid UTF-8 ({what} at column {error.start + 1})") from None
    return text


def _json_record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise MarinError(f"{where}: not valid JSON ({cause}). Each line must be one whole JSON object.") from None
    if not isinstance(record, dict):
        raise MarinError(f"{where}: it is {_json_type(record)}. Each line must be one JSON object.")
    return record


def _json_document(line: str, where: str, text_key: str) -> str:
    record = _json_record(line, where)
    if text_key not in record:
        raise _missing_field(where, text_key, record)
    return as_text(record[text_key], where, text_key)


def _json_type(value: object) -> str:
    return "null" if value is None else _JSON_TYPES.get(type(value), f"of type {type(value).__name__}")


def as_text(value: object, where: str, text_key: str) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise MarinError(f"{where}: the field {text_key!r} is {_json_type(value)}, not text")
    return _checked(value, where)


def _missing_field(where: str, text_key: str, fields: Iterable[str]) -> MarinError:
    present = ", ".join(map(repr, itertools.islice(fields, 30))) or "none"
    return MarinError(f"{where}: no field {text_key!r}. Its fields are {present}; choose one with text_key=.")


@contextlib.contextmanager
def open_parquet(file: Any, path: str) -> Iterator[Any]:
    """A `ParquetFile` that reads page by page, so that a huge row group is neither fetched nor held whole."""
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 17, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise MarinError(f"{path}: not a readable Parquet file ({error})") from error


def _parquet_documents(file: IO[bytes], path: str, text_key: str) -> Iterator[str]:
    with open_parquet(file, path) as parquet:
        if text_key not in parquet.schema_arrow.names:
            raise _missing_field(path, text_key, parquet.schema_arrow.names)
        batches = parquet.iter_batches(_PARQUET_BATCH_ROWS, columns=[text_key], use_threads=False)
        values = (value for batch in batches for value in _column_values(batch.column(0)))
        for row, value in enumerate(values, start=1):
            yield as_text(value, f"{path}, row {row}", text_key)


def _column_values(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except UnicodeDecodeError:
        return column.cast("large_binary").to_pylist()
