"""An attempt's workers: running its jobs one after another, and reading what they made of it."""

import dataclasses
import os
import signal
import sys
from collections.abc import Sequence

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.planning.planner import Decision
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.compute.order import Order, result_path
from marin_assets.compute.placement import Compute
from marin_assets.compute.protocol import Request, Result
from marin_assets.errors import Interrupted, MarinError
from marin_assets.orchestration.relay import Relay


def make_request(decision: Decision, inputs: Sequence[Decision], attempt: Attempt, cache: str) -> Request:
    handle = decision.handle
    return Request(
        name=handle.name,
        version=handle.version,
        config=handle.config,
        resources=codec.encode(handle.resources, canonical=False),
        inputs={parent.handle.name: parent.path for parent in inputs},
        sources={label: dataclasses.asdict(state) for label, state in decision.sources.items()},
        output=attempt.work,
        cache=cache,
        python_path=[os.path.abspath(entry) for entry in sys.path],
        arguments=sys.argv,
    )


def run_workers(order: Order, compute: Compute, relay: Relay) -> Result:
    """In a sharded step, all workers write their shares, and then one puts them together."""
    if order.handle.recipe.is_sharded and order.count > 1:
        for number in range(order.handle.recipe.rounds):
            share = dataclasses.replace(order.request, is_share=True, round=number)
            folder = storage.join(order.folder, f"shares-{number}")
            _run_job(dataclasses.replace(order, request=share, folder=folder), compute, relay)
        order = dataclasses.replace(order, count=1)
    return _run_job(order, compute, relay)


def _run_job(order: Order, compute: Compute, relay: Relay) -> Result:
    try:
        statuses = compute.run(order)
    finally:
        order.lease.check()  # If it is lost, that is why the job ended.
    written = storage.in_parallel(order.folder, lambda rank: _read_result(order.folder, rank), range(order.count))
    results = list(filter(None, written))
    for status in (status for status, result in zip(statuses, written, strict=True) if result is None):
        was_stopped = order.should_stop() or status in (-signal.SIGTERM, -signal.SIGINT)
        error = "" if was_stopped else _explain_exit(status, relay.last_line)
        results.append(Result(status="interrupted" if was_stopped else "failed", error=error))
    # A rank that could say what went wrong explains more than one that was ended because of it.
    result = next((each for each in results if each.status != "succeeded"), results[0])
    relay.log(result.traceback or result.error)
    if result.status == "interrupted":
        raise Interrupted(result.error)
    if result.status == "failed":
        raise MarinError(result.error)
    return result


def _read_result(folder: str, rank: int) -> Result | None:
    try:
        return Result(**storage.read_json(result_path(folder, rank)))
    except FileNotFoundError:
        return None


def _explain_exit(status: int, last_line: str) -> str:
    if status == -signal.SIGKILL:
        return "its worker was killed, perhaps because the machine ran out of memory"
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"its worker {how} and left no result" + (f". Its last words: {last_line}" if last_line else "")
