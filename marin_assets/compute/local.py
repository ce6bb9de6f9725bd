"""The local back end: each worker is a subprocess of the coordinator."""

import dataclasses
import glob
import importlib.metadata
import math
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from marin_assets import storage
from marin_assets.artifacts.graph.resources import ResourceConfig, count_processes, machine_cores
from marin_assets.compute.gpus import ALL_ACCELERATORS, VISIBLE_GPUS, Gpus
from marin_assets.compute.job_request import JobRequest, WorkerKilled, result_path
from marin_assets.compute.process import free_address, run_worker
from marin_assets.errors import MarinError

_PEER_GRACE_SECONDS = 3
_DEVICE_FILES = {"gpu": ("/dev/nvidia[0-9]*", "/dev/dxg"), "tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")}


def machine_capacity() -> tuple[int, int]:
    """The cores and the bytes of memory that workers share."""
    return machine_cores(), psutil.virtual_memory().total


def machine_gpus() -> Gpus:
    return Gpus.from_device_files(_device_files("gpu"))


def _device_files(platform: str) -> list[str]:
    return [path for pattern in _DEVICE_FILES[platform] for path in glob.glob(pattern)]


def check_accelerators(resources: ResourceConfig) -> None:
    """Refuse a request for a device that this machine lacks, before any of its inputs are built."""
    if resources.platform == "cpu":
        return
    if not _device_files(resources.platform):
        raise MarinError(
            f"it asks for a {resources.platform.upper()}, and this machine has none. Run it on one that does, "
            "pick a cluster with --cluster, or set resources=ResourceConfig.with_cpu()."
        )
    if resources.platform == "tpu" and (hosts := count_processes(resources)) > 1:
        raise MarinError(f"its TPUs are spread over {hosts} machines. Pick a cluster with --cluster.")


def check_extras(extras: Sequence[str]) -> None:
    for extra in extras:
        from marin_assets.compute.requirements import own_requirements

        try:
            for requirement in own_requirements([extra]):
                importlib.metadata.distribution(requirement.name)
        except importlib.metadata.PackageNotFoundError as error:
            raise MarinError(
                f"it needs the `{extra}` extra, and {error.name} is missing. "
                f"In a checkout, run `make install-{extra}`; otherwise add it where you install marin-assets."
            ) from None


def _worker_variables(request: JobRequest, index: int) -> dict[str, str]:
    """Ranks that train together see all of their job's GPUs, and pick by `on_machine`. A shard sees only its own."""
    reservation, resources = request.reservation, request.handle.resources
    variables = reservation.variables if reservation else {}
    gpus = reservation.accelerators if reservation and resources.platform == "gpu" else ()
    if ALL_ACCELERATORS in gpus or not _device_files("gpu"):
        return variables
    if request.handle.recipe.is_sharded:
        gpus = gpus[index * resources.count : (index + 1) * resources.count]
    return variables | {VISIBLE_GPUS: ",".join(gpus)}


def run_locally(request: JobRequest) -> list[int]:
    """Run the ranks of one job to their end, and return their exit statuses. If one dies, the others are killed."""
    address = free_address("127.0.0.1") if request.count > 1 else ""
    lock, deadlines, was_killed = threading.Lock(), [math.inf], threading.Event()

    def should_kill() -> bool:
        return request.should_kill() or time.monotonic() > min(deadlines)

    def forward_line(line: str) -> None:
        with lock:
            request.on_line(line)

    def run_rank(index: int) -> int:
        rank = {"index": index, "count": request.count, "address": address, "on_machine": index}
        worker = dataclasses.replace(request.worker, rank=rank, result=result_path(request.folder, index))
        variables = _worker_variables(request, index)
        status = run_worker(worker, forward_line, request.should_stop, should_kill, variables=variables)
        if status == -signal.SIGKILL and not should_kill() and not storage.exists(worker.result):
            was_killed.set()
        if status:
            deadlines.append(time.monotonic() + _PEER_GRACE_SECONDS)
        return status

    with ThreadPoolExecutor(request.count) as pool:
        statuses = list(pool.map(run_rank, range(request.count))) if request.count > 1 else [run_rank(0)]
    if was_killed.is_set():
        raise WorkerKilled("its worker was killed, perhaps because the machine ran out of memory")
    return statuses
