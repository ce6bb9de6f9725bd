"""`artifact.json`: the record whose presence commits an artifact. docs/artifacts.md describes the format."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.checks import CheckResults
from marin_assets.artifacts.graph.sources import SourceState, identities
from marin_assets.errors import MarinError, check_format
from marin_assets.redaction import redact
from marin_assets.url_credentials import redact_url

FORMAT = 1
RECORD_FILE = "artifact.json"

Files = dict[str, dict[str, Any]]
"""`size` and `sha256` by relative path."""


class UnreadableRecord(MarinError):
    pass


@dataclass(frozen=True)
class Ancestor:
    """An artifact as it was when a descendant was built: enough to detect changes after its own folder is deleted."""

    version: str
    fingerprint: str
    digest: str
    sources: dict[str, str]
    inputs: list[str]
    attempt: str
    edition: int = 1


@dataclass(frozen=True, kw_only=True)
class Record:
    name: str
    version: str
    kind: str
    edition: int
    fingerprint: str
    digest: str
    config: dict[str, Any]
    recipe: dict[str, Any]
    inputs: list[str]
    ancestors: dict[str, Ancestor]
    sources: dict[str, SourceState]
    location: str | None
    """Where the files of an adopted artifact are."""
    files: Files
    summary: dict[str, Any]
    checks: CheckResults
    attempt: str
    provenance: dict[str, Any]

    @property
    def size(self) -> int:
        return sum(file["size"] for file in self.files.values())

    def as_ancestor(self) -> Ancestor:
        sources = identities(self.sources)
        return Ancestor(self.version, self.fingerprint, self.digest, sources, self.inputs, self.attempt, self.edition)

    def to_json(self) -> dict[str, Any]:
        content = {"format": FORMAT, **dataclasses.asdict(self)}
        content |= {key: redact(content[key]) for key in ("config", "recipe", "summary", "checks", "provenance")}
        return content | {key: redact(content[key], redact_url) for key in ("sources", "location")}


def read_record(path: str) -> Record | None:
    try:
        text = storage.read_bytes(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        content = json.loads(text)
        check_format(path, content["format"], FORMAT)
        content["ancestors"] = {name: Ancestor(**entry) for name, entry in content["ancestors"].items()}
        content["sources"] = {label: SourceState(**entry) for label, entry in content["sources"].items()}
        return Record(**{field.name: content[field.name] for field in dataclasses.fields(Record)})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnreadableRecord(f"{RECORD_FILE} is not a valid record") from error


def payload_digest(files: Files, payload: str) -> str:
    return storage.hash_json({name: file["sha256"] for name, file in files.items() if name.startswith(payload)})


def size_mismatches(files: Files, sizes: Mapping[str, int]) -> list[str]:
    """What a listing shows to be wrong with the files that a record names."""
    return [
        f"{name} has {sizes[name]:,} bytes instead of {file['size']:,}" if name in sizes else f"{name} is missing"
        for name, file in files.items()
        if sizes.get(name) != file["size"]
    ]


def content_mismatches(files: Files, root: str) -> list[str]:
    """Like `size_mismatches`, but reads every byte."""
    problems = []
    for name, file in files.items():
        path = storage.join(root, name)
        shown = name or path
        found = size_mismatches({shown: file}, {shown: storage.size(path)} if storage.exists(path) else {})
        problems += found or ([f"{shown} has changed content"] if storage.sha256(path) != file["sha256"] else [])
    return problems
