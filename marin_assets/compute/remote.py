"""Running a job on a cluster: send the bundle, have the back end make hosts, and monitor them until they exit."""

import contextlib
import math
import pathlib
import signal
import time
from collections.abc import Mapping, Sequence

from marin_assets import storage
from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.backend import Backend, Launch, Probe, shares_disk, unique_name
from marin_assets.compute.bundle import upload_bundle
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.job_request import JobRequest, OutOfTime, Suspended, WorkerKilled, WorkerLost
from marin_assets.compute.mailbox import Command, Mailbox, Message, bundle_path, open_mailbox
from marin_assets.compute.shared_disk import is_visible
from marin_assets.compute.variables import forwarded_variables
from marin_assets.errors import MarinError

_POLL_SECONDS = 0.5
_PEER_GRACE_SECONDS = 10


def run_remotely(
    request: JobRequest, backend: Backend, regions: Sequence[str], env: Mapping[str, str | None], cluster: Cluster
) -> list[int]:
    mailbox = open_mailbox(request.folder, request.lease.path, request.lease.holder)
    bundle, expirations = bundle_path(request.folder), request.lease.expirations
    try:
        digest, secrets = upload_bundle(request, forwarded_variables(env), shares_disk(cluster))
        bootstrap = pathlib.Path(__file__).with_name("bootstrap.py").read_text()
        launch = Launch(
            request=request,
            name=unique_name(request.handle.name),
            regions=regions,
            arguments=["-P", "-u", "-c", bootstrap, bundle, digest],
            secrets=secrets,
        )
        with mailbox.serving(request.count, request.lease):
            monitor = _JobMonitor(request, mailbox, cluster)
            try:
                with backend.launch(launch) as probe:
                    return monitor.follow(probe)
            finally:
                monitor.wait_for_files()
    except MarinError as error:
        request.lease.check()
        if request.lease.expirations == expirations:
            raise
        raise WorkerLost("its workers gave up while the coordinator was asleep or cut off") from error
    finally:
        with contextlib.suppress(OSError):
            for path in (bundle, storage.join(request.folder, "staged")):
                storage.remove(path)


class _JobMonitor:
    def __init__(self, request: JobRequest, mailbox: Mailbox, cluster: Cluster) -> None:
        self._request, self._mailbox, self._cluster = request, mailbox, cluster
        self._latest: dict[int, tuple[Message, float]] = {}
        self._statuses: dict[int, int] = {}
        self._errors: dict[int, MarinError] = {}
        self._command: Command = "run"
        self._is_out_of_time, self._resumed = False, 0.0
        self._waiting_since, self._kill_at, self._next_probe = time.monotonic(), math.inf, 0.0

    def follow(self, probe: Probe) -> list[int]:
        while not self._request.should_kill():
            self._poll(probe)
            self._update_command()
            # Once the job is ending, a host that has not come up yet is not waited for.
            if not [rank for rank in self._pending_ranks() if rank in self._latest or self._command == "run"]:
                break
            time.sleep(_POLL_SECONDS)
        if self._pending_ranks():
            with contextlib.suppress(OSError):
                self._mailbox.set_command("kill")
        if self._errors and not self._request.should_stop():
            # A host that failed takes the others with it, and must not be reported as one that was only lost.
            raise min(self._errors.values(), key=lambda error: isinstance(error, WorkerLost))
        if self._is_out_of_time and not self._request.should_stop():
            raise OutOfTime("its job reached the time limit")
        return [self._statuses.get(rank, -signal.SIGTERM) for rank in range(self._request.count)]

    def wait_for_files(self) -> None:
        """Wait until this machine sees what the hosts that have ended wrote to a shared disk."""
        for message, heard in self._latest.values() if storage.is_local(self._request.folder) else ():
            while message.status is not None and not is_visible(message.written):
                if time.monotonic() - heard > lease_seconds() or self._request.should_kill():
                    break
                time.sleep(_POLL_SECONDS)

    def _pending_ranks(self) -> list[int]:
        return [rank for rank in range(self._request.count) if rank not in self._statuses and rank not in self._errors]

    def _poll(self, probe: Probe) -> None:
        """The back end is asked first, so a host that it reports as ended has no messages still to come."""
        now, errors = time.monotonic(), {}
        if now >= self._next_probe:
            self._next_probe = now + lease_seconds() / 12
            errors = dict(probe(self._pending_ranks()))
        for message in self._mailbox.collect():
            self._read(message)
        for rank in self._pending_ranks():
            if isinstance(errors.get(rank), Suspended):
                self._waiting_since = self._resumed = now
            elif error := errors.get(rank) or self._timeout_error(rank, now):
                self._errors[rank] = error

    def _read(self, message: Message) -> None:
        rank = message.rank
        before = self._latest[rank][0] if rank in self._latest else None
        if before and before.boot != message.boot:
            if rank in self._pending_ranks():
                self._errors[rank] = WorkerLost(f"the machine of worker {rank} restarted")
            return
        if before and message.number <= before.number:
            return
        self._latest[rank] = message, time.monotonic()
        if self._request.worker.is_share:
            self._waiting_since = time.monotonic()  # Shares may take turns on a small cluster.
        for line in message.lines:
            self._request.on_line(line)
        if message.status is not None:
            self._statuses[rank] = message.status
            self._is_out_of_time |= message.is_out_of_time
            # A pod's kill is most often its memory limit. Slurm says so when it is, and its nodes have other killers.
            if message.status == -signal.SIGKILL and self._command == "run" and shares_disk(self._cluster):
                self._errors[rank] = WorkerKilled(f"worker {rank} was killed")

    def _timeout_error(self, rank: int, now: float) -> MarinError | None:
        if rank in self._latest:
            limit = 2 * lease_seconds()
            is_silent = now - max(self._latest[rank][1], self._resumed) > limit
            return WorkerLost(f"worker {rank} has been silent for {limit:g} seconds") if is_silent else None
        if now - self._waiting_since > 60 * self._cluster.wait_minutes:
            return MarinError(f"worker {rank} did not start within wait_minutes={self._cluster.wait_minutes:g}")
        return None

    def _update_command(self) -> None:
        """After one rank has ended badly, the others get a moment to say why, or to finish saving."""
        has_failed = self._errors or (any(self._statuses.values()) and not self._is_out_of_time)
        if has_failed and self._command == "run":
            has_running_peers = any(rank in self._latest for rank in self._pending_ranks())
            self._kill_at = min(self._kill_at, time.monotonic() + _PEER_GRACE_SECONDS * has_running_peers)
        should_stop = self._request.should_stop() or self._is_out_of_time
        command: Command = "kill" if time.monotonic() >= self._kill_at else "stop" if should_stop else "run"
        if command != self._command:
            self._mailbox.set_command(command)
            self._command = command
