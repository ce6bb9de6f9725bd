"""Making `--select checkpoints/*` mean every asset under `checkpoints/`.

Dagster reads it as "the asset `checkpoints/` and its descendants", which can never exist. Its own form is
`key:"checkpoints/*"`. The command line loads the code location before it parses the selection, so we can translate.
"""

import re
from typing import Any

import dagster as dg

from marin_assets.errors import MarinError

_CHANGED = (
    f"Dagster {dg.__version__} reads selections in another way, so `--select checkpoints/*` would not work. "
    "Install a version of Dagster that marin-assets allows."
)
_FOLDER_GLOB = re.compile(r"\s*([\w.-]+(?:/[\w.-]+)*/\*)\s*")


def translate(selection: str) -> str:
    match = _FOLDER_GLOB.fullmatch(selection)
    return f'key:"{match[1]}"' if match else selection


def accept_folder_globs() -> None:
    """Raises if Dagster no longer reads a selection in the place that this patches."""
    parse: Any = getattr(dg.AssetSelection, "from_string", None)
    if getattr(parse, "__module__", None) == __name__:
        return

    def from_string(cls: type, string: str, *arguments: Any, **options: Any) -> dg.AssetSelection:
        return parse(translate(string), *arguments, **options)

    dg.AssetSelection.from_string = classmethod(from_string)  # type: ignore[method-assign,assignment]
    inside, outside = (dg.AssetsDefinition(specs=[dg.AssetSpec(key)]) for key in (["folder", "inside"], "outside"))
    try:
        # This is how the command line reads its `--select`.
        selected = dg.AssetSelection.from_coercible(["folder/*"]).resolve([inside, outside], allow_missing=False)
    except Exception as error:
        raise MarinError(_CHANGED) from error
    if selected != {inside.key}:
        raise MarinError(_CHANGED)
