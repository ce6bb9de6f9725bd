"""The compute setting: which cluster and region a command works with, and which steps go there."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.resources import count_processes, size_bytes
from marin_assets.artifacts.graph.sources import SourceState
from marin_assets.compute.backend import Backend, shares_disk
from marin_assets.compute.clusters import BACKENDS, Cluster
from marin_assets.compute.config_file import FILE_NAME, ConfigFile
from marin_assets.compute.gpus import ALL_ACCELERATORS, Gpus
from marin_assets.compute.job_request import JobRequest
from marin_assets.compute.local import check_accelerators, check_extras, machine_capacity, machine_gpus, run_locally
from marin_assets.compute.reservations import Claim, Reservation, own_affinity
from marin_assets.errors import MarinError
from marin_assets.fields import reject
from marin_assets.storage import buckets

THIS_MACHINE = Cluster(name="local", backend="local")
_LOCAL_DAGSTER = "http://127.0.0.1:3000"
_CORE_PARTS = 1024
"""A share of the cores is a whole number of these parts of a core, so that shares add up without rounding."""


@dataclass(frozen=True)
class Compute:
    cluster: Cluster = THIS_MACHINE
    region: str | None = None
    env: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    force_local: bool = False
    """Whether all steps run on this machine, although the store is the cluster's."""

    @classmethod
    def from_environment(cls, config: ConfigFile, environment: Mapping[str, str] = os.environ) -> "Compute":
        backend, region = environment.get("MARIN_COMPUTE"), environment.get("MARIN_REGION")
        if backend and backend not in BACKENDS:
            reject("MARIN_COMPUTE", backend, "one of " + ", ".join(map(repr, BACKENDS)))
        cluster = _choose_cluster(config, environment.get("MARIN_CLUSTER"), backend)
        if region and cluster is THIS_MACHINE:
            raise MarinError(f"the region {region} needs a cluster. Name one with --cluster or MARIN_CLUSTER.")
        return cls(cluster, cluster.region(region), {**config.env, **cluster.env}, force_local=backend == "local")

    @cached_property
    def backend(self) -> Backend:
        if self.cluster.backend == "slurm":
            from marin_assets.compute.slurm.backend import Slurm

            return Slurm(self.cluster)
        try:
            if self.cluster.backend == "kubernetes":
                from marin_assets.compute.kubernetes.backend import Kubernetes

                return Kubernetes(self.cluster, self.region)
            from marin_assets.compute.tpu.backend import TpuVms

            return TpuVms(self.cluster)
        except ImportError as error:
            name = self.cluster.backend
            raise MarinError(f"the cluster {self.cluster.name} needs the `{name}` extra. Install it.") from error

    @property
    def dagster(self) -> str | None:
        """The deployment that takes submitted runs. None if their coordinators are Slurm jobs."""
        named = (self.region and self.cluster.regions[self.region].dagster) or self.cluster.dagster
        return named or (None if self.cluster.backend == "slurm" else _LOCAL_DAGSTER)

    @property
    def has_backend(self) -> bool:
        return self.cluster.backend != "local"

    def is_remote(self, handle: ArtifactStep) -> bool:
        if self.force_local or not self.has_backend or handle.recipe.is_light:
            return False
        if shares_disk(self.cluster):
            return handle.resources.platform != "cpu" or not handle.recipe.needs_internet
        return self.cluster.backend == "kubernetes" or handle.resources.platform != "cpu"

    @cached_property
    def _gpus(self) -> Gpus:
        return machine_gpus()

    @cached_property
    def _capacity(self) -> tuple[float, int]:
        """The cores and bytes that steps beside the coordinator share. A pod has fewer than its machine."""
        (cores, memory), size = machine_capacity(), self.cluster.coordinator
        return min(cores, size.cpu or cores), min(memory, size_bytes(size.memory) or memory)

    def limits(self) -> tuple[float, ...]:
        """The cores, bytes, accelerators and slots on the cluster that steps share."""
        return (*self._capacity, len(self._gpus.usable) or 1, self.cluster.max_steps_at_once)

    def demand(self, handle: ArtifactStep) -> tuple[float, ...]:
        """What a step takes of each of the `limits`. One that asks for more than there is gets all of it."""
        if self.is_remote(handle):
            return (0, 0, 0, 1)
        resources, copies, limits = handle.resources, self.workers(handle), self.limits()
        accelerators = min({"cpu": 0, "gpu": copies * resources.count, "tpu": math.inf}[resources.platform], limits[2])
        cores = copies * (resources.cpu or handle.recipe.cores)
        if resources.platform == "gpu" and math.isinf(cores):
            cores = limits[0] * accelerators * _CORE_PARTS // (self._gpus.installed or 1) / _CORE_PARTS
        return (min(cores, limits[0]), min(copies * size_bytes(resources.ram), limits[1]), accelerators, 0)

    def reservation(self, handle: ArtifactStep, warn: Callable[[str], None]) -> Reservation | None:
        """The step's share of this machine, not yet acquired. None if it needs none."""
        if self.is_remote(handle) or handle.recipe.is_light:
            return None
        cores, memory, count, _ = self.demand(handle)
        choice = {"cpu": (), "gpu": self._gpus.usable, "tpu": (ALL_ACCELERATORS,)}[handle.resources.platform]
        claim = Claim(
            step=handle.name,
            process=os.getpid(),
            cores=cores,
            affinity=own_affinity(),
            memory=memory,
            accelerators=list(choice),
        )
        return Reservation(claim, min(int(count), len(choice)), *self._capacity, warn)

    def workers(self, handle: ArtifactStep) -> int:
        """Shards can be shared among any number, so here only as many start as their stated sizes allow."""
        count, resources, (cores, memory, accelerators, _) = count_workers(handle), handle.resources, self.limits()
        if self.is_remote(handle) or not handle.recipe.is_sharded:
            return count
        gpus = resources.count if resources.platform == "gpu" else 0
        sizes = ((cores, resources.cpu), (memory, size_bytes(resources.ram)), (accelerators, gpus))
        return max(1, min([count, *(int(whole // each) for whole, each in sizes if each)]))

    def check(self, handle: ArtifactStep, prefix: str) -> None:
        """Refuse a step that cannot run, before anything is created."""
        if not self.is_remote(handle):
            check_accelerators(handle.resources)
            check_extras(handle.recipe.extras)
            return
        if shares_disk(self.cluster):
            check_extras(handle.recipe.extras)
        elif buckets.cloud_of(prefix) is None:
            raise MarinError(
                f"workers on {self.cluster.name} cannot reach the store {prefix}. "
                f"Give the cluster a gs:// or s3:// `prefix` in {FILE_NAME}."
            )
        if handle.resources.platform == "tpu" and count_workers(handle) < count_processes(handle.resources):
            raise MarinError(
                f"it runs in one process, which cannot use the several hosts of {handle.resources.variant}"
            )
        together = handle.resources if handle.recipe.is_distributed else replace(handle.resources, replicas=1)
        self.backend.check(together, self.cluster.regions_for(handle.resources, self.region))

    def warnings(self, handle: ArtifactStep, prefix: str) -> list[str]:
        is_training = handle.recipe.kind == "checkpoint" and handle.recipe.is_distributed
        soft_delete = buckets.soft_delete_warning(prefix) if is_training else None
        return [*self._distance_warnings(handle, prefix), *filter(None, [soft_delete])]

    def _distance_warnings(self, handle: ArtifactStep, prefix: str) -> list[str]:
        regions = self.cluster.regions_for(handle.resources, self.region) if self.is_remote(handle) else []
        if not regions:
            return []
        has_own_prefix = self.region and self.cluster.regions[self.region].prefix
        location = buckets.bucket_location(prefix) or (self.region if has_own_prefix else None)
        far = [region for region in regions if location and not buckets.covers(location, region)]
        text = f"the store {prefix} is in {location} and this step may run in {', '.join(far)}"
        return [f"{text}. Traffic between regions is slower, and is charged for."] if far else []

    def run(self, request: JobRequest) -> list[int]:
        """Returns the workers' exit statuses, or raises `WorkerLost`."""
        if not self.is_remote(request.handle):
            return run_locally(request)
        from marin_assets.compute.remote import run_remotely

        regions = self.cluster.regions_for(request.handle.resources, self.region)
        return run_remotely(request, self.backend, regions, self.env, self.cluster)

    def prefetch(self, handle: ArtifactStep, sources: Mapping[str, SourceState], cache: str) -> None:
        """Workers that share this machine's disk find there what they would get from the internet."""
        if shares_disk(self.cluster) and self.is_remote(handle):
            handle.recipe.prefetch(sources, cache)


def count_workers(handle: ArtifactStep) -> int:
    return count_processes(handle.resources) if handle.recipe.is_distributed or handle.recipe.is_sharded else 1


def _choose_cluster(config: ConfigFile, name: str | None, backend: str | None) -> Cluster:
    where = config.path or f"{FILE_NAME}, as there is no such file here or in a folder above"
    if name and name not in config.clusters and name != THIS_MACHINE.name:
        known = f" Its clusters: {', '.join(config.clusters)}." if config.clusters else ""
        raise MarinError(f"there is no cluster {name} in {where}.{known}")
    if name:
        cluster = config.clusters.get(name, THIS_MACHINE)
        if backend and backend not in ("local", cluster.backend):
            raise MarinError(f"MARIN_COMPUTE is {backend}, but the back end of the cluster {name} is {cluster.backend}")
        return cluster
    if not backend or backend == "local":
        return THIS_MACHINE
    fitting = [cluster for cluster in config.clusters.values() if cluster.backend == backend]
    if not fitting:
        raise MarinError(f"MARIN_COMPUTE is {backend}, and no such cluster is in {where}. See docs/clusters.md.")
    if len(fitting) > 1:
        names = ", ".join(cluster.name for cluster in fitting)
        raise MarinError(f"MARIN_COMPUTE is {backend}, which fits {names}. Name one with --cluster or MARIN_CLUSTER.")
    return fitting[0]
