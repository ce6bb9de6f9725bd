"""What `wandb login` has written. The client's own readers are private, and importing it takes seconds."""

import configparser
import contextlib
import netrc
import os
import urllib.parse

# Newer clients save the key of the public service under the first name, and older ones under the second.
_PUBLIC_HOSTS = ("api.forge.coreweave.com", "api.wandb.ai")


def chosen_server() -> str | None:
    """From `WANDB_BASE_URL`, or from `wandb login --host`. None for the public service."""
    if server := os.environ.get("WANDB_BASE_URL"):
        return server
    folder = os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    settings = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):
        settings.read([os.path.join(folder, "settings"), os.path.join("wandb", "settings")])
    return settings.get("default", "base_url", fallback=None)


def saved_key(server: str | None) -> str | None:
    """Never that of a `default` entry, which is some other service's password."""
    host = urllib.parse.urlsplit(server).netloc if server else _PUBLIC_HOSTS[0]
    try:
        saved = netrc.netrc(os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")).hosts
    except (OSError, UnicodeError, netrc.NetrcParseError):
        return None
    return next(
        (saved[name][2] for name in (_PUBLIC_HOSTS if host in _PUBLIC_HOSTS else [host]) if name in saved), None
    )
