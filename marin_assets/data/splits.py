"""Which files of a Hub dataset belong to which split: by its card if that says, else by their names."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from marin_assets.data.formats import (
    FORMATS,
    PROSE_EXTENSIONS,
    SUPPORTED,
    extension_of,
    format_of,
    is_data_file,
    split_compression,
)
from marin_assets.errors import MarinError
from marin_assets.globs import is_hidden, matching

_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*")
_OTHERWISE = "For an argument other than the source, pick its files with hf_download."
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def find_splits(dataset: str, names: Sequence[str], card: dict[str, Any], subset: str | None) -> dict[str, list[str]]:
    """The data files of each split. An alias such as `dev` becomes `validation`, unless a card declares both."""
    names = [name for name in names if is_data_file(name) and not is_hidden(name)]
    config = _choose_config(dataset, card.get("configs") or [], subset)
    folder = config.get("data_dir") if config else subset
    if config and config.get("data_files"):
        splits = _declared_splits(config["data_files"], names, f"{folder.strip('/')}/" if folder else "")
    elif folder:
        folder = folder.strip("/")
        inside = matching(names, folder) or matching(names, f"data/{folder}")
        if not inside:
            folders = sorted({name.removeprefix("data/").partition("/")[0] for name in names if "/" in name})
            raise MarinError(f"{dataset} has no subset {subset!r}. It has: {', '.join(folders[:20])}")
        splits = _splits_by_name(inside, skip=len(folder))
    else:
        splits = _splits_by_name(matching(names, "data/*-[0-9]*-of-[0-9]*") or names)
    if not splits:
        raise MarinError(f"{dataset} holds no {SUPPORTED}")
    return splits


def choose_splits(
    dataset: str, names: Sequence[str], card: dict[str, Any], use: str, subset: str | None, split: str | None
) -> dict[str, list[str]]:
    """The files to download for one `use`: "train", with the validation split if any, "validation" or "evaluation"."""
    if use == "evaluation":
        return {use: held_out_files(dataset, names, card)}
    found, split = find_splits(dataset, names, card, subset), split or "train"
    if use == "validation":
        return {use: next(found[name] for name in ("validation", "test", "train", *found) if name in found)}
    if (chosen := split if split in found else canonical_split(split)) not in found:
        raise MarinError(f"{dataset} has no {split} split, only {' and '.join(found)}. Pick one with split=.")
    has_validation = "validation" in found and canonical_split(chosen) not in ("validation", "test")
    return {"train": found[chosen]} | ({"validation": found["validation"]} if has_validation else {})


def held_out_files(dataset: str, names: Sequence[str], card: dict[str, Any]) -> list[str]:
    """The files of every subset's splits other than `train`, or of `train` in a subset that has no other."""
    files: set[str] = set()
    for subset in [config.get("config_name") for config in card.get("configs") or [{}]]:
        splits = find_splits(dataset, names, card, None if subset is None else str(subset))
        held_out = [name for split, found in splits.items() if "train" not in split for name in found]
        files.update(held_out or next(iter(splits.values())))
    return sorted(files)


def canonical_split(split: str) -> str:
    return next((name for name, words in _SPLIT_WORDS.items() if split in words), split)


def _choose_config(dataset: str, configs: list[dict[str, Any]], subset: str | None) -> dict[str, Any] | None:
    by_name = {str(config.get("config_name")): config for config in configs}
    if subset in by_name or not configs:
        return by_name.get(subset or "")
    defaults = [config for name, config in by_name.items() if config.get("default") or name == "default"]
    if subset is None and (defaults or len(configs) == 1):
        return (defaults or configs)[0]
    problem = "has several subsets" if subset is None else f"has no subset {subset!r}"
    raise MarinError(f"{dataset} {problem}. Set subset= to one of: {', '.join(list(by_name)[:20])}. {_OTHERWISE}")


def _declared_splits(data_files: Any, names: list[str], folder: str) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for entry in data_files if isinstance(data_files, list) else [data_files]:
        label, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        split = str(label)
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if found := matching(names, folder + pattern.removeprefix("./")):
                splits[split] = sorted({*splits.get(split, ()), *found})
    for split in list(splits):
        if canonical_split(split) not in splits:
            splits[canonical_split(split)] = splits.pop(split)
    return splits


def _splits_by_name(names: list[str], skip: int = 0) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in names:
        # The last such word wins: `train-corpus/validation.txt` is validation data.
        words = reversed(re.split(r"[^a-z]+", name[skip:].lower()))
        split = next((canonical_split(word) for word in words if canonical_split(word) in _SPLIT_WORDS), "")
        shard = _SHARD.fullmatch(name)
        splits.setdefault(canonical_split(shard[1]) if shard else split, []).append(name)
    unnamed = splits.pop("", [])
    if unnamed and "train" not in splits:
        # A repository may also hold notes, statistics or a web page.
        splits["train"] = _commonest_format(unnamed)
    return {split: _without_other_forms(found) for split, found in splits.items()}


def _commonest_format(names: list[str]) -> list[str]:
    counts = Counter(format_of(name) for name in names if extension_of(name) not in PROSE_EXTENSIONS)
    chosen = max(FORMATS, key=lambda kind: counts[kind])
    return [n for n in names if format_of(n) == chosen and extension_of(n) not in PROSE_EXTENSIONS] or names


def _without_other_forms(names: list[str]) -> list[str]:
    """`train.csv` beside `train.parquet` is the same data again, and `train.md` describes it."""

    def stem(name: str) -> str:
        return posixpath.splitext(posixpath.basename(split_compression(name)[0]))[0]

    main = set(_commonest_format(names))
    stems = set(map(stem, main))
    return [n for n in names if n in main or (stem(n) not in stems and extension_of(n) not in PROSE_EXTENSIONS)]
