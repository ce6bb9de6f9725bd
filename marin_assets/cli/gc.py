"""`gc`: deleting the user's own dev versions, or the work that earlier attempts keep."""

import datetime
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from marin_assets import storage
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.artifacts.graph.names import DEV
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.artifacts.store.earlier_work import unused_work
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.lease import Busy, is_leased, try_lease
from marin_assets.artifacts.store.record import RECORD_FILE
from marin_assets.cli.output import json_option, print_json
from marin_assets.orchestration.display import format_size, format_table
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.orchestration.settings import open_store
from marin_assets.steps.training.branch_point import branch_of

Entry = dict[str, Any]


def _is_recent(attempt: Attempt, days: float) -> bool:
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(attempt.finished or attempt.started)
    return age < datetime.timedelta(days=days)


def _reason_to_keep(folder: Folder, leased: Sequence[Folder], wanted: set[str], days: float) -> str | None:
    if str(folder) in wanted:
        return "an experiment uses it"
    if (last := folder.last_attempt()) is None:
        return "it has no record of an attempt"
    if _is_recent(last, days):
        return "it is too recent"
    if folder.readable_record() is None and storage.locate(folder.path, RECORD_FILE):
        return "its record cannot be read; see `marin-assets verify`"
    if folder.foreign_files(folder.sizes(), folder.readable_record()):
        return "it holds files that are not ours"
    for other in leased:
        if other is folder:
            return "it is being built"
        if (attempt := other.last_attempt()) and f'"$artifact": "{folder}"' in json.dumps(attempt.config):
            return f"{other} is being built from it"
    return None


def _entry(folder: Folder, path: str) -> Entry:
    return {"name": folder.name, "version": folder.version, "bytes": sum(storage.list_files(path).values())}


def _outcome(reason: str | None, delete: bool) -> Entry:
    return {"action": "keep" if reason else "deleted" if delete else "delete", "reason": reason}


def _parent_of(folder: Folder) -> str | None:
    point = (last := folder.last_attempt()) and branch_of(last.config)
    return str(point.run) if point else None


def _keep_parents(folders: Sequence[Folder], reasons: dict[str, str | None]) -> None:
    """The steps of a branch before its own are its parent's, and only that has their states."""
    by_label = {str(folder): folder for folder in folders}
    kept = [label for label, reason in reasons.items() if reason]
    for label in kept:
        if (parent := _parent_of(by_label[label])) in by_label and not reasons[parent]:
            reasons[parent] = f"{label} branches from it"
            kept.append(parent)


def _unless_busy(folder: Folder, change: Callable[[Folder], object]) -> str | None:
    """Make a change under the folder's lease. Returns the reason if that is taken."""
    try:
        with try_lease(folder) as held:
            change(held)
    except Busy:
        return "it is being built"
    return None


def _remove_work(path: str, held: Folder) -> None:
    """The record goes first, so that half of a result is never restored."""
    held.remove([storage.join(path, RECORD_FILE)])
    held.remove([path])
    held.sweep()


def _collect_versions(store: Store, wanted: set[str], days: float, delete: bool) -> Iterator[Entry]:
    folders = [folder for folder in store.folders() if folder.version == DEV]
    leased = list(filter(is_leased, folders))
    reasons = {str(folder): _reason_to_keep(folder, leased, wanted, days) for folder in folders}
    _keep_parents(folders, reasons)
    for folder in folders:
        entry, reason = _entry(folder, folder.path), reasons[str(folder)]
        if delete and reason is None:  # A build may have started while others were being deleted.
            reason = _reason_to_keep(folder, list(filter(is_leased, folders)), wanted, days)
        if delete and reason is None:
            reason = _unless_busy(folder, Folder.delete)
        yield entry | _outcome(reason, delete)


def _collect_attempts(store: Store, wanted: set[str], days: float, delete: bool) -> Iterator[Entry]:
    folders = store.folders()
    being_branched = {_parent_of(folder) for folder in folders if is_leased(folder)}
    for folder in folders:
        for attempt, path in unused_work(folder):
            entry = _entry(folder, path) | {"attempt": attempt.id}
            reasons = {
                "an experiment uses it": str(folder) in wanted,
                "it is too recent": _is_recent(attempt, days),
                "it is being built": is_leased(folder),
                "a branch is being built from it": str(folder) in being_branched,
            }
            reason = next((text for text, holds in reasons.items() if holds), None)
            if delete and reason is None:
                reason = _unless_busy(folder, functools.partial(_remove_work, path))
            yield entry | _outcome(reason, delete)
        yield from _collect_uploads(folder, delete)


def _collect_uploads(folder: Folder, delete: bool) -> Iterator[Entry]:
    """What killed workers were uploading is billed, and nothing can resume it."""
    if not (sizes := folder.abandoned_uploads()) or not (last := folder.last_attempt()):
        return
    entry = {"name": folder.name, "version": folder.version, "bytes": sum(sizes), "attempt": last.id}
    reason = "it is being built" if is_leased(folder) else None
    if delete and reason is None:
        reason = _unless_busy(folder, Folder.sweep)
    yield entry | {"uploads": len(sizes)} | _outcome(reason, delete)


@click.command()
@click.option("--attempts", is_flag=True, help="Instead: states and uploads that were left behind, in any version.")
@click.option("--keep", metavar="EXPERIMENT", multiple=True, help="Keep what this experiment uses. May be repeated.")
@click.option("--older-than", metavar="DAYS", type=click.FloatRange(0, 100_000), default=0, help="Keep newer ones.")
@click.option("--delete", is_flag=True, help="Delete them, instead of only listing them.")
@json_option
def gc(attempts: bool, keep: Sequence[str], older_than: float, delete: bool, as_json: bool) -> None:
    """List your dev versions that could be deleted. Built calendar versions and builds in progress always stay."""
    store = open_store()
    wanted = set(map(str, lineage(load_experiments(keep))))
    entries = list((_collect_attempts if attempts else _collect_versions)(store, wanted, older_than, delete))
    if as_json:
        print_json(entries)
    elif entries:
        click.echo(format_table([_row(entry) for entry in entries]))
        total = format_size(sum(entry["bytes"] for entry in entries if entry["action"] != "keep"))
        click.echo(f"\nFreed {total}." if delete else f"\nNothing was deleted. With --delete, this frees {total}.")
    else:
        click.echo(
            f"{'No earlier attempt keeps any work' if attempts else 'You have no dev versions'} in {store.prefix}."
        )


def _row(entry: Entry) -> list[str]:
    label = f"{entry['name']}@{entry['version']}" + (f" attempt {entry['attempt']}" if "attempt" in entry else "")
    label += ", abandoned uploads" if "uploads" in entry else ""
    return [entry["action"], label, format_size(entry["bytes"]), entry["reason"] or ""]
