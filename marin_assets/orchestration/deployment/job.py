"""The job that runs what `marin-assets submit` sends. Each of its runs has a process to itself."""

import contextlib
import dataclasses
import os
import site
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.user_code.modules import project_modules
from marin_assets.compute.archive import mirror, mirror_root
from marin_assets.compute.backend import ClusterResource
from marin_assets.compute.bootstrap import unpack
from marin_assets.compute.bundle import WITHHELD, submitted_dependencies, unmask_secrets
from marin_assets.compute.installer import install_in_overlay, is_satisfied
from marin_assets.compute.placement import THIS_MACHINE, Compute
from marin_assets.compute.requirements import Dependencies
from marin_assets.compute.variables import set_command_line_variables
from marin_assets.errors import Interrupted, MarinError
from marin_assets.orchestration.assets.graph import Graph
from marin_assets.orchestration.assets.reporter import Reporter, cancel_poll
from marin_assets.orchestration.building.coordinator import Coordinator
from marin_assets.orchestration.deployment.client import SECRET_TAG, SUBMISSIONS_FILE, SUBMITTED_JOB
from marin_assets.orchestration.deployment.submit import SUBMITTED_FOLDER, check_same
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.redaction import FORWARDED, redact

_CONFIG = dict.fromkeys(("bundle", "sha256", "prefix", "user", "backend", "region"), str)


def submission_definitions(store: Store, compute: Compute) -> dg.Definitions:
    """Few submit to a Dagster without a cluster, so that shows the job only once someone has."""
    if compute.cluster is THIS_MACHINE and not _has_had_submissions(store):
        return dg.Definitions()
    job = _submitted_job(compute)
    return dg.Definitions(jobs=[job], sensors=_clean_up_sensors(job, compute) if compute.has_backend else [])


def _has_had_submissions(store: Store) -> bool:
    try:
        return storage.exists(storage.join(store.prefix, SUBMISSIONS_FILE))
    except (OSError, MarinError):  # An outage of the store must not keep the code location from loading.
        return True


def _submitted_job(compute: Compute) -> dg.JobDefinition:
    @dg.op(config_schema=_CONFIG, out=dg.Out(dg.Nothing))
    def build_submitted(context: dg.OpExecutionContext) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="marin-") as folder:
                _build(context, compute, folder)
        except (MarinError, OSError) as error:
            raise dg.Failure(redact(str(error))) from None
        finally:
            run = context.instance.get_run_by_id(context.run.run_id)
            was_evicted = isinstance(sys.exception(), dg.DagsterExecutionInterruptedError) and bool(
                run and run.status == dg.DagsterRunStatus.STARTED
            )
            if not was_evicted:  # Dagster tries such a run again, as it does one that crashed.
                _clean_up(context.run, compute)

    @dg.job(
        name=SUBMITTED_JOB,
        description="Runs the experiments that `marin-assets submit` hands in.",
        executor_def=dg.in_process_executor,
    )
    def job() -> None:
        build_submitted()

    return job


def _build(context: dg.OpExecutionContext, compute: Compute, folder: str) -> None:
    config = context.op_config
    if config["backend"] != compute.cluster.backend:
        raise MarinError(
            f"it is meant for {config['backend']}, and this Dagster's steps run on {compute.cluster.backend}"
        )
    compute = dataclasses.replace(compute, region=compute.cluster.region(config["region"]))
    if not storage.exists(config["bundle"]):
        raise MarinError("a submitted run cannot be run again, as its code and secrets are deleted. Submit it anew.")
    if secret := context.run.tags.get(SECRET_TAG):
        _take_variables(compute.backend.take_secret(secret))
    manifest = unmask_secrets(unpack(config["bundle"], config["sha256"], folder))
    try:
        _enter_project(manifest, folder, cancel_poll(context))
    except Interrupted:
        raise dg.DagsterExecutionInterruptedError from None
    targets = load_experiments(manifest["experiments"])
    check_same(manifest["expected"], targets, "Both sides need the same marin-assets and Python.")
    graph = Graph(targets, Store(config["prefix"], config["user"]), compute)
    coordinator = Coordinator(
        graph.store, targets, compute=compute, dagster_run=context.run.run_id, is_cancelled=cancel_poll(context)
    )
    with contextlib.closing(Reporter(graph)) as reporter:
        reporter.follow(context, coordinator.run())
    if reporter.errors:
        raise MarinError("\n\n".join(reporter.errors))


def _clean_up(run: dg.DagsterRun, compute: Compute) -> None:
    with contextlib.suppress(MarinError):
        if (secret := run.tags.get(SECRET_TAG, "")).startswith("marin-submitted-") and compute.has_backend:
            compute.backend.delete_secret(secret)
    config: Any = run.run_config
    with contextlib.suppress(OSError, KeyError):
        if f"/{SUBMITTED_FOLDER}/" in (bundle := config["ops"]["build_submitted"]["config"]["bundle"]):
            storage.remove_file(bundle)


def _delete_waiting_job(run: dg.DagsterRun, compute: Compute) -> None:
    """Dagster leaves the Job of a run that it gave up on before it started. Its pod could wait for room forever."""
    if compute.cluster.backend == "kubernetes":
        with contextlib.suppress(MarinError):
            name = f"dagster-run-{run.run_id}"
            compute.backend.delete(ClusterResource(name=name, place="", lease="", holder="", run=run.run_id))


def _take_variables(secret: Mapping[str, str]) -> None:
    os.environ.update(secret)
    if WITHHELD not in os.environ:
        raise MarinError("the Secret with its variables is gone, or was made in another namespace. Submit it anew.")
    set_command_line_variables(
        {name: os.environ[name] for name in os.environ[FORWARDED].split(",") if name in os.environ}
    )


def _enter_project(manifest: dict[str, Any], folder: str, should_stop: Callable[[], bool]) -> None:
    submitted_dependencies.update(
        {name: Dependencies(**each).moved(mirror_root(folder)) for name, each in manifest["needs"].items()}
    )
    needs = submitted_dependencies["cpu"]
    for root in needs.projects:
        os.makedirs(os.path.join(root, ".git"), exist_ok=True)  # All that is in it belongs to the project.
    if not is_satisfied(needs.lines):
        sys.path.insert(
            0, packages := install_in_overlay(needs.lines, os.path.join(folder, "environment"), should_stop)
        )
        site.addsitedir(packages)
    os.makedirs(directory := os.path.join(folder, mirror(manifest["directory"])), exist_ok=True)
    os.chdir(directory)
    os.environ["ACCELERATOR"] = manifest["accelerator"]
    sys.path[:0] = needs.import_paths
    # The deployment's own experiments may have modules of the same names, in an older state.
    for name in project_modules():
        del sys.modules[name]


def _clean_up_sensors(job: dg.JobDefinition, compute: Compute) -> list[dg.SensorDefinition]:
    """For a run that never got as far as cleaning up after itself."""

    def clean_up(context: dg.RunStatusSensorContext) -> None:
        if context.dagster_run.tags.get("dagster/will_retry") != "true":
            _clean_up(context.dagster_run, compute)
            if not context.instance.get_run_stats(context.dagster_run.run_id).start_time:
                _delete_waiting_job(context.dagster_run, compute)

    return [
        dg.run_status_sensor(
            status,
            name=f"submitted_{status.value.lower()}",
            description="Deletes the secrets and the code of a submitted run that ended early. It starts no run.",
            monitored_jobs=[job],
            default_status=dg.DefaultSensorStatus.RUNNING,
        )(clean_up)
        for status in (dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED)
    ]
