"""A glimpse of an artifact's documents, for the UI."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

from marin_assets import exhibits, storage
from marin_assets.data.formats import is_data_file
from marin_assets.errors import MarinError

DOCUMENTS, CHARACTERS = 3, 400


def preview(texts: Iterable[str]) -> dict[str, Any]:
    rows = [[text[:CHARACTERS] + "..." * (len(text) > CHARACTERS)] for text in itertools.islice(texts, DOCUMENTS)]
    return {"preview": exhibits.table(["first documents"], rows)} if rows else {}


def preview_files(paths: Iterable[str]) -> dict[str, Any]:
    """Of the first file that holds documents in the usual way, if any does."""
    for path in itertools.islice(filter(is_data_file, paths), 3):
        from marin_assets.data.readers import read_documents

        with contextlib.suppress(MarinError, OSError):
            return preview(read_documents(path, limit=DOCUMENTS))
    return {}


def preview_folder(folder: str) -> dict[str, Any]:
    return preview_files(storage.join(folder, name) for name in storage.list_files(folder))
