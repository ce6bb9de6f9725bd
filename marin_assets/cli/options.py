"""Options that choose the cluster. They set the variables that scripts and Dagster read, so there is one mechanism."""

import os
from collections.abc import Sequence

import click

from marin_assets.compute.placement import THIS_MACHINE, Compute
from marin_assets.compute.variables import set_command_line_variables


def _set_variable(_: click.Context, option: click.Parameter, value: str | None) -> None:
    if value:
        os.environ[f"MARIN_{str(option.name).upper()}"] = value


def _set_variables(_: click.Context, option: click.Parameter, pairs: Sequence[tuple[str, str]]) -> None:
    set_command_line_variables(dict(pairs))


def options_for(compute: Compute) -> list[str]:
    """For the commands that we suggest."""
    cluster = [] if compute.cluster is THIS_MACHINE else ["--cluster", compute.cluster.name]
    return cluster + (["--region", compute.region] if compute.region else [])


def _option(name: str, metavar: str, text: str) -> click.Option:
    return click.Option([name], metavar=metavar, help=text, callback=_set_variable, expose_value=False)


CLUSTER_OPTIONS = [
    _option("--cluster", "NAME", "A cluster in .marin.yaml. By default MARIN_CLUSTER, or this machine."),
    _option("--region", "REGION", "One of its regions, whose prefix is then the store. By default its first."),
]

variables_option = click.option(
    "-e",
    "--env",
    nargs=2,
    multiple=True,
    metavar="KEY VALUE",
    callback=_set_variables,
    expose_value=False,
    help="Set an environment variable, here and for the workers.",
)
