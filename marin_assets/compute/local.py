"""The local back end: a worker is a subprocess in a session of its own."""

import contextlib
import dataclasses
import glob
import io
import json
import math
import os
import pathlib
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from marin_assets.artifacts.resources import ResourceConfig
from marin_assets.compute.protocol import Request
from marin_assets.errors import MarinError

Flag = Callable[[], bool]

_POLL_SECONDS = 0.05
_MAX_LINE_CHARACTERS = 1 << 16
_PEER_GRACE_SECONDS = 3
_DEVICE_FILES = {"gpu": ("/dev/nvidia[0-9]*", "/dev/dxg"), "tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")}


class StopSignal:
    """Asks workers to save and stop, or, when that is not enough, ends them."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self.forced = threading.Event()


def machine_means() -> tuple[int, int]:
    """The cores and the bytes of memory that workers share."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores, psutil.virtual_memory().total


def check_accelerators(resources: ResourceConfig) -> None:
    """Refuse a request for a device that this machine plainly lacks, before any of its inputs are built."""
    if resources.platform == "cpu":
        return
    patterns = _DEVICE_FILES[resources.platform]
    if not any(glob.glob(pattern) for pattern in patterns):
        raise MarinError(
            f"it asks for a {resources.platform.upper()}, and this machine has none. Run it on one that does, "
            "or set resources=ResourceConfig.with_cpu()."
        )


def run_workers(requests: Sequence[Request], on_line: Callable[[str], None], stop: StopSignal) -> list[int]:
    """Run the ranks of one job to their end, and return their exit statuses. If one dies, the others are ended."""
    if len(requests) == 1:
        return [_run_worker(requests[0], on_line, stop.requested.is_set, stop.forced.is_set)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    lock, deadlines = threading.Lock(), [math.inf]

    def pass_on(line: str) -> None:
        with lock:
            on_line(line)

    def run_rank(index: int) -> int:
        request = dataclasses.replace(
            requests[index], rank={"index": index, "count": len(requests), "address": address}
        )
        status = _run_worker(
            request, pass_on, stop.requested.is_set, lambda: stop.forced.is_set() or time.monotonic() > min(deadlines)
        )
        if status:
            deadlines.append(time.monotonic() + _PEER_GRACE_SECONDS)
        return status

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(run_rank, range(len(requests))))


def _run_worker(request: Request, on_line: Callable[[str], None], should_stop: Flag, should_kill: Flag) -> int:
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
        _watch(process, lines, on_line, should_stop, should_kill)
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
    process: subprocess.Popen,
    lines: "queue.SimpleQueue[str | None]",
    on_line: Callable[[str], None],
    should_stop: Flag,
    should_kill: Flag,
) -> None:
    was_asked = False
    while not should_kill():
        if should_stop() and not was_asked:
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
