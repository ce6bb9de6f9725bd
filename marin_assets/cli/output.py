"""What the commands share when they print."""

import json
import os
import shutil
import sys
import textwrap
from typing import Any

import click

from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.record import Record
from marin_assets.errors import MarinError
from marin_assets.orchestration.display import format_rows, format_table, printable
from marin_assets.redaction import redact
from marin_assets.visuals import Visual

_CELL_CHARACTERS = 80

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(redact(value), indent=2))


def format_visual(table: Visual) -> str:
    def cell(value: str) -> str:
        text = " ".join(printable(value).split())
        return text[:_CELL_CHARACTERS] + "..." * (len(text) > _CELL_CHARACTERS)

    rows = [table["columns"], *format_rows(table)]
    return textwrap.indent(format_table([list(map(cell, row)) for row in rows]), "  ")


def short_path(path: str) -> str:
    """Relative to the working directory, if it is inside."""
    return path.removeprefix(os.getcwd().rstrip("/") + "/")


def this_program(*, from_anywhere: bool = False) -> list[str]:
    """What the user's shell needs to start it again. The PATH may have no `marin-assets`, or another one."""

    def runnable(path: str) -> str:
        path = os.path.abspath(path) if from_anywhere else short_path(path)
        return path if "/" in path else f"./{path}"

    script, on_path = sys.argv[0], shutil.which("marin-assets")
    if os.path.basename(script) != "marin-assets":
        return [runnable(sys.executable), "-m", "marin_assets.cli"]
    return ["marin-assets" if on_path and os.path.realpath(on_path) == os.path.realpath(script) else runnable(script)]


def built_record(store: Store, text: str) -> tuple[Folder, Record]:
    """The newest finished version of what a command's argument names."""
    folders = store.find(text)
    for folder in reversed(folders):
        if (record := folder.record()) is not None:
            return folder, record
    raise MarinError(f"{folders[-1]} is not built. `marin-assets logs {folders[-1]}` shows its attempts.")
