"""What `causality` found that a model can see and must not. A run that has any keeps them in `leaks.json`."""

from collections.abc import Collection

from marin_assets import storage

LATER_TOKENS, OTHER_DOCUMENTS = "later tokens", "other documents"
_FILE = "leaks.json"


def describe_leaks(leaks: Collection[str]) -> str:
    if not leaks:
        return "changing later tokens or other documents changes no position's output"
    effect = "will look better than it is" if LATER_TOKENS in leaks else "depends on how documents are packed"
    return (
        f"the model can see {' and '.join(sorted(leaks))}, so its loss {effect}. A position may look only at earlier "
        "ones with the same segment number, as in `marin_assets.layers.attention`."
    )


def write_leaks(folder: str, leaks: Collection[str]) -> None:
    storage.write_json(storage.join(folder, _FILE), sorted(leaks))


def read_leaks(folder: str) -> list[str]:
    return storage.read_json(path) if (path := storage.locate(folder, _FILE)) else []
