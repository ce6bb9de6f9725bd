"""The environment variables that reach workers on other machines. Nothing else from the shell does."""

import os
from collections.abc import Mapping

from marin_assets.compute.config_file import VARIABLE
from marin_assets.errors import ConfigError
from marin_assets.redaction import FORWARDED

_ALWAYS = ("WANDB_API_KEY", "HF_TOKEN")
_COMMAND_LINE = "_MARIN_GIVEN"


def _names(variable: str) -> list[str]:
    return list(filter(None, os.environ.get(variable, "").split(",")))


def _add_names(variable: str, names: Mapping[str, object]) -> None:
    if names:
        os.environ[variable] = ",".join(dict.fromkeys([*_names(variable), *names]))


def set_command_line_variables(variables: Mapping[str, str]) -> None:
    """Set what `-e` gives, here and for workers. It wins over `env:`."""
    for name in variables:
        if not VARIABLE.fullmatch(name):
            raise ConfigError(f"-e takes a name and then a value, and `{name.partition('=')[0]}…` is not a name")
    os.environ.update(variables)
    _add_names(_COMMAND_LINE, variables)
    _add_names(FORWARDED, variables)


def command_line_names() -> list[str]:
    return _names(_COMMAND_LINE)


def load_variables(section: Mapping[str, str | None]) -> None:
    """Set here what an `env:` section has. Like `.env`, it never overrides a variable that is set."""
    os.environ.update({name: value for name, value in section.items() if value is not None and name not in os.environ})
    _add_names(FORWARDED, section)


def forwarded_variables(section: Mapping[str, str | None]) -> dict[str, str]:
    """A name without a value in `env:` takes the value that it has here."""

    def here(names: list[str]) -> dict[str, str]:
        return {name: os.environ[name] for name in names if name in os.environ}

    written = {name: value for name, value in section.items() if value is not None}
    return here([*_ALWAYS, *section]) | written | here(command_line_names())
