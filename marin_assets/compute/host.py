"""A worker's supervisor on a pod, a TPU VM or a Slurm node. It talks to the coordinator through the mailbox."""

import contextlib
import dataclasses
import math
import os
import queue
import signal
import socket
import sys
import threading
import time
import uuid
from typing import Any

from marin_assets import storage
from marin_assets.compute.archive import mirror
from marin_assets.compute.backend import EVICTED_STATUS, ORPHANED_STATUS
from marin_assets.compute.bundle import unmask_secrets, unpacked
from marin_assets.compute.installer import install_in_overlay, is_satisfied
from marin_assets.compute.job_request import result_path
from marin_assets.compute.mailbox import DiskMailbox, Message, open_mailbox
from marin_assets.compute.process import free_address, run_worker
from marin_assets.compute.protocol import WorkerResult, parse_line
from marin_assets.compute.shared_disk import is_visible, take_snapshot
from marin_assets.compute.slurm.allocation import node_address, stop_time
from marin_assets.errors import Interrupted, MarinError
from marin_assets.redaction import redactor

_TICK_SECONDS = 0.5
_ANSWER_SECONDS = 0.2
_BEATS_PER_LEASE = 10
_MEGASCALE_PORT = 8081
_MAX_PRINTED_CHARACTERS = 8000
"""A TPU VM's logger closes the pipe after a line of 64 KiB. The coordinator gets whole lines."""


def serve(folder: str, manifest: dict[str, Any]) -> int:
    """Returns 0 whenever the coordinator has been told how the worker ended, even if it failed."""
    rank = int(os.environ["MARIN_FIRST_RANK"]) + int(os.environ.get("JOB_COMPLETION_INDEX", 0))
    host = Host(folder, unmask_secrets(manifest), rank)
    signal.signal(signal.SIGTERM, lambda *_: host.evicted.set())
    return host.run()


