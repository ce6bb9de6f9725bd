"""Bringing targets up to date, like `make -k -j`: independent builds run side by side, and one failure stops only
what depends on it."""

import dataclasses
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence

from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.planning.decision import BUILDS
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.compute.job_request import STOP_GRACE_SECONDS, StopSignal
from marin_assets.compute.placement import Compute
from marin_assets.errors import Interrupted
from marin_assets.orchestration.building.artifact import Builder
from marin_assets.orchestration.building.events import Event, Failed, Finished, Idle

_POLL_SECONDS = 1
_CLEAN_UP_SECONDS = 25


class Coordinator:
    def __init__(
        self,
        store: Store,
        targets: Sequence[ArtifactStep],
        *,
        compute: Compute | None = None,
        retry_failed: bool = True,
        dagster_run: str | None = None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._store, self._targets, self._handles = store, targets, lineage(targets)
        self._retry_failed, self._dagster_run, self._is_cancelled = retry_failed, dagster_run, is_cancelled
        self._compute = compute = compute or Compute()
        self._planner = Planner(store, retry_failed=retry_failed, check=lambda step: compute.check(step, store.prefix))
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._stop = StopSignal()
        self._running: dict[str, tuple[ArtifactStep, threading.Thread]] = {}
        self._ended: set[str] = set()
        self._capacity = compute.limits()

    def run(self) -> Generator[Event]:
        """Yields one `Finished` or `Failed` for each artifact that it reaches, inputs first.

        If the iteration is interrupted, the workers are asked to save and stop before it ends.
        """
        try:
            yield from self._advance()
            while self._running:
                event = self._next_event()
                if isinstance(event, Finished | Failed):
                    self._record_outcome(event)
                yield event
                if isinstance(event, Finished | Failed):
                    yield from self._advance()
        finally:
            self._stop_workers()

    def _advance(self) -> Iterator[Event]:
        """Report what is known by now, and start what is ready."""
        plan = self._planner.plan(self._targets)
        self._store.hashes.save()
        pending: set[str] = set()
        blocked = {decision.handle.name for decision in plan if decision.action == "blocked"}
        for decision in plan:
            handle = decision.handle
            if handle.name in self._ended:
                continue
            # Even a cache hit is not final while an ancestor, deleted earlier, is being built again.
            awaited = pending - blocked if handle.recipe.accepts_missing_inputs else pending
            must_wait = any(parent.name in awaited for parent in handle.inputs)
            if decision.action == "refused" or (decision.action == "cached" and not must_wait):
                self._ended.add(handle.name)
                yield (
                    Finished(handle, decision) if decision.record else Failed(handle, decision.reason, decision.checks)
                )
            elif must_wait or decision.action != "skip" or handle.name in self._running:
                pending.add(handle.name)
                if decision.action in BUILDS and not must_wait and self._can_start(handle):
                    self._start(handle)

    def _can_start(self, handle: ArtifactStep) -> bool:
        if handle.name in self._running:
            return False
        demands = [self._compute.demand(other) for other, _ in self._running.values()] + [self._compute.demand(handle)]
        return all(sum(used) <= limit for used, limit in zip(zip(*demands, strict=True), self._capacity, strict=True))

    def _start(self, handle: ArtifactStep) -> None:
        ancestors = {other.name: self._planner.decisions[other.name] for other in lineage(handle.inputs)}
        builder = Builder(
            handle,
            self._store,
            self._compute,
            ancestors,
            self._dagster_run,
            self._events.put,
            self._stop,
            self._retry_failed,
        )

        def build() -> None:
            try:
                self._events.put(builder.run())
            except Interrupted as stop:
                note = f" ({stop})" if str(stop) else ""
                self._events.put(Failed(handle, f"its worker was stopped{note}. Run again to resume."))
            except BaseException as error:
                self._events.put(Failed(handle, describe_error(error), getattr(error, "results", {})))

        thread = threading.Thread(target=build, name=handle.name, daemon=True)
        self._running[handle.name] = handle, thread
        thread.start()

    def _next_event(self) -> Event:
        if self._is_cancelled():
            raise Interrupted
        try:
            return self._events.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return Idle()

    def _record_outcome(self, event: Finished | Failed) -> None:
        name = event.handle.name
        del self._running[name]
        self._ended.add(name)
        if isinstance(event, Finished):
            decision = event.decision
        else:
            before = self._planner.decisions.get(name) or self._planner.decide(event.handle)
            decision = dataclasses.replace(before, action="refused", reason=event.message, needs=(), absent=False)
        self._planner.update(decision, self._handles)

    def _stop_workers(self) -> None:
        if not self._running:
            return
        self._stop.requested.set()
        print("\nStopping: workers are saving their state. Interrupt again to stop at once.", file=sys.stderr)
        deadline = time.monotonic() + STOP_GRACE_SECONDS
        try:
            for _, thread in self._running.values():
                thread.join(max(deadline - time.monotonic(), 0))
        finally:
            self._stop.forced.set()
            for handle, thread in self._running.values():
                thread.join(_CLEAN_UP_SECONDS if self._compute.is_remote(handle) else 5)
