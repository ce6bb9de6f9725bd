"""One worker as a subprocess in a session of its own, on whichever machine this is."""

import contextlib
import dataclasses
import io
import json
import os
import pathlib
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

from marin_assets import storage
from marin_assets.compute.protocol import WorkerRequest, WorkerResult, parse_activity
from marin_assets.compute.watchdog import Watchdog
from marin_assets.redaction import redactor

Flag = Callable[[], bool]

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 60
_DEFAULT_VARIABLES = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # In huge pages, a gigabyte of new buffers takes 500 page faults.
}
_MAX_LINE_CHARACTERS, _HELD_CHARACTERS = 1 << 16, 1 << 13


def free_address(host: str) -> str:
    """Where the first rank of a job can listen for the others."""
    is_v6 = ":" in host
    with socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return f"{f'[{host}]' if is_v6 else host}:{probe.getsockname()[1]}"


def run_worker(
    request: WorkerRequest,
    on_line: Callable[[str], None],
    should_stop: Flag,
    should_kill: Flag,
    python: str = sys.executable,
    variables: Mapping[str, str] | None = None,
) -> int:
    environment = {**_DEFAULT_VARIABLES, **os.environ, **(variables or {})}
    package_parent = str(pathlib.Path(__file__).parents[2])
    # -P keeps a `random.py` in the working directory from hiding the real one before the request sets the path.
    start = (
        f"import sys; sys.path.insert(0, {package_parent!r}); import marin_assets; del sys.path[0]; "
        "from marin_assets.compute.worker import main; main()"
    )
    process = subprocess.Popen(
        [python, "-P", "-u", "-c", start],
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
    watchdog = Watchdog(request.hang_seconds)
    threading.Thread(target=_read_lines, args=[output, lines, redactor(environment), watchdog], daemon=True).start()
    try:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(dataclasses.asdict(request)).encode() + b"\n")
            process.stdin.flush()
        _watch(process, lines, on_line, should_stop, lambda: should_kill() or watchdog.has_expired())
    finally:
        _kill_group(process)
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
    if watchdog.verdict and not storage.exists(request.result):
        result = WorkerResult(status="failed", error=watchdog.verdict, fault="hang")
        storage.write_json(request.result, dataclasses.asdict(result))
    try:
        return process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:  # A process that is stuck in a device's driver outlives even SIGKILL.
        return -signal.SIGKILL


def _read_lines(
    output: io.TextIOWrapper, lines: "queue.SimpleQueue[str | None]", hide: Callable[[str], str], watchdog: Watchdog
) -> None:
    held = ""
    with output:
        while part := output.readline(_MAX_LINE_CHARACTERS):
            line, held = held + part, ""
            if len(part) == _MAX_LINE_CHARACTERS and not part.endswith("\n"):
                # An overlong line is passed on in parts. Its end may be half a secret, so that waits for the next.
                line = hide(line)
                line, held = line[:-_HELD_CHARACTERS], line[-_HELD_CHARACTERS:]
            text, announcement = parse_activity(line.removesuffix("\n"))
            if announcement:
                watchdog.note(*announcement)
            if text or not announcement:
                lines.put(text)
    if held:
        lines.put(held)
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
