"""Trying what a run on a cluster needs, cheapest first. Each check returns what it found, or raises what to mend."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable

from marin_assets import storage
from marin_assets.artifacts.graph.handle import make_handle
from marin_assets.artifacts.graph.names import DEV
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.lease import open_lease
from marin_assets.artifacts.store.provenance import describe_machine
from marin_assets.artifacts.store.record import Record
from marin_assets.compute.placement import Compute
from marin_assets.errors import MarinError
from marin_assets.orchestration.building.coordinator import Coordinator
from marin_assets.orchestration.building.events import Failed, Finished, Notice
from marin_assets.steps.trial import Trial

_JOB_MINUTES = 5
"""Slurm fits a short job into gaps. A cold start from a shared disk can take minutes of it."""


class ClusterCheck:
    def __init__(self, store: Store, compute: Compute, notify: Callable[[str], None]) -> None:
        self._store, self._compute, self._notify = store, compute, notify
        self._name = f"cluster-check-{uuid.uuid4().hex[:8]}"
        self._folder = store.folder(self._name, DEV)
        self._record: Record | None = None

    def store(self) -> str:
        path = storage.join(self._folder.path, "trial")
        try:
            storage.write_bytes(path, b"trial")
            storage.read_bytes(path)
            storage.remove_file(path)
        except OSError as error:
            raise MarinError(f"{error}. It must exist, and let you write, read and delete.") from error
        return f"{self._store.prefix} can be written, read and deleted from"

    def locking(self) -> str:
        with contextlib.ExitStack() as stack:
            first, second = open_lease(self._folder.lock), open_lease(self._folder.lock)
            for lease in (first, second):
                stack.callback(lease.release)
            if not first.try_acquire() or second.try_acquire():
                raise MarinError("the store does not keep two builders apart. It must rename or write atomically.")
            first.confirm()
        return "one builder gets a lease, and a second does not"

    def access(self) -> str:
        return self._compute.backend.check_access(self._compute.region)

    def job(self, resources: ResourceConfig, wait_minutes: float) -> str:
        cluster = self._compute.cluster
        minutes = min(cluster.time_limit or _JOB_MINUTES, _JOB_MINUTES)
        cluster = dataclasses.replace(cluster, wait_minutes=wait_minutes, max_restarts=0, time_limit=minutes)
        compute = dataclasses.replace(self._compute, cluster=cluster)
        handle = make_handle(self._name, DEV, Trial(lock=self._folder.lock), resources)
        if not compute.is_remote(handle):
            raise MarinError("this cluster runs only TPU steps. Name a type to try, such as --device v6e-1.")
        for event in Coordinator(self._store, [handle], compute=compute).run():
            if isinstance(event, Notice) and not event.text.startswith("building"):
                self._notify(event.text)
            elif isinstance(event, Failed):
                raise MarinError(event.message.partition("\nLog: ")[0])
            elif isinstance(event, Finished):
                self._record = event.decision.record
        assert self._record
        return f"it computed on {self._record.summary['devices']} and wrote to the store"

    def environment(self) -> str:
        """After `job`."""
        assert self._record
        there, here = self._record.provenance["libraries"], describe_machine()["libraries"]
        found = f"Python {there['python']} and JAX {there['jax']} on {self._record.provenance['hardware']['host']}"
        differing = [
            f"{name} {there[name]} ({here[name]} here)" for name in there if here.get(name, there[name]) != there[name]
        ]
        advice = "Build the image from this environment if results must be the same on both."
        return f"{found}\nWorkers have {', '.join(differing)}. {advice}" if differing else found

    def clean_up(self) -> None:
        with contextlib.suppress(OSError, MarinError):
            for path in (self._folder.path, self._folder.lock):
                storage.remove(path.rpartition("/")[0])
