"""`TpuVmRunLauncher`: Dagster's runs as coordinators beside the daemon, whose steps get TPU VMs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import dagster as dg
import psutil

# Dagster documents these as the way to write a launcher, and exports them nowhere else.
from dagster._core.launcher.base import CheckRunHealthResult, LaunchRunContext, RunLauncher, WorkerStatus
from dagster._grpc.types import ExecuteRunArgs
from dagster._serdes import ConfigurableClass, ConfigurableClassData

from marin_assets.artifacts.store import Store
from marin_assets.compute.config_file import find_config
from marin_assets.compute.job_request import STOP_GRACE_SECONDS
from marin_assets.compute.orphans import prefixes_of
from marin_assets.compute.placement import Compute
from marin_assets.errors import MarinError
from marin_assets.fields import suggests_keywords
from marin_assets.orchestration.settings import load_dotenv
from marin_assets.retries import retrying

_PROCESS_TAG = "marin/coordinator"


@suggests_keywords
class TpuVmRunLauncher(RunLauncher, ConfigurableClass):
    """A Dagster run launcher whose runs get TPU VMs for the steps that ask for TPUs.

    Each run is a process beside the daemon, which outlives a restart of the daemon. When the run is terminated or its
    process dies, its TPU slices are deleted. Name the class in `dagster.yaml`, and Dagster makes the instance.

    Args:
        cluster: A `tpu-vm` cluster of `.marin.yaml`. By default `MARIN_CLUSTER`, or else the only such cluster.
        region: One of its regions. By default `MARIN_REGION`, or else its first.
        inst_data: Set by Dagster, to make the same launcher in another process.

    Example:
        # dagster.yaml:
        #   run_launcher:
        #     module: marin_assets
        #     class: TpuVmRunLauncher
        #     config: {cluster: tpus, region: us-central2}
    """

    def __init__(
        self, cluster: str | None = None, region: str | None = None, inst_data: ConfigurableClassData | None = None
    ) -> None:
        super().__init__()
        self._choice = {"MARIN_COMPUTE": "tpu-vm", "MARIN_CLUSTER": cluster, "MARIN_REGION": region}
        self._inst_data = inst_data
        self._threads: list[threading.Thread] = []

    @property
    def inst_data(self) -> ConfigurableClassData | None:
        return self._inst_data

    @classmethod
    def config_type(cls) -> dict[str, Any]:
        return {name: dg.Field(dg.StringSource, is_required=False) for name in ("cluster", "region")}

    @classmethod
    def from_config_value(cls, inst_data: ConfigurableClassData, config_value: Mapping[str, Any]) -> Self:
        return cls(**config_value, inst_data=inst_data)

    def _settings(self) -> tuple[Compute, dict[str, str]]:
        load_dotenv()
        config = find_config()
        chosen = {**self._choice, "MARIN_CONFIG": config.path}
        environment = {**os.environ, **{name: value for name, value in chosen.items() if value}}
        return Compute.from_environment(config, environment), environment

    def launch_run(self, context: LaunchRunContext) -> None:
        run, origin, (_, environment) = context.dagster_run, context.job_code_origin, self._settings()
        assert origin is not None
        command = ExecuteRunArgs(origin, run.run_id, self._instance.get_ref()).get_command_args()
        if command[0] == "dagster":  # A daemon that a service manager started need not have it on its PATH.
            command = [sys.executable, "-m", *command]
        # In a session of its own, it outlives a restart of the daemon.
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        self._instance.add_run_tags(run.run_id, {_PROCESS_TAG: _identify(psutil.Process(process.pid))})
        self._instance.report_engine_event(f"Started the coordinator as process {process.pid}.", run, cls=type(self))
        self._in_background(process.wait, run)

    def terminate(self, run_id: str) -> bool:
        run = self._instance.get_run_by_id(run_id)
        if run is None or run.is_finished:
            return False
        self._instance.report_run_canceling(run)
        if not _is_ours(run):
            return True  # Its coordinator asks every few seconds whether it was cancelled.
        process = _coordinator(run)

        def stop() -> None:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process is not None:
                    process.send_signal(signal.SIGTERM)
                    deadline = time.monotonic() + STOP_GRACE_SECONDS + 30
                    while _coordinator(run) and time.monotonic() < deadline:
                        time.sleep(0.2)
                    process.kill()
            if (now := self._instance.get_run_by_id(run_id)) and not now.is_finished:
                self._instance.report_run_canceled(now)

        self._in_background(stop, run)
        return True

    @property
    def supports_check_run_worker_health(self) -> bool:
        return True

    def check_run_worker_health(self, run: dg.DagsterRun) -> CheckRunHealthResult:
        # Dagster also asks about runs that a script or the command line started, and would fail them for any doubt.
        if not _is_ours(run) or _coordinator(run):
            return CheckRunHealthResult(WorkerStatus.RUNNING)
        self._in_background(lambda: None, run)
        return CheckRunHealthResult(WorkerStatus.FAILED, "its coordinator's process has died")

    def join(self, timeout: int = 30) -> None:
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _in_background(self, wait_for_end: Callable[[], object], run: dg.DagsterRun) -> None:
        def free_afterwards() -> None:
            wait_for_end()
            with contextlib.suppress(MarinError):  # A slice cannot be deleted while it is being provisioned.
                retrying(lambda error: isinstance(error, MarinError), seconds=1800)(self._free_slices, run)

        thread = threading.Thread(target=free_afterwards, daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _free_slices(self, run: dg.DagsterRun) -> None:
        compute = self._settings()[0]
        prefix = Store.from_environment(_submitted_prefix(run) or compute.cluster.prefix_in(compute.region)).prefix
        ours = compute.backend.owned(prefixes_of(compute.cluster, prefix))
        for owned in (each for each in ours if each.run == run.run_id):
            compute.backend.delete(owned)
            self._instance.report_engine_event(f"Deleted the TPU {owned.name}.", run, cls=type(self))


def _submitted_prefix(run: dg.DagsterRun) -> str | None:
    """A submitted run uses the store of whoever submitted it."""
    config: Any = run.run_config
    return config.get("ops", {}).get("build_submitted", {}).get("config", {}).get("prefix")


def _identify(process: psutil.Process) -> str:
    """An id alone could be another process's by now. The start is counted from boot, as the clock can be set."""
    return f"{socket.gethostname()}/{process.pid}/{round(process.create_time() - psutil.boot_time())}"


def _is_ours(run: dg.DagsterRun) -> bool:
    return run.tags.get(_PROCESS_TAG, "").startswith(f"{socket.gethostname()}/")


def _coordinator(run: dg.DagsterRun) -> psutil.Process | None:
    _, number, start = run.tags[_PROCESS_TAG].split("/")
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(number))
        is_same = abs(int(_identify(process).split("/")[2]) - int(start)) <= 2
        return process if is_same and process.status() != psutil.STATUS_ZOMBIE else None
    return None
