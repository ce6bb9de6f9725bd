"""Bringing targets up to date, like `make -k -j`: independent builds run side by side, and one failure stops only
what depends on it.

The steps of a Dagster run that share a process share a coordinator too, so each artifact is planned and built once.
"""

import multiprocessing
import operator
import queue
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field

from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.compute.job_request import STOP_GRACE_SECONDS, StopSignal
from marin_assets.compute.placement import Compute
from marin_assets.errors import Interrupted
from marin_assets.orchestration.building.agenda import Agenda, Outcome
from marin_assets.orchestration.building.artifact import Builder
from marin_assets.orchestration.building.events import Event, Failed, Idle, Notice, Started, Stopped

_POLL_SECONDS = 1
_CLEAN_UP_SECONDS = 25


@dataclass(frozen=True)
class _BuildEnded:
    """Tells a build's own outcome from one that a plan gave for the same artifact earlier."""

    outcome: Outcome | Stopped


@dataclass(eq=False)
class _Caller:
    """One call of `Coordinator.run`."""

    targets: dict[str, ArtifactStep]
    lineage: list[str]
    events: "queue.SimpleQueue[Event | _BuildEnded | None]" = field(default_factory=queue.SimpleQueue)
    """Ends with None."""
    builds: dict[str, tuple[ArtifactStep, threading.Thread]] = field(default_factory=dict)
    stop: StopSignal = field(default_factory=StopSignal)
    waiting_for: str = ""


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
        failures: Mapping[str, str] | None = None,
    ) -> None:
        """`targets` are planned together, at the first call of `run`. `failures` are not tried again."""
        self._store, self._targets, self._is_planned = store, targets, False
        self._retry_failed, self._dagster_run, self._is_cancelled = retry_failed, dagster_run, is_cancelled
        self._compute = compute = compute or Compute()
        planner = Planner(store, retry_failed=retry_failed, check=lambda step: compute.check(step, store.prefix))
        self._agenda = Agenda(planner, {} if failures is None else failures)
        self._lock = threading.Lock()
        self._callers: list[_Caller] = []
        self._callers_of: dict[str, list[_Caller]] = defaultdict(list)
        self._unreported: dict[str, Outcome] = {}
        self._demands: dict[str, tuple[float, ...]] = {}
        self._running: dict[str, tuple[float, ...]] = {}
        self._is_stopped = self._has_announced_stop = False

    def run(self, targets: Sequence[ArtifactStep] | None = None) -> Generator[Event]:
        """Build some targets, by default all. Yields one `Finished` or `Failed` for each artifact that it reaches.

        Several threads may call it at once. An artifact's events then go to only one of those that need it.
        If the iteration is interrupted, its workers are asked to save and stop before it ends.
        """
        targets = self._targets if targets is None else targets
        caller = _Caller({handle.name: handle for handle in targets}, [handle.name for handle in lineage(targets)])
        try:
            self._join(caller)
            while (event := self._next_event(caller)) is not None:
                yield event.outcome if isinstance(event, _BuildEnded) else event
                if isinstance(event, _BuildEnded) and not isinstance(event.outcome, Stopped):
                    self._end_build(caller, event.outcome)
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._stop_builds(caller)
            raise
        finally:
            self._stop_builds(caller)
            self._leave(caller)

    def outcome(self, name: str) -> Outcome | None:
        """None for an artifact that was not needed, or whose inputs failed."""
        return self._agenda.outcomes.get(name)

    @property
    def is_building(self) -> bool:
        return any(caller.builds for caller in list(self._callers))

    def stop(self) -> None:
        """Interrupt every call of `run`, from another thread. The second time, workers are not left to save."""
        was_stopped, self._is_stopped = self._is_stopped, True
        for caller in list(self._callers):
            caller.stop.requested.set()
            caller.events.put(Idle())
            if was_stopped:
                caller.stop.forced.set()

    def _join(self, caller: _Caller) -> None:
        with self._lock:
            self._check_stop()
            new = [*([] if self._is_planned else self._targets), *caller.targets.values()]
            outcomes, self._is_planned = self._agenda.add(new), True
            self._callers.append(caller)
            for name in caller.lineage:
                callers = self._callers_of[name]
                callers.insert(0 if name in caller.targets else len(callers), caller)
                if (unreported := self._unreported.pop(name, None)) and unreported is self.outcome(name):
                    caller.events.put(unreported)
            self._advance(outcomes)

    def _leave(self, caller: _Caller) -> None:
        if caller in self._callers:
            with self._lock:
                self._release(caller)
                self._advance([])

    def _release(self, caller: _Caller) -> None:
        if caller in self._callers:
            self._callers.remove(caller)
            for name in caller.lineage:
                self._callers_of[name].remove(caller)
            caller.events.put(None)

    def _end_build(self, caller: _Caller, outcome: Outcome) -> None:
        with self._lock:
            del caller.builds[outcome.handle.name], self._running[outcome.handle.name]
            self._advance(self._agenda.end(outcome))

    def _advance(self, outcomes: list[Outcome]) -> None:
        """Report what is known by now, start what is ready, and let go of the callers that are served."""
        for outcome in outcomes:
            if callers := self._callers_of[outcome.handle.name]:
                callers[0].events.put(outcome)
            else:
                self._unreported[outcome.handle.name] = outcome
        too_large = set()
        for name, handle in list(self._agenda.ready.items()):
            if (callers := self._callers_of[name]) and not (self._is_stopped or callers[0].stop.requested.is_set()):
                if name not in self._demands:
                    self._demands[name] = self._compute.demand(handle)
                if self._demands[name] not in too_large and self._fits(self._demands[name]):
                    self._start(handle, callers[0])
                else:
                    too_large.add(self._demands[name])
        for caller in list(self._callers):
            if not caller.builds and caller.targets.keys().isdisjoint(self._agenda.pending):
                self._release(caller)

    def _fits(self, demand: tuple[float, ...]) -> bool:
        used = map(sum, zip(demand, *self._running.values(), strict=True))
        return all(map(operator.le, used, self._compute.limits()))

    def _start(self, handle: ArtifactStep, caller: _Caller) -> None:
        ancestors = {other.name: self._agenda.decisions[other.name] for other in lineage(handle.inputs)}
        emit = caller.events.put
        builder = Builder(
            handle, self._store, self._compute, ancestors, self._dagster_run, emit, caller.stop, self._retry_failed
        )

        def build() -> Outcome | Stopped:
            try:
                return builder.run()
            except Interrupted as stop:
                note = f" ({stop})" if str(stop) else ""
                by_others = Failed(handle, f"its worker was stopped{note}. Run again to resume.")
                return Stopped(handle, str(stop)) if caller.stop.requested.is_set() else by_others
            except BaseException as error:
                return Failed(handle, describe_error(error), getattr(error, "results", {}))

        thread = threading.Thread(target=lambda: emit(_BuildEnded(build())), name=handle.name, daemon=True)
        self._agenda.start(handle.name)
        emit(Started(handle))
        thread.start()
        caller.builds[handle.name], self._running[handle.name] = (handle, thread), self._demands[handle.name]

    def _check_stop(self) -> None:
        if self._is_stopped or self._is_cancelled():
            raise Interrupted

    def _next_event(self, caller: _Caller) -> Event | _BuildEnded | None:
        self._check_stop()
        try:
            return caller.events.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return self._say_why_waiting(caller) or Idle()

    def _say_why_waiting(self, caller: _Caller) -> Notice | None:
        if caller.builds:
            return None
        with self._lock:
            running = next((name for name in caller.lineage if name in self._running), None)
            ready = next((self._agenda.ready[name] for name in caller.lineage if name in self._agenda.ready), None)
        if running:
            reason = f"{running}, which another step is building"
        elif ready:
            lacking = "a slot on the cluster" if self._compute.is_remote(ready) else "cores, memory or accelerators"
            reason = f"{lacking}, which other steps of this run have"
        else:
            return None
        is_new, caller.waiting_for = reason != caller.waiting_for, reason
        return Notice(next(iter(caller.targets.values())), f"waiting for {reason}") if is_new else None

    def _stop_builds(self, caller: _Caller) -> list[Event]:
        """Returns the events that the caller has not had yet."""
        caller.stop.requested.set()
        try:
            self._let_workers_save(caller)
        finally:
            caller.stop.forced.set()
            for handle, thread in list(caller.builds.values()):
                thread.join(_CLEAN_UP_SECONDS if self._compute.is_remote(handle) else 5)
            self._abandon_builds(caller)
        left = filter(None, (caller.events.get() for _ in range(caller.events.qsize())))
        return [each.outcome if isinstance(each, _BuildEnded) else each for each in left]

    def _let_workers_save(self, caller: _Caller) -> None:
        # In a step's own process, one Ctrl-C arrives twice: from the terminal, and from Dagster's executor.
        expects_echo, deadline = multiprocessing.parent_process() is not None, time.monotonic() + STOP_GRACE_SECONDS
        while any(thread.is_alive() for _, thread in list(caller.builds.values())) and time.monotonic() < deadline:
            try:
                if not self._has_announced_stop:
                    self._has_announced_stop = True
                    print(
                        "\nStopping: workers are saving their state. Interrupt again to stop at once.", file=sys.stderr
                    )
                # An interrupt during `Thread.join` makes Python 3.11 take the thread for ended.
                if caller.stop.forced.wait(0.05):
                    return
            except BaseException:
                if not expects_echo:
                    raise
                expects_echo = False

    def _abandon_builds(self, caller: _Caller) -> None:
        """Other steps that wait for one of them must not wait forever. When all stop, nothing is planned again."""
        builds, caller.builds = caller.builds, {}
        if builds and not self._is_stopped and len(self._callers) > 1:
            with self._lock:
                for name, (handle, _) in builds.items():
                    del self._running[name]
                    self._advance(self._agenda.end(Failed(handle, "the step that was building it was stopped")))
