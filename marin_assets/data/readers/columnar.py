"""Parquet and Arrow files, a few rows at a time."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from marin_assets.data.readers.decoding import check_expansion, compression_of, decompressed
from marin_assets.data.readers.records import RecordError, Records, find_top_name
from marin_assets.errors import MarinError, ReadFailed, check_format

CURATED_KEY, CURATED_FORMAT = b"marin_assets.documents", 1
"""In the schema of a curation step's shards, whose `metadata` column holds a document's other fields as JSON."""

_BATCH_ROWS, _BATCH_BYTES = 256, 4 << 20


@contextlib.contextmanager
def _readable(file: IO[bytes], path: str, kind: str) -> Iterator[IO[bytes]]:
    """These formats need to seek, so a compressed file is unpacked first."""
    start = file.read(10)
    file.seek(0)
    with contextlib.ExitStack() as stack:
        if compression_of(start):
            with decompressed(file, path) as content:
                shutil.copyfileobj(content, file := stack.enter_context(tempfile.TemporaryFile()))
            file.seek(0)
        try:
            yield file
        except ReadFailed:
            raise
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise MarinError(f"{path}: not a readable {kind} file ({error})") from error


@contextlib.contextmanager
def open_parquet(file: Any, path: str) -> Iterator[Any]:
    """A `ParquetFile` that reads page by page, so that a huge row group is neither fetched nor held whole."""
    with _readable(file, path, "Parquet") as readable:
        yield pyarrow.parquet.ParquetFile(readable, buffer_size=1 << 17, pre_buffer=False)


def read_parquet(file: IO[bytes], path: str, only: str | None, row_groups: slice = slice(None)) -> Records:
    """`only` is the key of the one field that is needed, if just one is. Rows are numbered from the first one read."""
    with open_parquet(file, path) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
        version = int((schema.metadata or {}).get(CURATED_KEY, 0))
        check_format(path, version, CURATED_FORMAT)
        is_curated = bool(version) and "metadata" in schema.names
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        stored = sum(group.column(n).total_compressed_size for group in groups for n in range(group.num_columns))
        if not version:
            check_expansion(path, stored, sum(group.total_byte_size for group in groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        columns = None if is_curated and only != "text" else _columns(schema.names, only, path)
        rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // (row_bytes + 1)))
        batches = parquet.iter_batches(rows, range(len(groups))[row_groups], columns, use_threads=False)
        for number, row in _rows(batches, path, None if version else stored):
            yield number, {**json.loads(row.pop("metadata")), **row} if is_curated and not columns else row


def read_arrow(file: IO[bytes], path: str, only: str | None) -> Records:
    """Both of Arrow's layouts: Feather's, and the stream that `datasets` saves."""
    stored = file.seek(0, 2)
    file.seek(0)
    with _readable(file, path, "Arrow") as readable:
        is_feather = readable.read(6) == b"ARROW1"
        readable.seek(0)
        reader = pyarrow.ipc.open_file(readable) if is_feather else pyarrow.ipc.open_stream(readable)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader
        columns = _columns(reader.schema.names, only, path) or range(len(reader.schema))
        yield from _rows((batch.select(list(columns)) for batch in batches), path, stored)


def _columns(names: list[str], only: str | None, path: str) -> list[str] | None:
    try:
        return [find_top_name(names, only)] if only else None
    except RecordError as error:
        raise MarinError(f"{path}: {error}") from None


def _rows(batches: Iterable[Any], path: str, stored: int | None) -> Iterator[tuple[int, dict[str, Any]]]:
    number, expanded = 0, 0
    for batch in batches:
        if stored is not None:
            # Short values that repeat are stored once. That must not make an ordinary file exceed the limit.
            check_expansion(path, stored, expanded := expanded + max(batch.nbytes - 256 * batch.num_rows, 0))
        names = batch.schema.names
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for values in zip(*map(_values, batch.slice(start, _BATCH_ROWS).columns), strict=True):
                yield (number := number + 1), dict(zip(names, values, strict=True))


def _values(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return list(map(_value, column))


def _value(scalar: Any) -> Any:
    """Python's dates end in 9999, so a later one comes as Arrow prints it. Text that is not UTF-8 comes as bytes."""
    with contextlib.suppress(ValueError, OverflowError):
        return scalar.as_py()
    if isinstance(scalar, pyarrow.StructScalar):
        return {field.name: _value(scalar[index]) for index, field in enumerate(scalar.type)}
    if isinstance(scalar, pyarrow.MapScalar):
        return [(_value(pair[0]), _value(pair[1])) for pair in scalar.values]
    if isinstance(scalar, pyarrow.ListScalar):
        return _values(scalar.values)
    if isinstance(scalar, pyarrow.StringScalar):
        return scalar.as_buffer().to_pybytes()
    return scalar.cast("string").as_py() if pyarrow.types.is_temporal(scalar.type) else _value(scalar.value)
