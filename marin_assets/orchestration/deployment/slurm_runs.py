"""Submitted runs whose coordinator is itself a Slurm job, so that nothing stays on the login node.

Each has a folder on the shared disk. Its files are made at once and written in place, so that NFS never hides them.

    run.json      what to run, and how its jobs are submitted
    status.json   how it is going, as its coordinator last said
    stop          not empty once someone has asked it to stop
    log           the coordinator's output, over all of its jobs
"""

import contextlib
import json
import os
import pathlib
import re
import shlex
import sys
import time
import uuid
from collections.abc import Sequence
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.config_file import find_config
from marin_assets.compute.placement import Compute
from marin_assets.compute.slurm import commands
from marin_assets.compute.slurm.allocation import script_start
from marin_assets.compute.slurm.diagnosis import Queue
from marin_assets.compute.slurm.environment import output_options, shared_folder, shared_variables
from marin_assets.compute.slurm.sizing import check_time_limit, node_kinds, place_options, size_options
from marin_assets.compute.variables import command_line_names, forwarded_variables
from marin_assets.orchestration.deployment.client import Entry, Run, iso_time, only_match
from marin_assets.orchestration.deployment.submit import graph_hashes

_COORDINATOR = "marin_assets.orchestration.deployment.slurm_coordinator"
_FINAL = ("success", "failure")
_DONE = re.compile(r"(?:built|cached) +(\S+)@")


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path, self.id = pathlib.Path(path), os.path.basename(path)
        self.job_name = f"marin-run-{self.id[:8]}"

    def request(self) -> dict[str, Any]:
        return storage.read_json(str(self.path / "run.json"))

    def status(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError):  # It has not started, or is being written.
            return storage.read_json(str(self.path / "status.json"))
        return {}

    def set_status(self, **changes: object) -> None:
        (self.path / "status.json").write_text(json.dumps(self.status() | changes))

    def outcome(self) -> str | None:
        """Success or failure, once this machine sees all of the log. A shared disk may show its end late."""
        said = self.status()
        if said.get("status") not in _FINAL:
            return None
        is_whole = (self.path / "log").stat().st_size >= said["log_bytes"]
        return said["status"] if is_whole or time.time() - said["ended"] > lease_seconds() else None

    def was_stopped(self) -> bool:
        return bool((self.path / "stop").read_bytes())

    def submit_job(self, compute: Compute) -> str:
        """Its first job, or the one that takes over from this process's. Returns Slurm's id."""
        request = self.request()
        variables = shared_variables() | forwarded_variables(compute.env) | request["variables"]
        command = shlex.join([sys.executable, "-P", "-u", "-m", _COORDINATOR, str(self.path)])
        options = [
            *request["options"],
            *output_options(str(self.path), "log"),
            f"--job-name={self.job_name}",
            *("--nodes=1", "--ntasks=1", "--dependency=singleton"),
            "--requeue",  # After a preemption or a lost node, it resumes as any run does.
        ]
        return commands.submit(options, f"{script_start(request['minutes'])}\nexec {command}\n", variables)


