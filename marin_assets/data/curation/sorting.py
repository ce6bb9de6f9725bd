"""Sorting more rows than fit in memory, with DuckDB."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import duckdb
import numpy as np
import pyarrow

from marin_assets.errors import MarinError

MAX_THREADS, MEGABYTES_PER_THREAD = 4, 256
_ROWS_AT_ONCE = 1 << 15


@contextlib.contextmanager
def sorter(cores: int) -> Iterator[Callable[[Iterable[Any], str], Iterator[Any]]]:
    """Yields a function that gives the rows of Arrow tables in the order of some columns, as record batches.

    One sort must be read to its end before the next starts.
    DuckDB opens nothing but its own temporary files, so it needs no extension, no network and no credentials.
    """
    threads = min(cores, MAX_THREADS)
    with tempfile.TemporaryDirectory(prefix="marin-sort-") as folder:
        config: dict[str, Any] = {
            "threads": threads,
            "memory_limit": f"{threads * MEGABYTES_PER_THREAD}MB",
            "temp_directory": folder,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        try:
            with duckdb.connect(config=config) as database:
                database.execute("SET enable_progress_bar = false")
                yield partial(_sorted, database, folder)
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise _failure(folder, error) from error


def _sorted(database: Any, folder: str, tables: Iterable[Any], columns: str) -> Iterator[Any]:
    is_empty = True
    for table in tables:
        rows = database.from_arrow(table)
        (rows.create if is_empty else rows.insert_into)("unsorted")
        is_empty = False
    if is_empty:
        return
    try:
        yield from filter(len, database.sql(f"FROM unsorted ORDER BY {columns}").to_arrow_reader(_ROWS_AT_ONCE))
    except OSError as error:  # As Arrow passes on DuckDB's errors.
        raise _failure(folder, error) from error
    database.execute("DROP TABLE unsorted")


def _failure(folder: str, error: Exception) -> MarinError:
    cause = str(error).partition("\n")[0]
    return MarinError(f"cannot sort in {folder}: {cause}. If the disk is full, add replicas or set TMPDIR.")


class Cursor:
    """Hands out sorted rows up to one value of their column after another, as for a merge join."""

    def __init__(self, batches: Iterator[Any], column: str) -> None:
        self._batches, self._column = batches, column
        self._held = next(batches, None)

    def up_to(self, last: int) -> Iterator[Any]:
        while (batch := self._held) is not None:
            end = int(np.searchsorted(batch[self._column].to_numpy(), np.uint64(last), "right"))
            if end:
                yield batch.slice(0, end)
            if end < len(batch):
                self._held = batch.slice(end)
                return
            self._held = next(self._batches, None)


def as_column(rows: np.ndarray) -> Any:
    """An Arrow array with the bytes of each row."""
    buffers = [None, pyarrow.py_buffer(rows.tobytes())]
    return pyarrow.Array.from_buffers(pyarrow.binary(rows[0].nbytes), len(rows), buffers)


def as_matrix(column: Any, dtype: Any = np.uint8) -> np.ndarray:
    """The reverse. DuckDB has no values of a fixed size, and returns them as plain bytes."""
    column = column.cast(pyarrow.binary(width := len(column[0].as_py())))
    content = column.buffers()[1].slice(column.offset * width, len(column) * width)
    return np.frombuffer(content, dtype).reshape(len(column), -1)
