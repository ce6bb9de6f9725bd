"""The worker's entry point: `main` takes a request on standard input."""

import dataclasses
import json
import os
import signal
import sys
import threading
import time
import traceback
from typing import BinaryIO

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.recipe import Job, Progress, Rank, Recipe
from marin_assets.artifacts.graph.sources import SourceState
from marin_assets.artifacts.store.output_files import close_files_under, hash_files
from marin_assets.artifacts.store.provenance import describe_machine
from marin_assets.artifacts.user_code.modules import import_projects_from_source
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.compute.faults import fault_of
from marin_assets.compute.protocol import WorkerRequest, WorkerResult, activity_line, progress_line
from marin_assets.compute.signals import ignore_stop_signals, interrupt_on_stop_signals
from marin_assets.errors import Interrupted
from marin_assets.redaction import redact
from marin_assets.steps.stored_types import STORED_TYPES
from marin_assets.storage.stamps import stamps

_REPORT_SECONDS = 0.1
_CLOCK_LAG_SECONDS = 0.01
"""File times come from a clock that lags by up to this. A file that the step writes must be newer than its start."""


class _ProgressWriter:
    """Writes a report at once, or, if one has just been written, the latest a moment later."""

    def __init__(self, is_first: bool) -> None:
        self._is_first, self._lock = is_first, threading.RLock()
        self._held: Progress | None = None
        self._last: Progress | None = None
        self._next_time = 0.0

    def report(self, progress: Progress) -> None:
        if not self._is_first and progress.share is None:
            return
        with self._lock:
            was_holding, self._held = self._held is not None, progress
            was_complete = self._last is not None and self._last.done == self._last.total
            if time.monotonic() >= self._next_time or (progress.done == progress.total and not was_complete):
                self.flush()
            elif not was_holding:
                threading.Timer(_REPORT_SECONDS, self.flush).start()

    def flush(self) -> None:
        with self._lock:
            if self._held is not None:
                self._last, self._held, self._next_time = self._held, None, time.monotonic() + _REPORT_SECONDS
                os.write(1, progress_line(self._last).encode())


def _announce(activity: str, step: int) -> None:
    os.write(1, activity_line(activity, step).encode())


def _build(request: WorkerRequest, recipe: Recipe) -> WorkerResult:
    progress = _ProgressWriter(not request.rank.get("index"))
    job = Job(
        name=request.name,
        version=request.version,
        output=request.output,
        inputs=request.inputs,
        sources={label: SourceState(**state) for label, state in request.sources.items()},
        resources=codec.decode(request.resources, STORED_TYPES),
        report=progress.report,
        rank=Rank(**request.rank),
        config=request.config,
        cache=request.cache,
        round=request.round,
        first_share=request.first_share,
        config_in_0_1=request.config_in_0_1,
        missing=request.missing,
        doubts=request.doubts,
        announce=_announce,
    )
    try:
        if request.is_share:
            return WorkerResult(status="succeeded", is_last_round=bool(recipe.build_share(job)))
        summary = recipe.build(job)
    finally:
        progress.flush()
    close_files_under(request.output)
    if job.rank.index:
        return WorkerResult(status="succeeded")
    files, checks = hash_files(request.output, recipe.scratch_folder), recipe.run_checks(job)
    return WorkerResult(
        status="succeeded", files=files, summary=redact(summary), checks=checks, machine=describe_machine()
    )


def _written_since(request: WorkerRequest, moment: float) -> list[str]:
    """A script may write its own data whenever it is imported."""
    places = [*request.inputs.values(), *(state["location"] for state in request.sources.values() if state["files"])]
    listed = {state["location"]: list(state["files"]) for state in request.sources.values()}
    return [
        storage.join(place, name)
        for place in filter(storage.is_local, places)
        for name, file in stamps(
            place, listed.get(place) or (storage.list_files(place) if storage.is_folder(place) else [""])
        ).items()
        if file.moved > moment
    ]


def _die_with_coordinator(coordinator_pipe: BinaryIO) -> None:
    """The coordinator keeps standard input open for as long as it lives."""
    coordinator_pipe.read()
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    coordinator_pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    request = WorkerRequest(**json.loads(coordinator_pipe.readline()))
    threading.Thread(target=_die_with_coordinator, args=[coordinator_pipe], daemon=True).start()
    sys.path[:], sys.argv[:] = dict.fromkeys([*request.python_path, *sys.path]), request.arguments
    import_projects_from_source()
    began, written = 0.0, list[str]()
    try:
        interrupt_on_stop_signals()
        importing = time.time() - _CLOCK_LAG_SECONDS
        recipe = codec.decode(request.config, STORED_TYPES)
        written = _written_since(request, importing) if codec.code_references(request.config) else []
        began = time.time()
        time.sleep(_CLOCK_LAG_SECONDS)
        result = _build(request, recipe)
    except Interrupted as stop:
        result = WorkerResult(status="interrupted", error=str(stop))
    except BaseException as error:
        message, trace = redact(describe_error(error)), redact(traceback.format_exc())
        result = WorkerResult(status="failed", error=message, traceback=trace, fault=fault_of(error))
    ignore_stop_signals()
    try:
        storage.write_json(request.result, dataclasses.asdict(result) | {"began": began, "written_on_import": written})
    except OSError as error:
        print(describe_error(error), flush=True)
    sys.stdout.flush()
    sys.stderr.flush()
    # Threads that the step left behind must not keep the worker alive, nor change files that are already hashed.
    os._exit(0 if result.status == "succeeded" else 1)
