"""`metrics.jsonl`: one line for each training step."""

import json
from typing import Any

from marin_assets import storage
from marin_assets.storage.growing import GrowingFile

METRICS_FILE = "metrics.jsonl"
TASK_PREFIX = "eval/"
EVALUATION_PREFIXES = ("validation_loss", "bits_per_byte", TASK_PREFIX)
_BUILT_IN = (
    "step",
    "loss",
    "grad_norm",
    "learning_rate",
    "tokens_per_second",
    "data_seconds",
    "mfu",
    "expert_overload",
)

Row = dict[str, Any]


def is_built_in_metric(name: str) -> bool:
    return name in _BUILT_IN or name.startswith(EVALUATION_PREFIXES)


def read_metrics(folder: str) -> list[Row]:
    """The complete lines. The last one may have been cut short by a kill."""
    path = storage.join(folder, METRICS_FILE)
    lines = storage.read_bytes(path).split(b"\n")[:-1] if storage.exists(path) else []
    return [json.loads(line) for line in lines]


def reopen_metrics(folder: str, after_step: int) -> GrowingFile:
    """Without the lines of steps that are about to run again."""
    kept = b"".join(metrics_line(row) for row in read_metrics(folder) if row["step"] <= after_step)
    return GrowingFile(storage.join(folder, METRICS_FILE), kept)


def metrics_line(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
