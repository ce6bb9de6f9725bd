"""The values of a Slurm cluster's keys in `.marin.yaml`."""

import math
import re
import shlex
from collections.abc import Mapping

from marin_assets.errors import ConfigError
from marin_assets.fields import reject

_TIME = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,7}(?::[0-9]{1,2}){0,2})")
_OPTION = re.compile(r"--([a-z][a-z0-9-]*)(=.*)?")
_OURS = {
    "set `partition` instead": ("partition",),
    "set `account` instead": ("account",),
    "set `time_limit` instead": ("time",),
    "a step's `resources` decide that": ("nodes", "ntasks", "ntasks-per-node", "array"),
    "give variables in `env`": ("export", "export-file"),
    "marin-assets needs its own value": (
        *("job-name", "comment", "output", "error", "input", "chdir", "signal", "requeue", "wrap", "wait"),
        *("test-only", "clusters"),
    ),
}


def parse_seconds(text: str) -> int | None:
    """A time as Slurm writes it. None if it is anything else, such as `UNLIMITED`."""
    if not (match := _TIME.fullmatch(text)):
        return None
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def limit_minutes(value: object) -> int | None:
    """Rounded up, as Slurm does."""
    if value is None:
        return None
    if not (seconds := parse_seconds(str(value))):
        reject("time_limit", value, "minutes, hours:minutes:seconds or days-hours, such as 90, 12:00:00 or 2-0")
    return math.ceil(seconds / 60)


def sbatch_options(value: object) -> tuple[str, ...]:
    """From a list of `--name=value`, a line of them, or a section of names and values."""
    if isinstance(value, Mapping):
        value = [
            f"--{name.removeprefix('--')}" + ("" if setting is None or setting is True else f"={setting}")
            for name, setting in value.items()
            if setting is not False
        ]
    try:
        options = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        options = None
    if not isinstance(options, list | tuple):
        reject("options", value, "a list such as [--qos=high, --exclusive]")
    for option in options:
        if not isinstance(option, str) or not (match := _OPTION.fullmatch(option)):
            reject("each of options", option, "a long option of sbatch with its value, such as --qos=high")
        if reason := next((reason for reason, names in _OURS.items() if match[1] in names), None):
            raise ConfigError(f"options must not have --{match[1]}: {reason}")
    return tuple(options)
