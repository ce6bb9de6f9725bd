"""What a builder asks of a back end."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.store.lease import Lease
from marin_assets.compute.process import Flag
from marin_assets.compute.protocol import WorkerRequest
from marin_assets.compute.reservations import Reservation
from marin_assets.errors import MarinError

STOP_GRACE_SECONDS = 300
"""How long a worker that is asked to stop may take to save its state."""


class WorkerLost(MarinError):
    """A machine was preempted or lost. That is not a failure of the step, so it is restarted."""


class WorkerKilled(WorkerLost):
    """Something on this machine killed a worker. That may be for lack of memory, so it is restarted less often."""


class OutOfTime(WorkerLost):
    """A job reached its time limit. It goes on in a new one for as long as it makes progress."""


class Suspended(MarinError):
    """A back end's word that a host is silent only because the cluster has paused it."""


class DeviceFault(WorkerLost):
    """A device, the network or JAX's runtime failed or hung. Restarts go on only for as long as they make progress."""


class StopSignal:
    """Asks workers to save and stop, or, when that is not enough, kills them."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self.forced = threading.Event()


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    """One job: `count` workers that get the same `worker` request, each with a rank of its own."""

    handle: ArtifactStep
    worker: WorkerRequest
    count: int
    folder: str
    """The job's own folder within its attempt."""
    lease: Lease
    reservation: Reservation | None
    """Its share of this machine. Light steps and those on a cluster have none."""
    dagster_run: str | None
    on_line: Callable[[str], None]
    notify: Callable[[str], None]
    should_stop: Flag
    should_kill: Flag


def result_path(folder: str, rank: int) -> str:
    return storage.join(folder, f"{rank}.json")
