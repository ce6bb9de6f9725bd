"""The interface of the clusters' back ends: create machines, report their state, and delete them."""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.job_request import JobRequest
from marin_assets.errors import MarinError

OWNER_LABEL, OWNER = "managed-by", "marin-assets"
EVICTED_STATUS, ORPHANED_STATUS = 75, 76
"""How a host exits when its own machine told it to stop, and when it has lost its coordinator."""

Probe = Callable[[Collection[int]], Mapping[int, MarinError]]
"""Says which of some ranks will never report again, and why. The error is a `WorkerLost` if a restart may help."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    request: JobRequest
    name: str
    regions: Sequence[str]
    arguments: Sequence[str]
    """For each host's Python. They hold no secret."""
    secrets: Mapping[str, str] = field(repr=False)
    """Each host's environment variables."""


@dataclass(frozen=True, kw_only=True)
class ClusterResource:
    """A Kubernetes Job, a queued resource or a Slurm job that marin-assets created."""

    name: str
    place: str
    lease: str
    holder: str
    run: str


class Backend(Protocol):
    def check(self, resources: ResourceConfig, regions: Sequence[str]) -> None:
        """Raise if the request is impossible."""

    def check_access(self, region: str | None) -> str:
        """Try the credentials and rights, at no cost. Returns what it found, or raises what to mend."""

    def launch(self, launch: Launch) -> AbstractContextManager[Probe]:
        """Start the hosts, and delete everything again at the end of the block."""

    def owned(self, prefixes: Collection[str]) -> list[ClusterResource]:
        """What marin-assets created. A back end whose service does not say looks in the stores at `prefixes`."""

    def delete(self, owned: ClusterResource) -> None:
        """Ask for it to be deleted, without waiting."""

    def put_secret(self, name: str, values: Mapping[str, str]) -> None:
        """Keep variables for a run that has not started yet."""

    def take_secret(self, name: str) -> Mapping[str, str]:
        """Those of its variables that the run's launcher has not set already."""

    def delete_secret(self, name: str) -> None: ...


def shares_disk(cluster: Cluster) -> bool:
    """Whether its hosts see this user's files and Python environment at the same paths. They may have no internet."""
    return cluster.backend == "slurm"


def unique_name(text: str) -> str:
    """A name that both Kubernetes and Google Cloud accept, with room for their suffixes."""
    words = "".join(c if c.isascii() and c.isalnum() else " " for c in text.lower())[-28:].split()
    return "-".join(["marin", *words, uuid.uuid4().hex[:8]])