class Host:
    def __init__(self, folder: str, manifest: dict[str, Any], rank: int) -> None:
        self._folder, self._manifest, self._rank = folder, manifest, rank
        self._mailbox, self._hide = open_mailbox(manifest["folder"], *manifest["lease"]), redactor()
        self._shared = manifest["shared"]
        self._stop_time = stop_time() if self._shared and self._shared["is_resumable"] else math.inf
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._boot, self._posted = f"{time.time_ns()}{uuid.uuid4().hex[:4]}", 0
        self._command, self._is_orphaned = "run", False
        self._done, self.evicted = threading.Event(), threading.Event()

    def run(self) -> int:
        self._poll_coordinator()
        if self._is_orphaned:
            return ORPHANED_STATUS
        self._post()
        heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)
        heartbeat.start()
        try:
            status = self._work()
        except Interrupted:
            status = -signal.SIGTERM
        except (MarinError, OSError) as error:
            failure = WorkerResult(status="failed", error=self._hide(str(error)))
            storage.write_json(result_path(self._mailbox.folder, self._rank), dataclasses.asdict(failure))
            status = 1
        self._done.set()
        heartbeat.join()
        if self._is_orphaned:
            return ORPHANED_STATUS
        if status and self.evicted.is_set():
            self._post()
            return EVICTED_STATUS
        self._post(status)
        if os.environ.get("MARIN_WATCHDOG"):
            self._wait_for_job_end()
        return 0

    def _should_stop(self) -> bool:
        return self._command == "stop" or self.evicted.is_set() or self._is_out_of_time()

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > self._stop_time

    def _should_kill(self) -> bool:
        return self._command == "kill" or self._is_orphaned

    def _work(self) -> int:
        self._wait_for_coordinator()
        request, needs = unpacked(self._manifest, self._folder)
        python = self._install(needs.lines)
        os.makedirs(directory := os.path.join(self._folder, mirror(self._manifest["directory"])), exist_ok=True)
        if self._shared:
            self._wait_for_shared_files()
        os.chdir(
            self._manifest["directory"] if self._shared and os.path.isdir(self._manifest["directory"]) else directory
        )
        count, address = self._manifest["count"], ""
        if count > 1 and not request.is_share and not (address := self._rendezvous(count)):
            return -signal.SIGTERM
        rank = {"index": self._rank, "count": count, "address": address, "is_on_cluster": True}
        request = dataclasses.replace(request, rank=rank, result=result_path(self._mailbox.folder, self._rank))
        return self._status_of(run_worker(request, self._on_line, self._should_stop, self._should_kill, python))

    def _status_of(self, exit_status: int) -> int:
        """A kill that a result explains, such as the watchdog's, must not pass for one from outside."""
        result = result_path(self._mailbox.folder, self._rank)
        return 1 if exit_status == -signal.SIGKILL and storage.exists(result) else exit_status

    def _wait_for_coordinator(self) -> None:
        """A job may leave the queue after its coordinator has died. Its worker would outlast that one's lease."""
        while isinstance(self._mailbox, DiskMailbox) and not self._mailbox.has_seen_heartbeat:
            if self._should_stop() or self._should_kill():
                raise Interrupted
            time.sleep(_ANSWER_SECONDS)
            self._poll_coordinator()

    def _wait_for_shared_files(self) -> None:
        """Until its caches agree with the coordinator's, a node could read an input as it was before a rebuild."""
        began, mailbox = time.monotonic(), self._mailbox
        while not is_visible(self._shared["snapshot"]):
            age = max(time.monotonic() - began, mailbox.age if isinstance(mailbox, DiskMailbox) else 0)
            if age > mailbox.lease_seconds:
                break
            if self._should_stop() or self._should_kill():
                raise Interrupted
            time.sleep(_TICK_SECONDS)
        if missing := [place for place in self._shared["places"] if not os.path.exists(place)]:
            raise MarinError(f"the node {socket.gethostname()} cannot see {missing[0]}. Put it on a shared disk.")

    def _install(self, lines: list[str]) -> str:
        """Returns the Python that has the project's dependencies."""
        if is_satisfied(lines):
            return sys.executable
        self._on_line("installing the project's dependencies" if self._rank == 0 else "")
        environment = os.path.join(self._folder, "environment")
        install_in_overlay(lines, environment, lambda: self._should_stop() or self._should_kill())
        return os.path.join(environment, "bin", "python")

    def _rendezvous(self, count: int) -> str:
        """Waiting here and not in JAX lets the last machine take longer to come than JAX would allow."""
        self._mailbox.check_in(self._rank, free_address(os.environ.get("MARIN_HOST_IP") or node_address()))
        while not self._mailbox.have_checked_in(count):
            if self._should_stop() or self._should_kill():
                return ""
            time.sleep(_TICK_SECONDS)
        if size := int(os.environ.get("MARIN_SLICE_HOSTS", 0)):
            os.environ.update(self._tpu_variables(size, count // size))
        return self._mailbox.addresses([0])[0]

    def _tpu_variables(self, size: int, slices: int) -> dict[str, str]:
        """What a TPU VM has in its metadata, and a pod has to be told."""
        own_slice, worker = divmod(self._rank, size)
        addresses = self._mailbox.addresses([0, *range(own_slice * size, (own_slice + 1) * size)])
        hosts = [address.rpartition(":")[0] for address in addresses]
        variables = {"TPU_WORKER_ID": str(worker), "TPU_WORKER_HOSTNAMES": ",".join(hosts[1:])}
        multislice = {
            "MEGASCALE_COORDINATOR_ADDRESS": f"{hosts[0]}:{_MEGASCALE_PORT}",
            "MEGASCALE_PORT": str(_MEGASCALE_PORT),
            "MEGASCALE_NUM_SLICES": str(slices),
            "MEGASCALE_SLICE_ID": str(own_slice),
        }
        return variables | (multislice if slices > 1 else {})

    def _on_line(self, line: str) -> None:
        self._lines.put(self._hide(line))
        if text := parse_line(line)[0].strip():
            with contextlib.suppress(OSError):
                os.write(1, self._hide(text)[:_MAX_PRINTED_CHARACTERS].encode(errors="replace") + b"\n")

    def _post(self, status: int | None = None) -> None:
        lines = [self._lines.get() for _ in range(self._lines.qsize())]
        self._posted += 1
        message = Message(rank=self._rank, boot=self._boot, number=self._posted, lines=lines, status=status)
        if status is not None and storage.is_local(self._mailbox.folder):
            places = [self._manifest["request"]["output"], result_path(self._mailbox.folder, self._rank)]
            message = dataclasses.replace(message, written=take_snapshot(places))
        self._mailbox.post(dataclasses.replace(message, is_out_of_time=bool(status) and self._is_out_of_time()))

    def _poll_coordinator(self) -> None:
        command = self._mailbox.command()
        self._command, self._is_orphaned = command or "kill", self._is_orphaned or command is None

    def _send_heartbeats(self) -> None:
        last_post = last_poll = time.monotonic()
        while not self._done.wait(_TICK_SECONDS) and not self._is_orphaned:
            now = time.monotonic()
            with contextlib.suppress(OSError):
                if now - last_poll >= self._mailbox.lease_seconds / 30:
                    last_poll = now
                    self._poll_coordinator()
                if not self._lines.empty() or now - last_post >= self._mailbox.lease_seconds / _BEATS_PER_LEASE:
                    last_post = now
                    self._post()

    def _wait_for_job_end(self) -> None:
        """When a TPU VM's host ends, it deletes its slice. The other hosts may still be working."""
        while not self._is_orphaned and not self.evicted.wait(self._mailbox.lease_seconds / _BEATS_PER_LEASE):
            with contextlib.suppress(OSError):
                self._poll_coordinator()
