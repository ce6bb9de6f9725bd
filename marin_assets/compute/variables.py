"""The environment variables that reach workers on other machines. Nothing else from the shell does."""

import os
from collections.abc import Mapping

from marin_assets.compute.config_file import VARIABLE
from marin_assets.errors import ConfigError
from marin_assets.redaction import FORWARDED
from marin_assets.training.wandb_login import chosen_server, saved_key

_ALWAYS = ("WANDB_API_KEY", "HF_TOKEN")
_LOGIN = "_MARIN_LOGIN_"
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
    """A name without a value in `env:` takes the value that it has here. Logins stand in for missing keys.

    From then on this process hides those logins as it does the variables.
    """

    def here(names: list[str]) -> dict[str, str]:
        return {name: os.environ[name] for name in names if name in os.environ}

    written = {name: value for name, value in section.items() if value is not None}
    given = here([*_ALWAYS, *section]) | written | here(command_line_names())
    logins = _hub_login(given) | _wandb_login(given)
    # Not under their own names: a client here would then no longer renew a token that expires.
    os.environ.update({_LOGIN + name: logins[name] for name in _ALWAYS if name in logins})
    return logins | given


def _hub_login(given: Mapping[str, str]) -> dict[str, str]:
    from huggingface_hub import get_token

    return {"HF_TOKEN": token} if "HF_TOKEN" not in given and (token := get_token()) else {}


def _wandb_login(given: Mapping[str, str]) -> dict[str, str]:
    """The key comes with its server, so that it is never sent to another."""
    if "WANDB_API_KEY" in given or given.get("WANDB_MODE", os.environ.get("WANDB_MODE")) in ("offline", "disabled"):
        return {}
    server = given.get("WANDB_BASE_URL") or chosen_server()
    key = saved_key(server)
    return {"WANDB_API_KEY": key, **({"WANDB_BASE_URL": server} if server else {})} if key else {}
