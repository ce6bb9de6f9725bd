"""The environment variables that reach workers on other machines. Nothing else from the shell does."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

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
    given = _given(section)
    _hide(logins := _hub_login(given) | _wandb_login(given))
    return logins | given


def hide_logins(section: Mapping[str, str | None]) -> None:
    """Without the Hub's client: it is slow to import, reads its variables only then, and may go online."""
    logins, cache = _wandb_login(_given(section)), os.environ.get("XDG_CACHE_HOME", "~/.cache")
    path = os.environ.get("HF_TOKEN_PATH", os.environ.get("HF_HOME", f"{cache}/huggingface") + "/token")
    with contextlib.suppress(OSError, UnicodeError):
        logins["HF_TOKEN"] = Path(os.path.expandvars(os.path.expanduser(path))).read_text().strip()
    _hide(logins)


def _given(section: Mapping[str, str | None]) -> dict[str, str]:
    def here(names: list[str]) -> dict[str, str]:
        return {name: os.environ[name] for name in names if name in os.environ}

    written = {name: value for name, value in section.items() if value is not None}
    return here([*_ALWAYS, *section]) | written | here(command_line_names())


def _hide(logins: Mapping[str, str]) -> None:
    # Not under their own names: a client here would then no longer renew a token that expires.
    os.environ.update({_LOGIN + name: logins[name] for name in _ALWAYS if name in logins})


def _hub_login(given: Mapping[str, str]) -> dict[str, str]:
    if "HF_TOKEN" in given:
        return {}
    from huggingface_hub import constants, get_token

    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:  # The user has told the client not to send it.
        return {}
    try:
        return {"HF_TOKEN": token} if (token := get_token()) else {}
    except PermissionError:  # In an HF_HOME that a lab shares, it may be someone else's.
        return {}


def _wandb_login(given: Mapping[str, str]) -> dict[str, str]:
    """The key comes with its server, so that it is never sent to another."""
    if "WANDB_API_KEY" in given or given.get("WANDB_MODE", os.environ.get("WANDB_MODE")) in ("offline", "disabled"):
        return {}
    server = given.get("WANDB_BASE_URL") or chosen_server()
    key = saved_key(server)
    return {"WANDB_API_KEY": key, **({"WANDB_BASE_URL": server} if server else {})} if key else {}
