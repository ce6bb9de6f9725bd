"""`plan`, `run` and `ui`: the commands that take experiments."""

import itertools
import os
import shlex
import signal
import sys
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import click

from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.graph.recipe import Estimate
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.artifacts.store import Store
from marin_assets.cli.options import options_for, variables_option
from marin_assets.cli.output import format_visual, json_option, print_json, short_path, this_program
from marin_assets.compute.placement import Compute
from marin_assets.errors import MarinError
from marin_assets.orchestration.asset_groups import graph_page
from marin_assets.orchestration.display import format_table, printable
from marin_assets.orchestration.experiments import load_experiments, named_experiments
from marin_assets.orchestration.plans import estimates, format_plan, plan_on
from marin_assets.orchestration.settings import dagster_home, open_settings, open_store
from marin_assets.orchestration.step_runner import run_experiment
from marin_assets.steps.training.comparison import Comparison
from marin_assets.steps.training.derived import WINNER

_INTERRUPTED_STATUS = 130
_SAMPLE_COLUMNS = 66  # With its label, a sample then fits a terminal of 80 columns.


@click.command()
@click.argument("experiment", nargs=-1, required=True)
@click.option(
    "--compile",
    "compiles",
    is_flag=True,
    help="Compile each training step for its GPUs or TPUs, without them, and say what a chip holds and sends.",
)
@json_option
def plan(experiment: Sequence[str], compiles: bool, as_json: bool) -> None:
    """Show what is cached, and what would run and why.

    EXPERIMENT is a shipped name, a module or a file. Nothing is written. Exits with 1 if a run would be refused, or
    if with --compile one does not compile or fit, or its compiler is missing.
    """
    store, compute = open_settings()
    decisions = plan_on(compute, store, load_experiments(experiment))
    estimated = defaultdict(Estimate, estimates(decisions, compiles=compiles))
    if as_json:
        print_json(
            [
                {
                    "name": decision.handle.name,
                    "version": decision.handle.version,
                    "action": decision.action,
                    "reason": decision.reason,
                    "warnings": [*decision.warnings, *estimated[decision.handle.name].warnings],
                    "estimate": estimated[decision.handle.name].values,
                    "path": decision.path,
                    "fingerprint": decision.handle.fingerprint,
                    **estimated[decision.handle.name].compiled,
                }
                for decision in decisions
            ]
        )
    else:
        click.echo(printable(format_plan(decisions, estimated)))
    has_failed = any(each.compiled and not each.compiled.get("fits") for each in estimated.values())
    sys.exit(has_failed or any(decision.action == "refused" for decision in decisions))


@click.command()
@click.argument("experiment", nargs=-1, required=True)
@variables_option
def run(experiment: Sequence[str]) -> None:
    """Build whatever an experiment still lacks.

    EXPERIMENT is a shipped name, a module or a file, with a build() function that returns handles.
    """
    store, compute = open_settings()
    targets = load_experiments(experiment)
    try:
        run_experiment(targets, store, compute, experiment)
    except KeyboardInterrupt:
        click.echo("Stopped. Run the same command to resume.", err=True)
        sys.exit(_INTERRUPTED_STATUS)
    except MarinError:
        for handle in _results_despite_failures(targets, store, compute):
            click.echo(printable(_describe(handle, store)))
        raise
    comparisons = [handle for handle in lineage(targets) if handle.recipe.kind in ("comparison", "leaderboard")]
    compared = {run.name for handle in comparisons for run in lineage(handle.inputs)}
    checkpoints = [each for each in lineage(targets) if each.recipe.kind == "checkpoint" and each.name not in compared]
    evaluations = [handle for handle in lineage(targets) if handle.recipe.kind == "evaluation"]
    curated = [handle for handle in lineage(targets) if handle.recipe.kind == "documents"][-1:]
    for handle in [*curated, *checkpoints, *evaluations, *comparisons]:
        click.echo(printable(_describe(handle, store)))
    click.echo("\n" + format_table(_next_steps(experiment, checkpoints, store, compute)))


def _next_steps(
    experiment: Sequence[str], checkpoints: Sequence[ArtifactStep], store: Store, compute: Compute
) -> list[list[str]]:
    def command(*arguments: str) -> str:
        return shlex.join([*this_program(), *arguments])

    where, is_quickstart = options_for(compute), list(experiment) == ["quickstart"]
    prompt = ["--prompt", "This function", "--temperature", "0.6"] if is_quickstart else []
    rows = [["Artifacts:", short_path(store.prefix)], ["Open the UI:", command("ui", *experiment, *where)]]
    rows += [["Sample more:", command("sample", str(handle), *prompt, *where)] for handle in checkpoints[-1:]]
    if is_quickstart:
        folders = (f"my-project-{number}".removesuffix("-1") for number in itertools.count(1))
        folder = next(name for name in folders if not os.path.lexists(name))
        rows.append(["Next, your own project:", command("new", folder)])
    return rows


