"""The job that runs what `marin-assets submit` hands in. Each of its runs has a process to itself."""

import contextlib
import dataclasses
import os
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from marin_assets import storage
from marin_assets.artifacts.handle import lineage
from marin_assets.artifacts.modules import is_project_file
from marin_assets.artifacts.secrets import FORWARDED, redact
from marin_assets.artifacts.store import Store
from marin_assets.compute.archive import mirror
from marin_assets.compute.bootstrap import unpack
from marin_assets.compute.bundle import WITHHELD, restore
from marin_assets.compute.placement import Compute
from marin_assets.compute.requirements import install_on_top, is_satisfied
from marin_assets.compute.variables import give_variables
from marin_assets.errors import MarinError
from marin_assets.orchestration.assets import Outcome, cancel_poll, code_versions, report
from marin_assets.orchestration.coordinator import Coordinator
from marin_assets.orchestration.deployment import SECRET_TAG, SUBMITTED_JOB
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.orchestration.submission import SUBMITTED_FOLDER

_CONFIG = dict.fromkeys(("bundle", "sha256", "prefix", "user", "backend", "region"), str)


def submitted_job(compute: Compute) -> dg.JobDefinition:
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
                _clean_up(context, compute)

    @dg.job(name=SUBMITTED_JOB, description="Runs the experiments that `marin-assets submit` hands in.")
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
    manifest = restore(unpack(config["bundle"], config["sha256"], folder))
    _enter_project(manifest, folder)
    targets = load_experiments(manifest["experiments"])
    coordinator = Coordinator(
        Store(config["prefix"], config["user"]),
        targets,
        compute=compute,
        dagster_run=context.run.run_id,
        is_cancelled=cancel_poll(context),
    )
    for event in report(context, coordinator, code_versions(lineage(targets)), Outcome()):
        context.log_event(event)


def _clean_up(context: dg.OpExecutionContext, compute: Compute) -> None:
    with contextlib.suppress(MarinError):
        if (secret := context.run.tags.get(SECRET_TAG, "")).startswith("marin-submitted-") and compute.has_backend:
            compute.backend.delete_secret(secret)
    with contextlib.suppress(OSError):
        if f"/{SUBMITTED_FOLDER}/" in context.op_config["bundle"]:
            storage.remove_file(context.op_config["bundle"])


def _take_variables(secret: Mapping[str, str]) -> None:
    os.environ.update(secret)
    if WITHHELD not in os.environ:
        raise MarinError("the Secret with its variables is gone, or was made in another namespace. Submit it anew.")
    give_variables({name: os.environ[name] for name in os.environ[FORWARDED].split(",") if name in os.environ})


def _enter_project(manifest: dict[str, Any], folder: str) -> None:
    files = os.path.join(folder, "files")
    for root, lines in manifest["requirements"].items():
        os.makedirs(os.path.join(files + root, ".git"), exist_ok=True)  # All that is in it belongs to the project.
        if not is_satisfied(lines):
            packages = install_on_top(lines, files + root, files, os.path.join(folder, "environment"))
            sys.path.insert(0, packages)
            site.addsitedir(packages)
    os.makedirs(directory := os.path.join(folder, mirror(manifest["directory"])), exist_ok=True)
    os.chdir(directory)
    sys.path[:0] = [os.path.join(folder, mirror(path)) for path in manifest["python_path"]]
    # The deployment's own experiments may have modules of the same names, in an older state.
    for name in list(_project_modules()):
        del sys.modules[name]


def _project_modules() -> Iterator[str]:
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        is_namespace = "__path__" in attributes and not attributes.get("__file__")
        files = [f"{path}/.py" for path in attributes["__path__"]] if is_namespace else [attributes.get("__file__")]
        if name.partition(".")[0] not in ("marin_assets", "__main__") and files and all(map(is_project_file, files)):
            yield name
