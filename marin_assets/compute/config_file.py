"""Reading `.marin.yaml`. The file may hold secrets, so no error quotes a line of it or the value of a variable."""

import codecs
import contextlib
import difflib
import os
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from marin_assets.compute.clusters import BACKENDS, Cluster, CoordinatorSize, Region, keys_of
from marin_assets.errors import ConfigError
from marin_assets.redaction import redacted_start

FILE_NAME = ".marin.yaml"
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_MAX_BYTES = 1 << 18
_MAX_VALUES = 100_000
_SLURM_WAIT_MINUTES = 7 * 24 * 60
"""Its queues take hours, and a job that gave up would lose its place."""


@dataclass(frozen=True)
class ConfigFile:
    path: str | None = None
    env: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    clusters: Mapping[str, Cluster] = field(default_factory=dict)


def find_config() -> ConfigFile:
    """`MARIN_CONFIG`, or else the nearest `.marin.yaml` of this user's, here or in a folder above."""
    if path := os.environ.get("MARIN_CONFIG"):
        if not os.path.isfile(path := os.path.abspath(os.path.expanduser(path))):
            raise ConfigError(f"MARIN_CONFIG is {path}, and there is no such file")
        return read_config(path)
    here = pathlib.Path.cwd()
    for file in (folder / FILE_NAME for folder in (here, *here.parents)):
        # Someone else's file in a shared folder above must not decide where this user's secrets go.
        if os.path.isfile(file) and (file.parent == here or file.stat().st_uid == os.getuid()):
            return read_config(str(file))
    return ConfigFile()


def read_config(path: str) -> ConfigFile:
    with _within(path):
        content = _section(_parse(path), ["env", "clusters"])
        with _within("clusters"):
            described = _section(content.get("clusters"))
        clusters = {name: _cluster(name, values) for name, values in described.items()}
        return ConfigFile(path, _variables(content.get("env")), clusters)


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def _parse(path: str) -> Any:
    import yaml

    with open(path, "rb") as file:
        raw = file.read(_MAX_BYTES + 1)
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"it is larger than {_MAX_BYTES >> 10} KiB")
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        loader = yaml.SafeLoader(text.replace("\r\n", "\n").removesuffix("\x1a"))
        root = loader.get_single_node()
        _prepare(root)
        return root and loader.construct_document(root)
    except UnicodeDecodeError:
        raise ConfigError("it is neither UTF-8 nor UTF-16 text") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = "a tab is used to indent" if "'\\t'" in str(error.problem) else "it is not valid YAML"
        raise ConfigError(f"line {mark.line + 1}, column {mark.column + 1}: {cause}" if mark else cause) from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError("it is not valid YAML") from None


def _prepare(root: Any) -> None:
    """Refuse repeated keys and runaway aliases, and keep variables and times as typed: 007 is not 7, nor 1:30 90."""
    stack = [(root, "", "")] if root else []
    for _ in range(_MAX_VALUES):
        if not stack:
            return
        node, key, section = stack.pop()
        if node.id == "scalar" and (section == "env" or key == "time_limit") and not node.tag.endswith(":null"):
            node.tag = "tag:yaml.org,2002:str"
        elif node.id == "sequence":
            stack += [(item, "", "") for item in node.value]
        elif node.id == "mapping":
            seen = set()
            for name, value in node.value:
                if name.id != "scalar" or name.value in seen:
                    raise ConfigError(f"line {name.start_mark.line + 1}: this key is repeated, or is not a name")
                seen.add(name.value)
                name.tag = name.tag if name.value == "<<" else "tag:yaml.org,2002:str"
                stack.append((value, name.value, key))
    raise ConfigError(f"its aliases expand to more than {_MAX_VALUES:,} values")


def _section(value: Any, keys: Sequence[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ConfigError("it must be a section of keys and values")
    for key in (value or {}) if keys else ():
        if keys and key not in keys:
            close = difflib.get_close_matches(key.lower(), keys, n=1)
            advice = f"Did you mean `{close[0]}`?" if close else f"The keys here are {', '.join(keys)}."
            raise ConfigError(f"`{redacted_start(key.partition('=')[0], 40)}` is not a key here. {advice}")
    return value or {}


def _variables(value: Any) -> dict[str, str | None]:
    with _within("env"):
        for name, text in _section(value).items():
            if not VARIABLE.fullmatch(name):
                shown = redacted_start(name.partition("=")[0], 40)
                raise ConfigError(f"`{shown}` is not the name of a variable. Write NAME: value.")
            if not isinstance(text, str | None) or "\0" in (text or ""):
                raise ConfigError(f"the value of {name} must be text. Put it in quotes.")
        return _section(value)


def _settings(value: Any, kind: type, backend: object) -> dict[str, Any]:
    return {key: item for key, item in _section(value, keys_of(kind, backend)).items() if item is not None}


def _cluster(name: str, value: Any) -> Cluster:
    with _within(f"cluster {name}"):
        backend = _section(value).get("backend")
        settings = _settings(value, Cluster, backend)
        if backend is None:
            raise ConfigError(f"it needs `backend`, one of {', '.join(BACKENDS)}")
        with _within("coordinator"):
            settings["coordinator"] = CoordinatorSize(
                **_settings(settings.get("coordinator"), CoordinatorSize, backend)
            )
        listed = settings.get("regions")
        with _within("regions"):
            described = dict.fromkeys(map(str, listed)) if isinstance(listed, list) else _section(listed)
        settings["regions"] = {}
        for region, values in described.items():
            with _within(f"region {region}"):
                settings["regions"][region] = Region(**_settings(values, Region, backend))
        if backend == "slurm":
            settings.setdefault("wait_minutes", _SLURM_WAIT_MINUTES)
        settings["env"] = _variables(settings.get("env"))
        return Cluster(name=name, **settings)
