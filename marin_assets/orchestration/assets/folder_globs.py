"""Making `--select checkpoints/*` mean every asset under `checkpoints/`.

Dagster reads it as "the asset `checkpoints/` and its descendants", which can never exist. Its own form is
`key:"checkpoints/*"`. The command line loads the code location before it parses the selection, so we can translate.
"""

import re
from typing import Any

import dagster as dg

_FOLDER_GLOB = re.compile(r"\s*([\w.-]+(?:/[\w.-]+)*/\*)\s*")


def translate(selection: str) -> str:
    match = _FOLDER_GLOB.fullmatch(selection)
    return f'key:"{match[1]}"' if match else selection


def accept_folder_globs() -> None:
    parse = dg.AssetSelection.from_string
    if parse.__module__ == __name__:
        return

    def from_string(cls: type, string: str, *arguments: Any, **options: Any) -> dg.AssetSelection:
        return parse(translate(string), *arguments, **options)

    dg.AssetSelection.from_string = classmethod(from_string)  # type: ignore[method-assign,assignment]
