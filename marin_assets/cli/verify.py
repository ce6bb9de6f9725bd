"""`verify`: rehashing artifacts, and withdrawing the damaged ones."""

import sys
from collections.abc import Sequence

import click

from marin_assets import storage
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.lease import try_lease
from marin_assets.artifacts.store.record import RECORD_FILE, UnreadableRecord, content_mismatches
from marin_assets.cli.output import json_option, print_json
from marin_assets.orchestration.display import printable
from marin_assets.orchestration.settings import open_store


def _check(folder: Folder) -> tuple[list[str], list[str]]:
    """What is wrong with the record's files, and the files that are not ours."""
    try:
        record = folder.record()
    except UnreadableRecord as error:
        return ([str(error)], []) if folder.was_started() else ([], [RECORD_FILE])
    if record is None:
        return [], []
    foreign = folder.foreign_files(folder.sizes(), record)
    return content_mismatches(record.files, record.location or folder.path), foreign


def _repair(folder: Folder) -> None:
    with try_lease(folder) as held:
        if _check(held)[0]:
            held.withdraw()


@click.command()
@click.argument("artifact", nargs=-1)
@click.option("--repair", is_flag=True, help="Withdraw what is damaged, so that the next run builds it again.")
@json_option
def verify(artifact: Sequence[str], repair: bool, as_json: bool) -> None:
    """Check every byte of the named artifacts, or of all, against their records."""
    store = open_store()
    folders = [folder for text in artifact for folder in store.find(text)] if artifact else store.folders()
    reports = []
    for folder in folders:
        damage, foreign = _check(folder)
        if damage and repair:
            _repair(folder)
        status = "damaged" if foreign or (damage and not repair) else "repaired" if damage else "ok"
        if status == "ok" and not storage.exists(storage.join(folder.path, RECORD_FILE)):
            status = "unbuilt"
        problems = [*damage, *(f"{name} was not written by marin-assets; move it away" for name in foreign)]
        reports.append({"name": folder.name, "version": folder.version, "status": status, "problems": problems})
        if not as_json:
            if damage:
                problems.append(
                    "withdrawn: run its experiment to build it again"
                    if repair
                    else f"to build it again: marin-assets verify {folder} --repair"
                )
            click.echo(printable("\n           ".join([f"{status:<8} {folder}", *problems])))
    if as_json:
        print_json(reports)
    elif not reports:
        click.echo(f"There are no artifacts in {store.prefix}.")
    sys.exit(any(report["status"] == "damaged" for report in reports))
