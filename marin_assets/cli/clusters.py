"""`cluster`: the clusters of `.marin.yaml`, a trial of one, and what lost coordinators left on it."""

import dataclasses
import sys
import time
from collections.abc import Callable

import click

from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.cli.output import json_option, print_json
from marin_assets.compute import orphans
from marin_assets.compute.config_file import FILE_NAME, find_config
from marin_assets.errors import MarinError
from marin_assets.orchestration.cluster_check import ClusterCheck
from marin_assets.orchestration.display import format_table, printable
from marin_assets.orchestration.settings import load_dotenv, open_settings
from marin_assets.redaction import redact


@click.group()
def cluster() -> None:
    """List the clusters in .marin.yaml, try one, and clean up on it."""


@cluster.command("list")
@json_option
def list_clusters(as_json: bool) -> None:
    """List the clusters, with their regions and stores."""
    load_dotenv()
    clusters = find_config().clusters.values()
    described = [
        {
            "name": each.name,
            "backend": each.backend,
            "context": each.context,
            "project": each.project,
            "prefix": each.prefix,
            "regions": {
                name: {"prefix": each.prefix_in(name), "devices": r.devices} for name, r in each.regions.items()
            },
        }
        for each in clusters
    ]
    if as_json:
        print_json(described)
        return
    rows = [["NAME", "BACK END", "WHERE", "REGION", "PREFIX", "DEVICES"]]
    for each in clusters:
        for name in each.regions or [""]:
            region = each.regions.get(name)
            where = (region and region.context) or each.context or each.project or each.partition or ""
            rows.append(
                [
                    each.name,
                    each.backend,
                    where,
                    name,
                    each.prefix_in(name) or "",
                    " ".join((region and region.devices) or ()),
                ]
            )
    click.echo(
        printable(format_table(rows))
        if described
        else f"No clusters. Describe one in {FILE_NAME}: see docs/clusters.md."
    )


@cluster.command()
@click.option("--device", default="cpu", show_default=True, help="What the job asks for, such as h100x8 or v6e-4.")
@click.option(
    "--replicas", type=click.IntRange(1), default=1, help="With 2, it tries the network between machines too."
)
@click.option(
    "--wait", type=click.FloatRange(0, min_open=True), default=10, show_default=True, help="Minutes in the queue."
)
def check(device: str, replicas: int, wait: float) -> None:
    """Try the store, its locking, the credentials, a short job and its environment, and say what to mend.

    It leaves nothing behind, and exits with 1 if a check fails.
    """
    store, compute = open_settings()
    if not compute.has_backend:
        raise MarinError("name the cluster to check with --cluster")
    resources = dataclasses.replace(ResourceConfig.with_device(device), replicas=replicas)
    trial = ClusterCheck(store, compute, lambda text: click.echo(printable(f"{'':<20}{text}"), err=True))
    checks = {
        "store": (trial.store, set()),
        "locking": (trial.locking, {"store"}),
        "access": (trial.access, set()),
        "job": (lambda: trial.job(resources, wait), {"locking", "access"}),
        "environment": (trial.environment, {"job"}),
    }
    passed = set[str]()
    try:
        for name, (attempt, needs) in checks.items():
            verdict, text = (
                _try(attempt) if needs <= passed else ("skipped", f"it needs {' and '.join(sorted(needs - passed))}")
            )
            passed |= {name} if verdict == "ok" else set()
            click.echo(printable(f"{verdict:<8}{name:<12}{text}".replace("\n", "\n" + " " * 20)))
    finally:
        trial.clean_up()
    sys.exit(passed != set(checks))


def _try(attempt: Callable[[], str]) -> tuple[str, str]:
    try:
        return "ok", attempt()
    except (MarinError, OSError) as error:
        return "FAILED", redact(str(error))


@cluster.command("sweep")
def delete_orphans() -> None:
    """Delete the jobs or TPU slices whose coordinator is gone.

    It touches only what marin-assets made for this cluster's stores. Telling a live coordinator from a dead one takes a
    minute or two.
    """
    store, compute = open_settings()
    if not compute.has_backend:
        raise MarinError("name the cluster to clean up with --cluster")
    prefixes = orphans.prefixes_of(compute.cluster, store.prefix)
    result = orphans.delete_orphans(compute.backend, prefixes, {})
    deleted = result.deleted
    if result.seen_leases:
        click.echo(f"Watching for {result.seconds:g} s whether coordinators are alive.", err=True)
        time.sleep(result.seconds + 1)
        result = orphans.delete_orphans(compute.backend, prefixes, result.seen_leases)
        deleted += result.deleted
    lines = [*(f"deleted {owned.name}" for owned in deleted), *result.failures]
    click.echo(printable("\n".join(lines) or "Nothing was left behind."))
    sys.exit(bool(result.failures))
