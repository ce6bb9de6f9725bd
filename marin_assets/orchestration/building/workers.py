"""An attempt's workers: running its jobs one after another, and reading their results."""

import dataclasses
import itertools
import os
import signal
import sys
from collections.abc import Callable

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.recipe import Progress
from marin_assets.artifacts.graph.resources import count_processes
from marin_assets.artifacts.planning.resuming import Build
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.compute.faults import fault_of_exit
from marin_assets.compute.job_request import DeviceFault, JobRequest, result_path
from marin_assets.compute.placement import Compute
from marin_assets.compute.protocol import WorkerRequest, WorkerResult, parse_line, progress_line
from marin_assets.compute.watchdog import hang_seconds
from marin_assets.errors import Interrupted, MarinError
from marin_assets.orchestration.building.relay import Relay
from marin_assets.steps.context_metrics import combine_progress

_ENDED_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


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
        hang_seconds=hang_seconds(),
    )


def run_workers(request: JobRequest, compute: Compute, relay: Relay) -> WorkerResult:
    """In a sharded step, all workers write their shares, and then one puts them together."""
    recipe, resources = request.handle.recipe, request.handle.resources
    for warning in recipe.resource_warnings(resources):
        relay.notify(f"warning: {warning}")
    shares = count_processes(resources) if recipe.has_fixed_shares else request.count
    if recipe.has_fixed_shares:
        request = dataclasses.replace(request, on_line=_adding_up_progress(request.on_line, shares))
    if recipe.is_sharded and shares > 1:
        # No process does two fixed shares: what one left in memory would make the result depend on the machine.
        turns = itertools.product(range(recipe.rounds), range(0, shares, request.count))
        for turn, (number, first) in enumerate(turns):
            share = dataclasses.replace(request.worker, is_share=True, round=number, first_share=first)
            folder, count = storage.join(request.folder, f"shares-{turn}"), min(request.count, shares - first)
            result = _run_job(dataclasses.replace(request, worker=share, folder=folder, count=count), compute, relay)
            if result.is_last_round and first + count == shares:
                break
        request = dataclasses.replace(request, count=1)
    return _run_job(request, compute, relay)


def _adding_up_progress(on_line: Callable[[str], None], shares: int) -> Callable[[str], None]:
    latest: dict[int, Progress] = {}

    def forward(line: str) -> None:
        text, progress = parse_line(line)
        if progress is not None and progress.share is not None:
            latest[progress.share] = progress
            line = text + progress_line(combine_progress(latest.values(), shares)).removesuffix("\n")
        on_line(line)

    return forward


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
    silent = [status for status, result in zip(statuses, written, strict=True) if result is None]
    result = _most_telling(results, {status: _result_of_exit(status, request, relay) for status in silent})
    relay.log(result.traceback or result.error)
    if result.status == "interrupted":
        raise Interrupted(result.error)
    if result.fault and request.handle.recipe.is_distributed:
        raise DeviceFault(result.error)
    if result.status == "failed":
        is_shard = request.worker.is_share and request.handle.recipe.has_fixed_shares and result in written
        where = f"shard {request.worker.first_share + written.index(result)}: " if is_shard else ""
        raise MarinError(where + result.error)
    return result


def _most_telling(written: list[WorkerResult], silent: dict[int, WorkerResult]) -> WorkerResult:
    """One rank's end takes the others with it. Theirs must neither hide its cause, nor get an error restarted."""
    failures = [each for each in written if each.status != "succeeded"]
    failures += [each for status, each in silent.items() if -status not in _ENDED_FROM_OUTSIDE]
    ranked = [each for fault in (None, "device", "hang", "peer") for each in failures if each.fault == fault]
    return [*ranked, *silent.values(), *written][0]


def _result_of_exit(status: int, request: JobRequest, relay: Relay) -> WorkerResult:
    if request.should_stop() or status in (-signal.SIGTERM, -signal.SIGINT):
        return WorkerResult(status="interrupted")
    error, fault = _explain_exit(status, relay.last_line), None
    if request.handle.recipe.is_distributed:
        fault = fault_of_exit(status, relay.fatal_line or relay.last_line, is_fatal=bool(relay.fatal_line))
        error = f"JAX's runtime aborted its worker: {relay.fatal_line}" if relay.fatal_line else error
    return WorkerResult(status="failed", error=error, fault=fault)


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
