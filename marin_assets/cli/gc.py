"""`gc`: deleting the user's own dev versions."""

import datetime
import json
from collections.abc import Sequence
from typing import Any

import click

from marin_assets import storage
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.artifacts.graph.names import DEV
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.lease import Busy, is_leased, try_lease
from marin_assets.cli.output import json_option, print_json
from marin_assets.orchestration.display import format_size, format_table
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.orchestration.settings import open_store


def _reason_to_keep(folder: Folder, leased: Sequence[Folder], wanted: set[str], days: float) -> str | None:
    if str(folder) in wanted:
        return "an experiment uses it"
    if (last := folder.last_attempt()) is None:
        return "it has no record of an attempt"
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(last.finished or last.started)
    if age < datetime.timedelta(days=days):
        return "it is too recent"
    if folder.foreign_files(folder.sizes(), folder.readable_record()):
        return "it holds files that are not ours"
    for other in leased:
        if other is folder:
            return "it is being built"
        if (attempt := other.last_attempt()) and f'"$artifact": "{folder}"' in json.dumps(attempt.config):
            return f"{other} is being built from it"
    return None


@click.command()
@click.option("--keep", metavar="EXPERIMENT", multiple=True, help="Keep what this experiment uses. May be repeated.")
@click.option("--older-than", metavar="DAYS", type=click.FloatRange(0, 100_000), default=0, help="Keep newer ones.")
@click.option("--delete", is_flag=True, help="Delete them, instead of only listing them.")
@json_option
def gc(keep: Sequence[str], older_than: float, delete: bool, as_json: bool) -> None:
    """List your dev versions that could be deleted. Calendar versions and builds in progress are never touched."""
    store = open_store()
    wanted = set(map(str, lineage(load_experiments(keep))))
    folders = [folder for folder in store.folders() if folder.version == DEV]
    leased = list(filter(is_leased, folders))
    entries: list[dict[str, Any]] = []
    for folder in folders:
        size = sum(storage.list_files(folder.path).values())
        reason = _reason_to_keep(folder, leased, wanted, older_than)
        if delete and reason is None:  # A build may have started while others were being deleted.
            reason = _reason_to_keep(folder, list(filter(is_leased, folders)), wanted, older_than)
        if delete and reason is None:
            try:
                with try_lease(folder) as held:
                    held.delete()
            except Busy:
                reason = "it is being built"
        action = "keep" if reason else "deleted" if delete else "delete"
        entries.append({"name": folder.name, "version": DEV, "action": action, "reason": reason, "bytes": size})
    if as_json:
        print_json(entries)
        return
    total = format_size(sum(entry["bytes"] for entry in entries if entry["action"] != "keep"))
    rows = [[e["action"], f"{e['name']}@dev", format_size(e["bytes"]), e["reason"] or ""] for e in entries]
    click.echo(format_table(rows) if rows else f"You have no dev versions in {store.prefix}.")
    if rows:
        click.echo(f"\nFreed {total}." if delete else f"\nNothing was deleted. With --delete, this frees {total}.")