def _results_despite_failures(targets: Sequence[ArtifactStep], store: Store, compute: Compute) -> list[ArtifactStep]:
    """The tables and winners of sweeps that are up to date, apart from the runs that they know to have failed."""

    def is_current(decision: Decision) -> bool:
        record = decision.folder.readable_record() if decision.action in ("cached", "wait") else None
        return record is not None and set(decision.needs) <= set(record.missing_inputs)

    shown = [
        each for each in lineage(targets) if each.recipe.kind == "comparison" or each.recipe.accepts_missing_inputs
    ]
    return [each.handle for each in plan_on(compute, store, shown) if each.handle in shown and is_current(each)]


def _describe(handle: ArtifactStep, store: Store) -> str:
    folder = store.folder(handle.name, handle.version)
    if (record := folder.record()) is None:
        attempt = folder.last_attempt()  # A run that failed or was stopped is not finished for its branches.
        is_unfinished = attempt is not None and attempt.status != "succeeded"
        return f"\n{handle} {'was left unfinished' if is_unfinished else 'was deleted'}"
    metrics = record.summary
    if record.kind == "checkpoint":
        rows = _checkpoint_rows(metrics, short_path(f"{folder.path}/hf"))
        return f"\n{handle}\n" + textwrap.indent(format_table(rows), "  ")
    lines = [f"\n{handle}", format_visual(metrics["funnel" if record.kind == "documents" else "results"])]
    if isinstance(handle.recipe, Comparison):
        lines += [f"  {text}" for text in (*handle.recipe.caveats(metrics), metrics.get("noise")) if text]
    return "\n".join(lines)


def _checkpoint_rows(metrics: Mapping[str, Any], model: str) -> list[list[str]]:
    """Each row whose metrics it has. An average, for one, was never trained."""
    rows = [["best run", metrics[WINNER]]] if WINNER in metrics else []
    if "averaged" in metrics:
        rows.append(["mean of", "\n".join(f"{share:.3g} x {name}" for name, share in metrics["averaged"]["rows"])])
    if "branched_from" in metrics:
        start, own = f"step {metrics['branch_step']:,} of {metrics['branched_from']}", metrics["steps_trained"]
        rows.append(["from", start + (f", trained on to step {metrics['branch_step'] + own:,}" if own else "")])
    if "final_reward" in metrics:  # GRPO's loss says nothing.
        first, last = metrics["first_reward"], metrics["final_reward"]
        rows.append(["reward", f"{first:.2f} in the first step, {last:.2f} in the last"])
    elif "final_loss" in metrics:
        rows.append(["loss", f"{metrics['first_loss']:.2f} before training, {metrics['final_loss']:.2f} after"])
    if "validation_loss" in metrics:
        rows.append(
            ["validation", f"loss {metrics['validation_loss']:.2f}, {metrics['bits_per_byte']:.2f} bits per byte"]
        )
    if "tokens_per_second" in metrics:
        adapter = f"an adapter of {metrics['trained_parameters']:,} on " if "trained_parameters" in metrics else ""
        speed = f"{metrics['tokens_per_second']:,} tokens/s"
        rows.append(["trained", f"{adapter}{metrics['parameters']:,} parameters, {speed}"])
    rows.append(["model", model])
    rows += [["W&B", metrics["wandb_url"]]] if "wandb_url" in metrics else []
    if "sample" in metrics:
        lines = printable(metrics["sample"].strip()).split("\n")
        rows.append(["sample", "\n".join(textwrap.fill(line, _SAMPLE_COLUMNS) for line in lines)])
    return rows


@click.command()
@click.argument("experiment", nargs=-1)
@click.option("--port", type=click.IntRange(1, 65535), default=3000, show_default=True, help="The port to listen on.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The UI has no login, so keep it private.")
def ui(experiment: Sequence[str], port: int, host: str) -> None:
    """Serve the Dagster UI.

    It shows the experiments named here, else those in MARIN_EXPERIMENTS, else the shipped ones that suit a laptop.
    """
    store = open_store()
    names = list(experiment) or named_experiments()
    handles = lineage(load_experiments(names))  # A mistake is easier to read here than in the UI.
    environment = {
        # `dagster dev` hangs if it is given a module both ways.
        **{name: value for name, value in os.environ.items() if name != "DAGSTER_MODULE_NAME"},
        "DAGSTER_HOME": dagster_home(),
        "MARIN_PREFIX": store.prefix,
        "MARIN_USER": store.user,
        "MARIN_EXPERIMENTS": ",".join(names),
    }
    page = graph_page(handle.name for handle in handles)
    click.echo(f"Starting the UI (Ctrl-C stops it). The whole graph is at\nhttp://{host}:{port}{page}")
    sys.stdout.flush()
    options = ["--module-name", "marin_assets.definitions", "--host", host, "--port", str(port)]
    command = [sys.executable, "-W", "ignore", "-m", "dagster", "dev", *options, "--log-level", "warning"]
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's `&` ignores it, and Dagster would then ignore SIGTERM too.
    os.execve(sys.executable, command, environment)
