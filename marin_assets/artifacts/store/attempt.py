"""Attempts: each try at an artifact keeps its config, log and error, and works in a folder of its own.

A worker knows only its own attempt's path. One that outlives its coordinator can therefore write nothing that a later
attempt reads or commits.
"""

import dataclasses
import datetime
from dataclasses import dataclass, field
from typing import Any, Literal

from marin_assets import storage
from marin_assets.redaction import redact

Status = Literal["started", "succeeded", "failed", "interrupted"]


def utc_now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True, kw_only=True)
class Attempt:
    folder: str
    key: str
    """Hashes the recipe and the inputs. Only an attempt with the same key may resume this one."""
    fingerprint: str
    config: dict[str, Any]
    sources: dict[str, str]
    dagster_run: str | None
    started: str = field(default_factory=utc_now)
    finished: str | None = None
    status: Status = "started"
    error: str | None = None

    @property
    def id(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def work(self) -> str:
        return storage.join(self.folder, "work")

    @property
    def log(self) -> str:
        return storage.join(self.folder, "worker.log")

    @property
    def results(self) -> str:
        """The folder in which each worker leaves its result."""
        return storage.join(self.folder, "results")

    @property
    def shown_status(self) -> str:
        return "unfinished" if self.status == "started" else self.status

    def save(self) -> None:
        content = dataclasses.asdict(self)
        del content["folder"]
        content |= {key: redact(content[key]) for key in ("config", "error")}
        storage.write_json(storage.join(self.folder, "attempt.json"), content)

    def finish(self, status: Status, error: str | None = None) -> None:
        dataclasses.replace(self, status=status, error=error, finished=utc_now()).save()


def read_attempt(folder: str) -> Attempt | None:
    """None if the attempt ended before it wrote `attempt.json`."""
    try:
        content = storage.read_json(storage.join(folder, "attempt.json"))
        known = {field.name for field in dataclasses.fields(Attempt)}
        return Attempt(folder=folder, **{key: value for key, value in content.items() if key in known})
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None
