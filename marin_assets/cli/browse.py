"""`ls` and `show`: what is in the store."""

import dataclasses
import textwrap
from collections.abc import Mapping
from typing import Any

import click

from marin_assets import visuals
from marin_assets.artifacts.graph.diff import flatten
from marin_assets.artifacts.graph.sources import identities
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.record import Record, UnreadableRecord, size_mismatches
from marin_assets.cli.output import format_visual, json_option, print_json, short_path
from marin_assets.errors import MarinError, shorten_list
from marin_assets.globs import matching
from marin_assets.orchestration.display import format_metric, format_size, format_table, printable
from marin_assets.orchestration.settings import open_store

_FILES_SHOWN = 12


def _status(folder: Folder) -> tuple[str, Record | None, str | None]:
    """Also the record, and what is wrong."""
    try:
        if (record := folder.record()) is not None:
            problems = [] if record.location else size_mismatches(record.files, folder.sizes())
            status = "damaged" if problems else "partial" if record.missing_inputs else "built"
            return status, record, shorten_list(problems) or None
    except UnreadableRecord as error:
        return "damaged", None, str(error)
    except (MarinError, OSError) as error:
        return "unreadable", None, str(error)
    attempt = folder.last_attempt()
    status = attempt.shown_status if attempt else "unfinished"
    return "withdrawn" if status == "succeeded" else status, None, None


@click.command()
@click.argument("pattern", default="**")
@json_option
def ls(pattern: str, as_json: bool) -> None:
    """List the artifacts in the store, or those whose names match PATTERN, such as checkpoints or 'raw/wiki*'."""
    store = open_store()
    entries: list[dict[str, Any]] = []
    for folder in store.folders():
        if matching([folder.name], pattern):
            status, record, problem = _status(folder)
            entries.append(
                {
                    "name": folder.name,
                    "version": folder.version,
                    "status": status,
                    "problem": problem,
                    "path": folder.path,
                    "kind": record and record.kind,
                    "bytes": record and record.size,
                    "digest": record and record.digest,
                    "finished": record and record.provenance["finished"],
                }
            )
    if as_json:
        print_json(entries)
    elif entries:
        rows = [
            [
                entry["name"],
                entry["version"],
                entry["status"],
                "" if entry["bytes"] is None else format_size(entry["bytes"]),
                (entry["finished"] or "")[:16].replace("T", " "),
            ]
            for entry in entries
        ]
        click.echo(format_table([["NAME", "VERSION", "STATUS", "SIZE", "BUILT (UTC)"], *rows]))
        for entry in (entry for entry in entries if entry["problem"]):
            click.echo(printable(f"{entry['name']}@{entry['version']}: {entry['problem']}"), err=True)
    else:
        which = "" if pattern == "**" else f" that match {pattern}"
        click.echo(f"There are no artifacts{which} in {store.prefix}.")


@click.command()
@click.argument("artifact")
@json_option
def show(artifact: str, as_json: bool) -> None:
    """Show an artifact's results, config, inputs and attempts.

    ARTIFACT is NAME@VERSION, a path, or a NAME alone for its newest version.
    """
    folder = open_store().find(artifact)[-1]
    status, record, problem = _status(folder)
    attempts = folder.attempts()
    if as_json:
        header = {"name": folder.name, "version": folder.version, "status": status, "path": folder.path}
        tries = [{**dataclasses.asdict(attempt), "log": attempt.log} for attempt in attempts]
        print_json({**header, **(record.to_json() if record else {}), "attempts": tries})
        return
    click.echo(printable(f"{folder} ({status})\n{short_path(folder.path)}"))
    if problem:
        click.echo(printable(problem))
    if record is not None:
        for title, fields in _sections(record).items():
            _print_section(title, fields)
        for title, visual in record.summary.items():
            if visuals.visual_type(visual) == "table":
                click.echo(f"\n{printable(title).replace('_', ' ').capitalize()}\n{format_visual(visual)}")
    notes = {attempt.id: f"{attempt.status}\n{attempt.error or ''}".strip() for attempt in attempts}
    _print_section(f"Attempts (logs in {short_path(attempts[0].folder.rpartition('/')[0])})" if attempts else "", notes)


def _sections(record: Record) -> dict[str, Mapping[str, Any]]:
    provenance, git = record.provenance, record.provenance["git"]
    files = {name or str(record.location): format_size(file["size"]) for name, file in record.files.items()}
    return {
        "Results": {
            name: format_metric(name, value) for name, value in record.summary.items() if not visuals.visual_type(value)
        },
        "Checks": {name: ("" if r["passed"] else "FAILED: ") + r["message"] for name, r in record.checks.items()},
        "Config": {name: text for name, text in flatten(record.config).items() if name},
        "Inputs": {f"{name}@{record.ancestors[name].version}": record.ancestors[name].digest for name in record.inputs},
        "Sources": identities(record.sources),
        f"Files ({len(files):,}, {format_size(record.size)})": dict(list(files.items())[:_FILES_SHOWN]),
        "Provenance": {
            "fingerprint": record.fingerprint,
            "digest": record.digest,
            **({"digest before its repair": earlier} if (earlier := provenance.get("replaces_digest")) else {}),
            "built": f"{provenance['finished']} by {provenance['user']} on {provenance['hardware']['host']}",
            "defined at": short_path(provenance["defined_at"]),
            "git": git["commit"] + (" with uncommitted changes" if git["dirty"] else "") if git else "no repository",
            "Dagster run": provenance["dagster_run"],
        },
    }


def _print_section(title: str, fields: Mapping[str, Any]) -> None:
    if fields:
        rows = [[printable(name), printable(visuals.format_value(value))] for name, value in fields.items()]
        click.echo(f"\n{title}\n" + textwrap.indent(format_table(rows), "  "))
