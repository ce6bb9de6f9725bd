"""Folders that `datasets` wrote with `save_to_disk`. Each lists its files, and later calls leave others there."""

import posixpath
from collections.abc import Iterable
from typing import Any

from marin_assets import storage
from marin_assets.errors import MarinError


def _listed(root: str, folder: str, file: str, key: str) -> list[Any] | None:
    if (path := storage.locate(storage.join(root, folder), file)) is None:
        return None
    try:
        content = storage.read_json(path)
    except ValueError as error:
        raise MarinError(f"{path}: not valid JSON ({error})") from None
    return content.get(key) if isinstance(content, dict) else None


def _saved_shards(root: str, names: list[str]) -> dict[str, list[str]]:
    """The shards of each saved dataset that has one among `names`, by its folder."""
    shards, present = {}, set(names)
    for folder in dict.fromkeys(posixpath.dirname(name) for name in names if name.endswith(".arrow")):
        listed = _listed(root, folder, "state.json", "_data_files") or []
        if present.intersection(own := [posixpath.join(folder, entry["filename"]) for entry in listed]):
            shards[folder] = own
    return shards


def _splits(root: str, folders: Iterable[str]) -> dict[str, list[str]]:
    """The splits of each saved `DatasetDict` that one of the folders lies in, by its folder."""
    parents = dict.fromkeys(posixpath.dirname(folder) for folder in folders if folder)
    return {parent: found for parent in parents if (found := _listed(root, parent, "dataset_dict.json", "splits"))}


def without_leftovers(root: str, names: Iterable[str], *, all_splits: bool = False) -> list[str]:
    """The names below `root`, but from a saved dataset's folder only the files that `load_from_disk` reads.

    It refuses several splits of one dataset, unless `all_splits`: held-out data would be trained on.
    """
    shards = _saved_shards(root, names := list(names))
    splits = _splits(root, shards)
    for parent, declared in splits.items():
        inside = {posixpath.basename(each): each for each in shards if each and posixpath.dirname(each) == parent}
        shards |= {folder: [] for split, folder in inside.items() if split not in declared}
        if len(found := [split for split in declared if split in inside]) > 1 and not all_splits:
            example = storage.join(root, parent, "train" if "train" in found else found[0])
            raise MarinError(
                f"{storage.join(root, parent)} is a saved dataset with the splits {', '.join(found)}. "
                f"Name the folder of one split, such as {example}."
            )
    wanted = {name for own in shards.values() for name in own}
    if missing := _missing(root, wanted.difference(names)):
        raise MarinError(f"{storage.join(root, missing)} is missing, although the state.json beside it lists it")
    folders = tuple(f"{folder}/" if folder else "" for folder in (*shards, *splits))
    return [name for name in names if name in wanted or not name.startswith(folders)]


def _missing(root: str, names: set[str]) -> str | None:
    return next((name for name in sorted(names) if not storage.exists(storage.join(root, name))), None)
