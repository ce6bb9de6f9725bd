"""A submitted run's Slurm job. It builds the experiment, and hands over to a new job before its time is up."""

import math
import os
import signal
import sys
import tempfile
import threading
import time

from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.compute.slurm.allocation import stop_time
from marin_assets.compute.variables import set_command_line_variables
from marin_assets.errors import MarinError
from marin_assets.orchestration.deployment.slurm_runs import RunFolder
from marin_assets.orchestration.deployment.submit import check_same
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.orchestration.settings import open_settings
from marin_assets.orchestration.step_runner import run_experiment
from marin_assets.redaction import redact


def _build(folder: RunFolder) -> str:
    """Returns the run's status."""
    request, deadline = folder.request(), stop_time()
    os.chdir(request["directory"])
    set_command_line_variables({name: os.environ[name] for name in request["given"]})
    store, compute = open_settings()
    timer = threading.Timer(deadline - time.monotonic(), os.kill, [os.getpid(), signal.SIGTERM])
    try:
        if math.isfinite(deadline):
            timer.start()
        targets = load_experiments(request["experiments"])
        check_same(request["expected"], targets, "If you have edited it since, submit it again.")
        run_experiment(targets, store, compute, request["experiments"])
        return "success"
    except KeyboardInterrupt:
        if time.monotonic() < deadline or folder.was_stopped():
            raise
    finally:
        timer.cancel()
    if (jobs := folder.status().get("jobs", 1)) > compute.cluster.max_restarts:
        raise MarinError("its coordinator reached the time limit, and max_restarts is used up. Submit it again.")
    print(f"The coordinator's time is up. It goes on in the Slurm job {folder.submit_job(compute)}.")
    folder.set_status(jobs=jobs + 1)
    return "queued"


def main() -> None:
    folder, status, error = RunFolder(sys.argv.pop()), "canceled", None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Dagster's SQLite files are not safe on a disk that several machines write to.
    with tempfile.TemporaryDirectory(prefix="marin-") as home:
        os.environ.setdefault("DAGSTER_HOME", home)
        try:
            folder.set_status(status="started", started=folder.status().get("started", time.time()))
            status = status if folder.was_stopped() else _build(folder)
        except KeyboardInterrupt:
            print("Stopped. Submit it again to resume.")
        except Exception as failure:
            status, error = "failure", redact(describe_error(failure))
            print(f"error: {error}")
    folder.set_status(status=status, error=error, ended=time.time(), log_bytes=os.fstat(sys.stdout.fileno()).st_size)
    sys.exit(status == "failure")


if __name__ == "__main__":
    main()
