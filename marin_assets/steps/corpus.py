"""The `source` argument of the steps that read documents: what it may be, and which files it means."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.handle import make_handle
from marin_assets.artifacts.recipe import Job
from marin_assets.artifacts.record import RECORD_FILE
from marin_assets.artifacts.reference import ArtifactPath, ArtifactRef, Pointer, as_path
from marin_assets.artifacts.sources import FileSource, abridge
from marin_assets.data.formats import SUPPORTED, format_of, is_data_file
from marin_assets.errors import ConfigError, MarinError
from marin_assets.fields import reject
from marin_assets.globs import is_hidden, matching
from marin_assets.steps.download import SPLITS_FILE, HubSplits
from marin_assets.steps.hub_source import means_hub

OneSource = str | os.PathLike[str] | Pointer
Sources = OneSource | Sequence[OneSource]


@dataclass(frozen=True)
class HubSplit:
    """One split of a `HubSplits` download. A dataset may lack its validation split."""

    download: ArtifactRef
    split: str


Part = str | Pointer | HubSplit


def path_text(path: str | os.PathLike[str]) -> str:
    """`Path("a/b")` is a folder, although the string `"a/b"` is a Hub id."""
    text = os.fspath(path)
    return f"./{text}" if not isinstance(path, str) and means_hub(text) else text


def as_parts(value: object, field: str) -> tuple[Part, ...]:
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, str | os.PathLike | Pointer | HubSplit) and item != "" for item in items):
        reject(field, value, "a Hub id, a path, a glob, a URL, a handle, or a list of those")
    return tuple(path_text(item) if isinstance(item, os.PathLike) else item for item in items)


def with_downloads(
    parts: Iterable[Part],
    raw_name: str,
    version: str,
    *,
    use: str = "train",
    revision: str | None = None,
    subset: str | None = None,
    sample_count: int | None = None,
) -> tuple[Part, ...]:
    """Replace each Hub id by a download of its own, named `raw_name`, then `raw_name-2` and so on."""
    result: list[Part] = []
    downloads = 0
    for part in parts:
        if isinstance(part, str) and means_hub(part):
            downloads += 1
            recipe = HubSplits(hf_id=part, revision=revision, subset=subset, sample_count=sample_count, use=use)
            name = raw_name if downloads == 1 else f"{raw_name}-{downloads}"
            result.append(HubSplit(make_handle(name, version, recipe, None), use))
        else:
            result.append(part)
    if not downloads and (revision is not None or subset is not None):
        field, value = ("revision", revision) if revision is not None else ("subset", subset)
        raise ConfigError(f"{field}={value!r} applies to a Hub dataset id, and the source has none")
    return tuple(result)


def _file_source(pattern: str) -> FileSource:
    return FileSource(pattern, is_data_file, SUPPORTED)


def file_sources(parts: Iterable[Part]) -> list[FileSource]:
    return [_file_source(part) for part in parts if isinstance(part, str)]


def resolve_files(parts: Iterable[Part], job: Job) -> list[str]:
    """The files in order. One that several parts name is read once."""
    paths: list[str] = []
    for part in parts:
        if isinstance(part, str):
            paths += job.source(_file_source(part)).paths()
        elif isinstance(part, HubSplit):
            names = storage.read_json(job.path(part.download / SPLITS_FILE)).get(part.split, [])
            paths += [job.path(part.download / name) for name in names]
        else:
            paths += _artifact_files(as_path(part), job)
    for path in paths:
        format_of(path)
    return list(dict.fromkeys(paths))


def _artifact_files(pointer: ArtifactPath, job: Job) -> list[str]:
    root, path = job.path(pointer.artifact), job.path(pointer)
    if storage.exists(path) and not storage.is_folder(path):
        return [path]
    names = [
        name for name in storage.list_files(root, follow_links=True) if not is_hidden(name) and name != RECORD_FILE
    ]
    found = matching(names, pointer.relative or "**")
    if storage.is_folder(path):
        found = list(filter(is_data_file, found))
    if not found:
        raise MarinError(f"{pointer} matches no {SUPPORTED}. The artifact holds {abridge(names, 8) or 'nothing'}.")
    return [storage.join(root, name) for name in found]


def describe_parts(parts: Iterable[Part]) -> str:
    pointers = (part.download if isinstance(part, HubSplit) else part for part in parts)
    return abridge([_file_source(item).label if isinstance(item, str) else str(item) for item in pointers])
