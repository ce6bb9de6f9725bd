"""`submit` and `job`: runs that a deployed Dagster or a Slurm job executes."""

import dataclasses
import shlex
import sys
import time
from collections.abc import Sequence

import click

from marin_assets.cli.options import options_for, variables_option
from marin_assets.cli.output import json_option, print_json
from marin_assets.compute.variables import command_line_names
from marin_assets.errors import MarinError, Unavailable
from marin_assets.orchestration.deployment.client import FAILURE_EVENTS, Deployment, Entry
from marin_assets.orchestration.deployment.slurm_runs import SlurmRuns
from marin_assets.orchestration.deployment.submit import submit_experiments
from marin_assets.orchestration.display import format_duration, format_table, printable
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.orchestration.plans import plan_on
from marin_assets.orchestration.settings import open_settings
from marin_assets.retries import retrying

_POLL_SECONDS = 1
_OUTAGE_SECONDS = 60
_SHOWN = ("LogMessageEvent", "MaterializationEvent", "RunEnqueuedEvent", "RunStartEvent", "RunSuccessEvent")
_SHOWN_IF_STOPPED = ("RunCancelingEvent", "RunCanceledEvent")


@click.command()
@click.argument("experiment", nargs=-1, required=True)
@variables_option
def submit(experiment: Sequence[str]) -> None:
    """Hand an experiment to a deployed Dagster or to Slurm, and print the run's id.

    The run needs nothing more of this machine. A Dagster gets the project's files and dependencies. On Slurm, the
    coordinator is a job that reads them from the shared disk.
    """
    store, compute = open_settings()
    if command_line_names() and not compute.has_backend:
        raise MarinError("-e needs a cluster whose secrets can carry the value. Name one with --cluster.")
    targets = load_experiments(experiment)
    for decision in plan_on(compute, store, targets):
        if decision.action == "refused":
            raise MarinError(f"{decision.handle}: {decision.reason}")
        for warning in decision.warnings:
            _note(f"warning: {decision.handle}: {warning}")
    if compute.dagster:
        run_id = submit_experiments(Deployment(compute.dagster), experiment, targets, store, compute, _note)
    else:
        run_id = SlurmRuns(store, compute).submit(experiment, targets)
    click.echo(run_id)
    _note(f"Follow it with `{shlex.join(['marin-assets', 'job', 'logs', '-f', run_id[:8], *options_for(compute)])}`.")


def _note(text: str) -> None:
    click.echo(printable(text), err=True)


def _deployment() -> Deployment | SlurmRuns:
    store, compute = open_settings()
    return Deployment(compute.dagster) if compute.dagster else SlurmRuns(store, compute)


@click.group()
def job() -> None:
    """List, follow and stop submitted runs. The start of a run's id is enough."""


@job.command("list")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="How many runs to list.")
@json_option
def list_runs(limit: int, as_json: bool) -> None:
    """List the latest runs."""
    runs = _deployment().runs(limit)
    if as_json:
        print_json(list(map(dataclasses.asdict, runs)))
        return
    rows = [[run.id[:8], run.status, run.what, run.user or "", run.created, _duration(run.seconds)] for run in runs]
    click.echo(
        printable(format_table([["ID", "STATUS", "WHAT", "USER", "CREATED", "TOOK"], *rows])) if runs else "No runs."
    )


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)


@job.command()
@click.argument("run_id")
@json_option
def describe(run_id: str, as_json: bool) -> None:
    """Show a run's state, its artifacts and its error."""
    deployment = _deployment()
    run = deployment.run(run_id)
    (artifacts, error), url = deployment.results(run), deployment.page(run.id)
    if as_json:
        print_json(dataclasses.asdict(run) | {"artifacts": artifacts, "error": error, "url": url})
        return
    fields = {"id": run.id, "status": run.status, "what": run.what, "user": run.user, "created": run.created}
    fields |= {"took": _duration(run.seconds), "done": ", ".join(artifacts), "page": url, "error": error}
    click.echo(printable(format_table([[name, value] for name, value in fields.items() if value])))


@job.command()
@click.argument("run_id")
@click.option(
    "-f", "--follow", is_flag=True, help="Keep printing until the run ends, and exit with 1 unless it succeeded."
)
def logs(run_id: str, follow: bool) -> None:
    """Print a run's log, with its workers' output."""
    deployment = _deployment()
    run, cursor = deployment.run(run_id), None
    retry = retrying(lambda error: follow and isinstance(error, Unavailable), seconds=_OUTAGE_SECONDS)
    while True:
        run = retry(deployment.run, run.id)
        entries, cursor = retry(deployment.log, run.id, cursor)
        _print_entries(entries)
        if run.has_ended or not follow:
            sys.exit(follow and run.status != "success")
        time.sleep(_POLL_SECONDS)


def _print_entries(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.kind in (*_SHOWN, *FAILURE_EVENTS, *_SHOWN_IF_STOPPED):
            text = f"{entry.asset}: done" if entry.asset else entry.text or "Waiting in Dagster's queue."
            for line in text.splitlines():
                click.echo(printable(f"{entry.time[11:19]}  {line}" if entry.time else line))


@job.command()
@click.argument("run_id")
def stop(run_id: str) -> None:
    """Stop a run. Its workers save their state, and submitting it again resumes it."""
    deployment = _deployment()
    run = deployment.run(run_id)
    if run.has_ended:
        click.echo(f"{run.id[:8]} has already ended ({run.status}).")
        return
    deployment.stop(run.id)
    click.echo(f"Stopping {run.id[:8]}.")
