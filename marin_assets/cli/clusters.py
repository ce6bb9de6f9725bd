"""`cluster`: the clusters of `.marin.yaml`, and what lost coordinators left on one."""

import sys
import time

import click

from marin_assets.cli.output import json_option, print_json
from marin_assets.compute import orphans
from marin_assets.compute.config_file import FILE_NAME, find_config
from marin_assets.errors import MarinError
from marin_assets.orchestration.display import format_table, printable
from marin_assets.orchestration.settings import load_dotenv, open_settings


@click.group()
def cluster() -> None:
    """List the clusters in .marin.yaml, and clean up on one."""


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
            where = (region and region.context) or each.context or each.project or ""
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


@cluster.command("sweep")
def delete_orphans() -> None:
    """Delete the Jobs or TPU slices whose coordinator is gone.

    It touches only what marin-assets made for this cluster's stores. Telling a live coordinator from a dead one takes a
    minute.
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