class SlurmRuns:
    """It answers as a `Deployment` does."""

    def __init__(self, store: Store, compute: Compute) -> None:
        self._store, self._compute, self._queue = store, compute, Queue()
        self._root = os.path.join(shared_folder(store.cache), "runs", store.user)

    def submit(self, names: Sequence[str], targets: Sequence[ArtifactStep]) -> str:
        """Returns the run's id."""
        store, compute, folder = self._store, self._compute, RunFolder(os.path.join(self._root, str(uuid.uuid4())))
        variables = {"MARIN_CONFIG": find_config().path, "MARIN_CLUSTER": compute.cluster.name}
        variables |= {"MARIN_REGION": compute.region, "MARIN_PREFIX": store.prefix, "MARIN_USER": store.user}
        variables |= {name: os.environ.get(name) for name in ("ACCELERATOR", "DAGSTER_HOME")}
        request = {
            "experiments": list(names),
            "directory": os.getcwd(),
            "expected": graph_hashes(targets),
            "given": command_line_names(),
            "variables": {name: value for name, value in variables.items() if value},
            "created": time.time(),
            **self._sizing(),
        }
        with contextlib.ExitStack() as undo:
            undo.callback(storage.remove, str(folder.path))
            for name in ("status.json", "stop", "log"):
                storage.write_bytes(str(folder.path / name), b"")
            storage.write_json(str(folder.path / "run.json"), request)
            folder.submit_job(compute)
            undo.pop_all()
        return folder.id

    def _sizing(self) -> dict[str, Any]:
        """It asks for the longest time there is: each new job costs the steps their places in the queue."""
        cluster, size = self._compute.cluster, self._compute.cluster.coordinator
        nodes = node_kinds(partition := size.partition or cluster.partition or os.environ.get("SBATCH_PARTITION"))
        check_time_limit("coordinator", size.time_limit, nodes)
        minutes = size.time_limit or min((node.seconds // 60 for node in nodes if node.seconds), default=None)
        given = [option for option in cluster.options if not option.startswith("--exclusive")]
        sizes = size_options(ResourceConfig(cpu=size.cpu or 1, ram=size.memory), given, nodes)
        return {"minutes": minutes, "options": [*place_options(cluster, partition, minutes), *sizes]}

    def _folders(self) -> list[RunFolder]:
        folders = [RunFolder(os.path.join(self._root, name)) for name in storage.children(self._root)]
        return [folder for folder in folders if (folder.path / "run.json").exists()]

    def runs(self, limit: int) -> list[Run]:
        """Newest first."""
        folders = sorted(self._folders(), key=lambda folder: -folder.request()["created"])
        return list(map(self._describe, folders[:limit]))

    def run(self, text: str) -> Run:
        """The run whose id is, or starts with, the text."""
        found = [folder for folder in self._folders() if text and folder.id.startswith(text)]
        if_none = f"you have submitted no run {text} to this store. `marin-assets job list` shows your runs."
        return self._describe(only_match(found, text, if_none))

    def _describe(self, folder: RunFolder) -> Run:
        request, status, said = folder.request(), self._status(folder), folder.status()
        is_running = status in ("started", "queued", "canceling")
        end = time.time() if is_running else said.get("ended") or (folder.path / "log").stat().st_mtime
        seconds = round(end - said["started"], 1) if "started" in said else None
        what = " ".join(request["experiments"])
        return Run(folder.id, status, what, self._store.user, iso_time(request["created"]), seconds, {})

    def _status(self, folder: RunFolder) -> str:
        """The queue knows best, since a job that was stopped may be requeued."""
        if outcome := folder.outcome():
            return outcome
        if (jobs := self._queue.jobs(0)) is None:
            jobs = {(job.id, job.task): job for job in commands.own_jobs()}  # This raises why there is no answer.
        own = [job for job in jobs.values() if job.name == folder.job_name]
        if states := {job.state for job in own if not job.has_ended}:
            return "canceling" if folder.was_stopped() else "queued" if states == {"PENDING"} else "started"
        if (said := folder.status().get("status")) in _FINAL:  # It has ended while Slurm was asked.
            return folder.outcome() or "started"
        if folder.was_stopped() or said == "canceled" or any(job.state == "CANCELLED" for job in own):
            return "canceled"
        # A job that exited with 0 has written its status, which this machine does not see yet.
        return "started" if {job.state for job in own} == {"COMPLETED"} else "failure"

    def log(self, run_id: str, cursor: str | None = None) -> tuple[list[Entry], str | None]:
        """The entries after a cursor, and the cursor for those that follow."""
        content = storage.read_bytes(self.page(run_id), start := int(cursor or 0))
        whole = content[: content.rfind(b"\n") + 1]
        lines = whole.decode(errors="replace").splitlines()
        entries = [Entry("", "LogMessageEvent", line, None) for line in lines if line]
        return entries, str(start + len(whole))

    def results(self, run: Run) -> tuple[list[str], str | None]:
        """The artifacts that it has finished, and why it failed."""
        lines = [entry.text for entry in self.log(run.id)[0]]
        artifacts = list(dict.fromkeys(match[1] for match in map(_DONE.match, lines) if match))
        error = RunFolder(os.path.join(self._root, run.id)).status().get("error")
        silence = "its job ended without a word" + "".join(f": {line}" for line in lines[-1:])
        return artifacts, (error or silence) if run.status == "failure" else None

    def page(self, run_id: str) -> str:
        return os.path.join(self._root, run_id, "log")

    def stop(self, run_id: str) -> None:
        """A plain `scancel` would leave the workers 30 seconds to save."""
        folder = RunFolder(os.path.join(self._root, run_id))
        (folder.path / "stop").write_text("stop")
        for job in (job for job in commands.own_jobs(folder.job_name) if not job.has_ended):
            signal = ["--batch", "--signal=TERM"] if job.state == "RUNNING" else []
            commands.run_command("scancel", "--quiet", *signal, job.id)
