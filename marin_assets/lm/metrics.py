"""`metrics.jsonl`: one line for each training step."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from marin_assets import storage

METRICS_FILE = "metrics.jsonl"


def read_metrics(folder: str) -> list[dict[str, Any]]:
    """The complete lines. The last one may have been cut short by a kill."""
    path = storage.join(folder, METRICS_FILE)
    lines = storage.read_bytes(path).split(b"\n")[:-1] if storage.exists(path) else []
    return [json.loads(line) for line in lines]


@contextlib.contextmanager
def append_metrics(folder: str, after_step: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Drop the lines of steps that are about to run again, then append."""
    path = storage.join(folder, METRICS_FILE)
    storage.write_bytes(path, b"".join(_line(row) for row in read_metrics(folder) if row["step"] <= after_step))
    with storage.open_file(path, "ab") as file:

        def append(row: dict[str, Any]) -> None:
            file.write(_line(row))
            file.flush()

        yield append


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
