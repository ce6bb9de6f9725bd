"""What the commands share when they print."""

import json
import os
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def short_path(path: str) -> str:
    """Relative to the working directory, if it is inside."""
    return path.removeprefix(os.getcwd().rstrip("/") + "/")
