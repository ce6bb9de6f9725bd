"""An attempt's workers: running its jobs one after another, and reading their results."""

import dataclasses
import os
import signal
import sys

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.planning.resuming import Build
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.compute.job_request import JobRequest, result_path
from marin_assets.compute.placement import Compute
from marin_assets.compute.protocol import WorkerRequest, WorkerResult
from marin_assets.errors import Interrupted, MarinError
from marin_assets.orchestration.building.relay import Relay


def make_request(
    build: Build, missing: dict[str, str], attempts: list[Attempt], attempt: Attempt, cache: str
) -> WorkerRequest:
    handle = build.handle
    return WorkerRequest(
        name=handle.name,
        version=handle.version,
        config=handle.config,
        resources=codec.encode(handle.resources, canonical=False),
        inputs={parent.handle.name: parent.path for parent in build.inputs},
        missing=missing,
        sources={label: dataclasses.asdict(state) for label, state in build.sources.items()},
        config_in_0_1=next((each.config for each in reversed(attempts) if each.resume_key is None), None),
        doubts=attempt.doubts,
        output=attempt.work,
        cache=cache,
        python_path=[os.path.abspath(entry) for entry in sys.path],
        arguments=sys.argv,
    )


def run_workers(request: JobRequest, compute: Compute, relay: Relay) -> WorkerResult:
    """In a sharded step, all workers write their shares, and then one puts them together."""
    if request.handle.recipe.is_sharded and request.count > 1:
        for number in range(request.handle.recipe.rounds):
            share = dataclasses.replace(request.worker, is_share=True, round=number)
            folder = storage.join(request.folder, f"shares-{number}")
            _run_job(dataclasses.replace(request, worker=share, folder=folder), compute, relay)
        request = dataclasses.replace(request, count=1)
    return _run_job(request, compute, relay)


def _run_job(request: JobRequest, compute: Compute, relay: Relay) -> WorkerResult:
    try:
        statuses = compute.run(request)
    finally:
        request.lease.check()  # If it is lost, that is why the job ended.
    written = storage.in_parallel(request.folder, lambda rank: _read_result(request.folder, rank), range(request.count))
    results = list(filter(None, written))
    relay.written_on_import.update(path for result in results for path in result.written_on_import)
    if not relay.began and len(results) == request.count:
        relay.began = min(result.began for result in results)
    for status in (status for status, result in zip(statuses, written, strict=True) if result is None):
        was_stopped = request.should_stop() or status in (-signal.SIGTERM, -signal.SIGINT)
        error = "" if was_stopped else _explain_exit(status, relay.last_line)
        results.append(WorkerResult(status="interrupted" if was_stopped else "failed", error=error))
    # A rank that could say what went wrong explains more than one that was ended because of it.
    result = next((each for each in results if each.status != "succeeded"), results[0])
    relay.log(result.traceback or result.error)
    if result.status == "interrupted":
        raise Interrupted(result.error)
    if result.status == "failed":
        raise MarinError(result.error)
    return result


def _read_result(folder: str, rank: int) -> WorkerResult | None:
    try:
        return WorkerResult(**storage.read_json(result_path(folder, rank)))
    except FileNotFoundError:
        return None


def _explain_exit(status: int, last_line: str) -> str:
    if status == -signal.SIGKILL:
        return "its worker was killed, perhaps because the machine ran out of memory"
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"its worker {how} and left no result" + (f". Its last output: {last_line}" if last_line else "")
