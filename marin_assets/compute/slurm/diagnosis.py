"""What became of a Slurm job's workers, and whether a new job would help."""

import contextlib
import glob
import math
import os
import re
import signal
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.backend import EVICTED_STATUS, ORPHANED_STATUS, Launch
from marin_assets.compute.job_request import OutOfTime, Suspended, WorkerKilled, WorkerLost
from marin_assets.compute.slurm import commands
from marin_assets.compute.slurm.commands import SlurmJob
from marin_assets.errors import MarinError
from marin_assets.redaction import redact

_LOSSES = {"PREEMPTED": "was preempted", "NODE_FAIL": "lost a node", "BOOT_FAIL": "got a node that did not boot"}
_HOPELESS = re.compile(r"Partition(Config|TimeLimit)|BadConstraints|Invalid(Account|QOS)|\w+PerJob(Limit)?$")
_OUT_OF_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory|Exceeded job memory limit")
_QUIET_SECONDS = 15
_TAIL_BYTES = 1 << 14


class Queue:
    """All steps of a run share one `squeue`, four times a lease, since each call loads the controller."""

    def __init__(self) -> None:
        self._lock, self._asked = threading.Lock(), -math.inf
        self._answer: tuple[float, dict[tuple[str, int], SlurmJob]] = (-math.inf, {})

    def jobs(self, since: float) -> dict[tuple[str, int], SlurmJob] | None:
        """By id and task. None if there is no answer from after `since`: jobs outlive a controller that is down."""
        with self._lock:
            if time.monotonic() - self._asked > lease_seconds() / 4:
                self._asked = time.monotonic()
                with contextlib.suppress(MarinError):
                    self._answer = self._asked, {(job.id, job.task): job for job in commands.own_jobs()}
            return self._answer[1] if self._answer[0] > since else None


@dataclass(frozen=True)
class _Place:
    id: str
    task: int | None

    def __str__(self) -> str:
        return self.id if self.task is None else f"{self.id}_{self.task}"


class JobWatch:
    def __init__(self, queue: Queue, launch: Launch, output: str) -> None:
        """The names of the files with Slurm's output start with `output`."""
        self._queue, self._launch, self._output = queue, launch, output
        self._places: dict[int, _Place] = {}
        self._submitted = math.inf
        self._reported: set[str] = set()
        self._unexplained_since: dict[_Place, float] = {}
        self.ids: list[str] = []

    def add(self, job_id: str, ranks: range, *, is_array: bool) -> None:
        self.ids.append(job_id)
        self._places |= {rank: _Place(job_id, task if is_array else None) for task, rank in enumerate(ranks)}
        self._submitted = time.monotonic()

    def probe(self, ranks: Collection[int]) -> dict[int, MarinError]:
        if (jobs := self._queue.jobs(self._submitted)) is None:
            return {}
        places = {self._places[rank] for rank in ranks}
        errors = {place: self._diagnose(place, jobs.get((place.id, place.task or 0))) for place in places}
        return {rank: error for rank in ranks if (error := errors[self._places[rank]])}

    def _diagnose(self, place: _Place, job: SlurmJob | None) -> MarinError | None:
        what = f"its Slurm job {place}"
        if job is None or job.state == "COMPLETED":
            # Its last messages may still be on their way, and they say more than Slurm can.
            if time.monotonic() - self._unexplained_since.setdefault(place, time.monotonic()) < lease_seconds():
                return None
            if not (job := job or commands.recorded_job(str(place))) or not job.has_ended:
                return WorkerLost(f"{what} has left the queue without a word")
        if job.state == "PENDING":
            return self._diagnose_wait(what, job)
        if job.state in ("SUSPENDED", "STOPPED"):
            self._say_once(f"Slurm has suspended the job {place.id}; waiting for it to go on")
            return Suspended()
        return self._diagnose_end(what, job) if job.has_ended else None

    def _diagnose_wait(self, what: str, job: SlurmJob) -> MarinError | None:
        reason = job.reason
        # The reason is that of one partition only. Without accounting, a job may be blamed for having no account.
        may_pass = "," in job.partition or (reason == "InvalidAccount" and not job.account)
        if _HOPELESS.match(reason) and not may_pass:
            return MarinError(f"{what} can never start ({reason}). Ask for less, or change the cluster's settings.")
        if reason != "None" and time.monotonic() - self._submitted > _QUIET_SECONDS:
            self._say_once(f"waiting in Slurm's queue: {reason}")
        return None

    def _diagnose_end(self, what: str, job: SlurmJob) -> MarinError:
        # `srun` reports a task that a signal ended as a shell would.
        status = job.wait_status >> 8 or (job.wait_status and 128 + job.wait_status % 128)
        if job.state in _LOSSES:
            return WorkerLost(f"{what} {_LOSSES[job.state]}")
        if job.state == "TIMEOUT":
            return OutOfTime(f"{what} reached the time limit")
        if job.state == "CANCELLED":
            return MarinError(f"{what} was cancelled")
        if job.state == "DEADLINE":
            return MarinError(f"{what} missed the --deadline in the cluster's `options`")
        if error := self.explain_kill(job.state == "OUT_OF_MEMORY"):
            return error
        if status == ORPHANED_STATUS:
            return WorkerLost(f"{what} lost touch with its coordinator")
        if status in (EVICTED_STATUS, 128 + signal.SIGTERM):
            return WorkerLost(f"{what} was told to leave its node")
        if status == 128 + signal.SIGKILL:
            return WorkerKilled(f"a task of {what} was killed")
        return MarinError(f"{what} exited with status {status} and left no result{self._last_words()}")

    def explain_kill(self, is_known: bool = False) -> MarinError | None:
        """The error, if Slurm has killed a worker for lack of memory."""
        if is_known or any(map(_OUT_OF_MEMORY.search, self._slurms_lines())):
            return MarinError(f"its Slurm job {self.ids[0]} ran out of memory. Ask for more with ram=.")
        return None

    def _tails(self) -> list[str]:
        paths = sorted(glob.glob(glob.escape(self._output) + "-*.out"), key=os.path.getmtime)
        tails = [storage.read_bytes(path, max(os.path.getsize(path) - _TAIL_BYTES, 0)) for path in paths]
        return [line for tail in tails for line in tail.decode(errors="replace").splitlines()]

    def _slurms_lines(self) -> list[str]:
        return [line for line in self._tails() if re.search(r"^srun: |slurmstepd|^\[.*\] error: ", line)]

    def _last_words(self) -> str:
        if lines := [line for line in self._tails() if line.strip()][-5:]:
            return ". Its last output:\n" + redact("\n".join(lines))
        return f", nor any output. Every node must see {os.path.dirname(self._output)}."

    def _say_once(self, text: str) -> None:
        if text not in self._reported:
            self._reported.add(text)
            self._launch.request.notify(text)
