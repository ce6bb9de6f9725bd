"""Running a command, and measuring its time and the memory of all its processes together."""

import atexit
import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_RESERVATIONS = tempfile.TemporaryDirectory(prefix="benchmark-reservations-")
"""A wait for another run on this machine must not be measured."""
atexit.register(_RESERVATIONS.cleanup)

QUIET_ENVIRONMENT = {
    "MARIN_RESERVATIONS": _RESERVATIONS.name,
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float
    figures: dict[str, Any]
    """The last line of JSON that the command printed, if any."""


def measure(command: Sequence[str | Path], folder: Path, environment: Mapping[str, str] | None = None) -> Measurement:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        variables = {**os.environ, **QUIET_ENVIRONMENT, **(environment or {})}
        process = psutil.Popen(command, cwd=folder, env=variables, stdout=output, stderr=errors)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(
                    peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
                )
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.1)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        lines = [line for line in output if line.startswith("{")]
    return Measurement(seconds, peak / 2**20, json.loads(lines[-1]) if lines else {})
