"""Building one artifact: take the lease, decide again, get a share of the machine, and make attempts."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

from marin_assets.artifacts.planning.decision import BUILDS, Decision, record_warnings
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.planning.resuming import Build
from marin_assets.artifacts.store import earlier_work
from marin_assets.artifacts.store.damage import kind_of_damage, note_damage
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.lease import Lease, hold_lease
from marin_assets.artifacts.store.record import Record
from marin_assets.compute.job_request import WorkerLost
from marin_assets.compute.reservations import Reservation
from marin_assets.errors import Interrupted, MarinError
from marin_assets.orchestration.building.attempt import AttemptRun, BuildContext, Disturbed
from marin_assets.orchestration.building.events import Finished, Notice
from marin_assets.orchestration.building.restarts import Restarts

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 5


@dataclass(frozen=True)
class Builder(BuildContext):
    retry_failed: bool

    def run(self) -> Finished:
        """Raises `Interrupted` if the run was stopped, and `MarinError` if the build failed."""
        reservation = self.compute.reservation(self.handle, self._warn)
        try:
            while not (finished := self._try_build(reservation)):
                assert reservation is not None
                self._wait_for_turn(reservation)
            return finished
        finally:
            if reservation:
                reservation.release()

    @property
    def _folder(self) -> Folder:
        return self.store.folder(self.handle.name, self.handle.version)

    def _try_build(self, reservation: Reservation | None) -> Finished | None:
        """None if it must be built, and the machine has no room for it yet."""
        with hold_lease(self._folder, self._waiter(reservation)) as (folder, lease):
            started = time.monotonic()
            earlier_work.finish_commit(folder, self.handle.recipe.costly_files)
            # Another builder may have got there first, and sources may have changed while this one waited.
            decision = self._decide()
            while decision.action == "restore":
                decision = self._restore(folder, decision)
            if decision.action == "cached":
                return Finished(self.handle, decision)
            if decision.action in BUILDS and reservation and not reservation.try_acquire():
                return None
            record = self._build_with_restarts(folder, decision, lease, reservation)
            warnings = tuple(record_warnings(self.handle, record))
            done = Decision(
                self.handle, decision.folder, "cached", "up to date", record, record.sources, warnings=warnings
            )
            return Finished(self.handle, done, time.monotonic() - started)

    def _wait_for_turn(self, reservation: Reservation) -> None:
        """It waits without the lease, as a step that is ahead may start a run of its own that needs this artifact.

        So someone else may build it meanwhile, which ends the wait too.
        """
        stored, said, next_look = self._stored_attempt(), "", 0.0
        while not reservation.try_acquire():
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _LOOK_SECONDS
                if reservation.obstacle != said:
                    self.emit(Notice(self.handle, said := reservation.obstacle))
                if self._stored_attempt() != stored:
                    return
            self._pause()

    def _stored_attempt(self) -> str | None:
        """Whatever is wrong with the store is reported when the build is decided."""
        with contextlib.suppress(OSError, MarinError):
            if record := self._folder.readable_record():
                return record.attempt
        return None

    def _pause(self) -> None:
        if self.stop.requested.wait(_POLL_SECONDS):
            raise Interrupted

    def _warn(self, text: str) -> None:
        self.emit(Notice(self.handle, f"warning: {text}"))

    def _restore(self, folder: Folder, decision: Decision) -> Decision:
        self._note_damage(folder, decision)
        is_restored = earlier_work.restore(folder, decision.attempt, self.handle.recipe.costly_files)
        if not is_restored and (record := folder.readable_record(withdrawn=True)):
            note_damage(folder, record.attempt, "size")
        return self._decide()

    def _note_damage(self, folder: Folder, decision: Decision) -> None:
        if decision.is_damaged and (record := folder.readable_record()):
            note_damage(folder, record.attempt, kind_of_damage(folder, record, self.store.hashes))

    def _decide(self) -> Decision:
        return Planner(self.store, retry_failed=self.retry_failed, known=self.ancestors).decide(self.handle)

    def _waiter(self, reservation: Reservation | None) -> Callable[[], None]:
        notices = [Notice(self.handle, "another run is building it; waiting for that")]

        def wait() -> None:
            if notices:
                self.emit(notices.pop())
            if reservation:
                reservation.release()  # The other run does the work.
            self._pause()

        return wait

    def _build_with_restarts(
        self, folder: Folder, decision: Decision, lease: Lease, reservation: Reservation | None
    ) -> Record:
        """Each restart is a new attempt, so a worker that was wrongly presumed dead cannot write to its files."""
        for warning in self.compute.warnings(self.handle, self.store.prefix):
            self._warn(warning)
        self._note_damage(folder, decision)
        restarts, cause = Restarts(self.compute.cluster.max_restarts, self.handle.recipe), ""
        tolerated: frozenset[str] = frozenset()
        while True:
            if decision.action not in BUILDS:
                raise MarinError(decision.reason)
            run = AttemptRun(self, folder, lease, reservation, decision, tolerated)
            try:
                return run.run(cause or decision.reason)
            except (WorkerLost, Disturbed) as loss:
                if self.stop.requested.is_set():
                    raise Interrupted from loss
                cause = restarts.take(loss, folder.last_attempt())
                tolerated |= getattr(loss, "maybe_own", frozenset())
                decision = self._next_attempt(folder, decision, run.build)

    def _next_attempt(self, folder: Folder, decision: Decision, build: Build) -> Decision:
        """A restart keeps the sources as they were first seen, and goes on from the attempt that was lost."""
        last = folder.last_attempt()
        return dataclasses.replace(
            decision, attempt=last if last and build.fits(last) and not build.obstacle(last) else None
        )
