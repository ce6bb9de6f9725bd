"""Submitting a job to Slurm, and cancelling it."""

import contextlib
import functools
import glob
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

from marin_assets import storage
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.backend import OWNER, OWNER_LABEL, ClusterResource, Launch, Probe, unique_name
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.job_request import WorkerKilled
from marin_assets.compute.slurm import commands
from marin_assets.compute.slurm.allocation import script_start
from marin_assets.compute.slurm.diagnosis import JobWatch, Queue
from marin_assets.compute.slurm.environment import output_options, shared_folder, shared_variables
from marin_assets.compute.slurm.sizing import NodeKind, check_time_limit, node_kinds, place_options, size_options
from marin_assets.errors import MarinError, Unavailable
from marin_assets.retries import retrying

T = TypeVar("T")

_EXIT_SECONDS = 3
_OUTAGE_SECONDS = 300


class Slurm:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._queue = cluster, Queue()
        self._accepted: set[tuple[str, ...]] = set()

    @functools.cached_property
    def _nodes(self) -> list[NodeKind]:
        return node_kinds(self._cluster.partition or os.environ.get("SBATCH_PARTITION"))

    @functools.cached_property
    def _array_size(self) -> int:
        return commands.max_array_size()

    def _options(self, resources: ResourceConfig, nodes: int) -> list[str]:
        cluster = self._cluster
        return [
            *place_options(cluster, cluster.partition, cluster.time_limit),
            *size_options(resources, cluster.options, self._nodes),
            *(f"--nodes={nodes}", "--ntasks-per-node=1"),
        ]

    def check(self, resources: ResourceConfig, regions: Sequence[str]) -> None:
        if resources.platform == "tpu":
            raise MarinError("it asks for a TPU, and Slurm has none. Ask for GPUs, or pick another cluster.")
        check_time_limit("cluster", self._cluster.time_limit, self._nodes)
        if (options := tuple(self._options(resources, resources.replicas))) not in self._accepted:
            try:
                _try_options(options)
            except Unavailable:
                raise
            except MarinError as error:
                if "not available now" not in str(error) and "Required node not available" not in str(error):
                    raise MarinError(f"{error}. It was asked for {shlex.join(options)}") from None
            self._accepted.add(options)

    def check_access(self, region: str | None) -> str:
        version = commands.run_command("sinfo", "--version").strip()
        commands.own_jobs()
        has_only_gpus = bool(self._nodes) and all(node.gpus for node in self._nodes)  # It may refuse jobs without.
        self.check(ResourceConfig(platform="gpu" if has_only_gpus else "cpu"), ())
        partitions = ", ".join(sorted({node.partition for node in self._nodes}))
        return f"{version} takes jobs" + (f" for {partitions}" if partitions else "")

    @contextlib.contextmanager
    def launch(self, launch: Launch) -> Iterator[Probe]:
        request, folder = launch.request, shared_folder(launch.request.worker.cache)
        watch = JobWatch(self._queue, launch, os.path.join(folder, launch.name))
        has_ended_well = False
        self._cancel_predecessors(launch)
        try:
            self._submit(launch, folder, watch)
            workers = f"{request.count} worker" + "s" * (request.count > 1)
            request.notify(f"submitted the Slurm job {watch.ids[0]} for {workers}")
            yield watch.probe
            has_ended_well = not request.should_kill()
        except WorkerKilled as kill:
            self._wait_for_end(launch.name, _EXIT_SECONDS)
            raise watch.explain_kill() or kill from None
        finally:
            if not (has_ended_well and self._wait_for_end(launch.name, _EXIT_SECONDS)):
                self._cancel(launch.name, request.notify)
            for path in glob.glob(glob.escape(os.path.join(folder, launch.name)) + "-*.out"):
                storage.remove_file(path)

    def _submit(self, launch: Launch, folder: str, watch: JobWatch) -> None:
        """Workers that train together are one job. Shares are an array, so that they can take turns on few nodes."""
        request, is_share = launch.request, launch.request.worker.is_share
        tags = {OWNER_LABEL: OWNER, "lease": request.lease.path, "holder": request.lease.holder}
        options = [
            *self._options(request.handle.resources, 1 if is_share else request.count),
            *output_options(folder, f"{launch.name}-%j.out"),
            f"--job-name={launch.name}",
            commands.comment_option(tags | {"run": request.dagster_run or ""}),
            "--no-requeue",  # It would run again within the same attempt.
        ]
        size = max(self._array_size, 1) if is_share else request.count
        for first in range(0, request.count, size):
            ranks = range(first, min(first + size, request.count))
            array = [f"--array=0-{len(ranks) - 1}"] if is_share and len(ranks) > 1 else []
            variables = shared_variables() | dict(launch.secrets) | {"MARIN_FIRST_RANK": str(first)}
            job_id = _submit_once(
                launch.name, watch.ids, [*options, *array], self._script(launch, bool(array)), variables
            )
            watch.add(job_id, ranks, is_array=bool(array))

    def _script(self, launch: Launch, is_array: bool) -> str:
        index = "SLURM_ARRAY_TASK_ID" if is_array else "SLURM_PROCID"
        task = ["/bin/sh", "-c", f'JOB_COMPLETION_INDEX=${index} exec "$@"', "sh", sys.executable, *launch.arguments]
        # Slurm 22.05 does not pass the cores on to `srun`. A host exits with 0 once it has reported, however it went.
        # A site's `WaitTime` would kill the first rank, which goes on to hash and check when the others have ended.
        cores = "${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}"
        srun = f"srun --export=ALL --kill-on-bad-exit=1 --wait=0 {cores}"
        return f"{script_start(self._cluster.time_limit)}\nexec {srun} {shlex.join(task)}\n"

    def _cancel_predecessors(self, launch: Launch) -> None:
        """A lost coordinator's job that Slurm has suspended would wake up with this attempt's files open."""
        lease, notify = launch.request.lease, launch.request.notify
        for job in _retry_outage(lambda: self.owned(())):
            if job.lease == lease.path and job.holder != lease.holder:
                lease.confirm()  # Or else the job may be a successor's.
                notify(f"cancelling the job {job.name}, which a lost coordinator left")
                self._cancel(job.name, notify)

    def _cancel(self, name: str, notify: Callable[[str], None]) -> None:
        """It waits for the end, so that the next attempt finds nothing still writing."""
        try:
            commands.cancel(name)
        except MarinError as error:
            notify(f"the job {name} is left for `marin-assets cluster sweep`: {error}")
        self._wait_for_end(name, lease_seconds())

    def _wait_for_end(self, name: str, seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.25
        while time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 8))
            with contextlib.suppress(MarinError):
                if all(job.has_ended for job in commands.own_jobs(name)):
                    return True
        return False

    def owned(self, prefixes: Collection[str]) -> list[ClusterResource]:
        jobs = {
            job.name: job for job in commands.own_jobs() if job.tags.get(OWNER_LABEL) == OWNER and not job.has_ended
        }
        return [
            ClusterResource(name=name, place="", **{key: job.tags.get(key, "") for key in ("lease", "holder", "run")})
            for name, job in jobs.items()
        ]

    def delete(self, owned: ClusterResource) -> None:
        commands.cancel(owned.name)

    def put_secret(self, name: str, values: Mapping[str, str]) -> None:
        with open(os.open(_secret_path(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(values, file)

    def take_secret(self, name: str) -> Mapping[str, str]:
        return storage.read_json(_secret_path(name)) if os.path.exists(_secret_path(name)) else {}

    def delete_secret(self, name: str) -> None:
        storage.remove_file(_secret_path(name))


def _secret_path(name: str) -> str:
    """For a Dagster that this same user runs on the cluster."""
    return os.path.join(shared_folder(None), f"{os.path.basename(name)}.json")


def _try_options(options: Sequence[str]) -> None:
    """`--test-only` also refuses what fits only nodes that are down for now. An empty job tells the two apart."""
    script, variables = "#!/bin/sh\n", shared_variables()
    try:
        commands.run_command("sbatch", "--test-only", *options, script=script, variables=variables)
    except MarinError as error:
        if "Requested node configuration is not available" not in str(error):
            raise
        name = unique_name("trial")
        commands.submit([*options, f"--job-name={name}", f"--output={os.devnull}"], script, variables)
        commands.cancel(name)


def _retry_outage(call: Callable[[], T]) -> T:
    return retrying(lambda error: isinstance(error, Unavailable), seconds=_OUTAGE_SECONDS)(call)


def _submit_once(name: str, known: Sequence[str], options: list[str], script: str, variables: Mapping[str, str]) -> str:
    """A controller that timed out may have taken the job all the same, so each retry looks for it first."""
    tries: list[bool] = []

    def submit() -> str:
        taken = [job.id for job in commands.own_jobs(name) if job.id not in known] if tries else []
        tries.append(True)
        return taken[0] if taken else commands.submit(options, script, variables)

    return _retry_outage(submit)
