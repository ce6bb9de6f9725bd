"""The devices of a step that computes with JAX."""

from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import requested_devices
from marin_assets.lm.compile_cache import cache_compilations_in
from marin_assets.lm.devices import find_devices, start_jax, stop_jax


def claim_devices(job: Job) -> list[Any]:
    """This must be the worker's first use of JAX."""
    resources, rank = job.resources, job.rank
    # These count within CUDA_VISIBLE_DEVICES, which has the GPUs of all the job's ranks on this machine.
    gpus = list(range(rank.on_machine * resources.count, (rank.on_machine + 1) * resources.count))
    start_jax(resources.platform, rank.address, rank.count, rank.index, gpus if resources.platform == "gpu" else None)
    if rank.is_on_cluster:
        cache_compilations_in(storage.join(job.cache, "jax"), resources.platform)
    return find_devices(resources.platform, resources.variant, *requested_devices(resources))


def release_devices(job: Job) -> None:
    """Every process waits here, so all their files are written before any is hashed."""
    if job.rank.count > 1:
        stop_jax()
