"""Running a job on a cluster: send the bundle, have the back end make hosts, and follow them to their end."""

import contextlib
import math
import pathlib
import signal
import time
from collections.abc import Mapping, Sequence

from marin_assets import storage
from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.backend import Backend, Launch, Probe, unique_name
from marin_assets.compute.bundle import upload_bundle
from marin_assets.compute.mailbox import Command, Mailbox, Message
from marin_assets.compute.order import Order, WorkerLost
from marin_assets.compute.variables import forwarded_variables
from marin_assets.errors import MarinError

_POLL_SECONDS = 0.5
_PEER_GRACE_SECONDS = 10


def run_remotely(
    order: Order, backend: Backend, regions: Sequence[str], env: Mapping[str, str | None], wait_minutes: float
) -> list[int]:
    mailbox, lapses = Mailbox(order.folder), order.lease.lapses
    try:
        digest, secrets = upload_bundle(order, forwarded_variables(env))
        mailbox.set_command("run")
        bootstrap = pathlib.Path(__file__).with_name("bootstrap.py").read_text()
        launch = Launch(
            order=order,
            name=unique_name(order.handle.name),
            regions=regions,
            arguments=["-P", "-u", "-c", bootstrap, mailbox.bundle, digest],
            secrets=secrets,
        )
        with backend.launch(launch) as probe:
            return _Watch(order, mailbox, probe, wait_minutes).follow()
    except MarinError as error:
        order.lease.check()
        if order.lease.lapses == lapses:
            raise
        raise WorkerLost("its workers gave up while the coordinator was asleep or cut off") from error
    finally:
        with contextlib.suppress(OSError):
            for name in ("command", "bundle.tar.gz", "staged"):
                storage.remove(storage.join(order.folder, name))


class _Watch:
    def __init__(self, order: Order, mailbox: Mailbox, probe: Probe, wait_minutes: float) -> None:
        self._order, self._mailbox, self._probe, self._wait_minutes = order, mailbox, probe, wait_minutes
        self._latest: dict[int, tuple[Message, float]] = {}
        self._statuses: dict[int, int] = {}
        self._troubles: dict[int, MarinError] = {}
        self._command: Command = "run"
        self._waiting_since, self._kill_at, self._next_probe = time.monotonic(), math.inf, 0.0

    def follow(self) -> list[int]:
        while not self._order.should_kill():
            self._look()
            self._steer()
            # Once the job is ending, a host that has not come up yet is not waited for.
            if not [rank for rank in self._unsettled() if rank in self._latest or self._command == "run"]:
                break
            time.sleep(_POLL_SECONDS)
        if self._troubles and not self._order.should_stop():
            # A host that failed takes the others with it, and must not pass for one that was merely lost.
            raise min(self._troubles.values(), key=lambda error: isinstance(error, WorkerLost))
        return [self._statuses.get(rank, -signal.SIGTERM) for rank in range(self._order.count)]

    def _unsettled(self) -> list[int]:
        return [rank for rank in range(self._order.count) if rank not in self._statuses and rank not in self._troubles]

    def _look(self) -> None:
        """The back end is asked first. A host that it calls ended has posted all that it ever will."""
        now, verdicts = time.monotonic(), {}
        if now >= self._next_probe:
            self._next_probe = now + lease_seconds() / 12
            verdicts = dict(self._probe(self._unsettled()))
        for message in self._mailbox.collect():
            self._read(message)
        for rank in self._unsettled():
            if error := verdicts.get(rank) or self._overdue(rank, now):
                self._troubles[rank] = error

    def _read(self, message: Message) -> None:
        rank = message.rank
        before = self._latest[rank][0] if rank in self._latest else None
        if before and before.boot != message.boot:
            if rank in self._unsettled():
                self._troubles[rank] = WorkerLost(f"the machine of worker {rank} restarted")
            return
        if before and message.number <= before.number:
            return
        self._latest[rank] = message, time.monotonic()
        if self._order.request.is_share:
            self._waiting_since = time.monotonic()  # Shares may take turns on a small cluster.
        for line in message.lines:
            self._order.on_line(line)
        if message.status is not None:
            self._statuses[rank] = message.status

    def _overdue(self, rank: int, now: float) -> MarinError | None:
        if rank in self._latest:
            limit = 2 * lease_seconds()
            is_silent = now - self._latest[rank][1] > limit
            return WorkerLost(f"worker {rank} has been silent for {limit:g} seconds") if is_silent else None
        if now - self._waiting_since > 60 * self._wait_minutes:
            return MarinError(f"worker {rank} did not start within wait_minutes={self._wait_minutes:g}")
        return None

    def _steer(self) -> None:
        """After one rank has ended badly, the others get a moment to say why, or to finish saving."""
        if (self._troubles or any(self._statuses.values())) and self._command == "run":
            is_anyone_left = any(rank in self._latest for rank in self._unsettled())
            self._kill_at = min(self._kill_at, time.monotonic() + _PEER_GRACE_SECONDS * is_anyone_left)
        command: Command = (
            "kill" if time.monotonic() >= self._kill_at else "stop" if self._order.should_stop() else "run"
        )
        if command != self._command:
            self._mailbox.set_command(command)
            self._command = command
