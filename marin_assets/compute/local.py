"""The local back end: a worker is a subprocess in a session of its own."""

import contextlib
import dataclasses
import io
import json
import os
import pathlib
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import psutil

from marin_assets.compute.protocol import Request

_POLL_SECONDS = 0.05
_MAX_LINE_CHARACTERS = 1 << 16


class StopSignal:
    """Asks workers to save and stop, or, when that is not enough, ends them."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self.forced = threading.Event()


def machine_means() -> tuple[int, int]:
    """The cores and the bytes of memory that workers share."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores, psutil.virtual_memory().total


def run_worker(request: Request, on_line: Callable[[str], None], stop: StopSignal) -> int:
    """Run a worker to its end, passing on each line that it prints. Returns its exit status."""
    environment = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error", **os.environ}
    package_parent = str(pathlib.Path(__file__).parents[2])
    # -P keeps a `random.py` in the working directory from hiding the real one before the request sets the path.
    start = f"import sys; sys.path.append({package_parent!r}); from marin_assets.compute.worker import main; main()"
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", start],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        # Ctrl-C then reaches only the coordinator, and whatever the step starts can be ended with it.
        start_new_session=True,
    )
    assert process.stdin is not None and process.stdout is not None
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    output = io.TextIOWrapper(process.stdout, "utf-8", errors="replace")
    threading.Thread(target=_read_lines, args=[output, lines], daemon=True).start()
    try:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(dataclasses.asdict(request)).encode() + b"\n")
            process.stdin.flush()
        _watch(process, lines, on_line, stop)
    finally:
        _kill_group(process)
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
    return process.wait()


def _read_lines(output: io.TextIOWrapper, lines: "queue.SimpleQueue[str | None]") -> None:
    with output:
        while line := output.readline(_MAX_LINE_CHARACTERS):
            lines.put(line.removesuffix("\n"))
    lines.put(None)


def _watch(
    process: subprocess.Popen, lines: "queue.SimpleQueue[str | None]", on_line: Callable[[str], None], stop: StopSignal
) -> None:
    was_asked = False
    while not stop.forced.is_set():
        if stop.requested.is_set() and not was_asked:
            was_asked = True
            process.terminate()
        has_exited = process.poll() is not None
        if has_exited:
            _kill_group(process)
        try:
            line = lines.get(timeout=1 if has_exited else _POLL_SECONDS)
        except queue.Empty:
            if has_exited:
                return  # Something that left the worker's group still holds its output open.
            continue
        if line is not None:
            on_line(line)
            continue
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
            return
        lines.put(None)


def _kill_group(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
