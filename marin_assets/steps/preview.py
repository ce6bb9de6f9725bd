"""A preview of an artifact's first documents and skipped records, for its summary."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

from marin_assets import storage, visuals
from marin_assets.data.formats import is_data_file
from marin_assets.errors import MarinError
from marin_assets.redaction import redacted_start

DOCUMENTS, CHARACTERS = 3, 400


def preview(texts: Iterable[str]) -> dict[str, Any]:
    rows = [[excerpt(text)] for text in itertools.islice(texts, DOCUMENTS)]
    return {"preview": visuals.table(["first documents"], rows)} if rows else {}


def excerpt(text: str) -> str:
    start = redacted_start(text, CHARACTERS + 1)
    return start[:CHARACTERS] + "..." * (len(start) > CHARACTERS)


def preview_skipped(folder: str) -> dict[str, Any]:
    from marin_assets.data.readers.records import shown_cause
    from marin_assets.data.skipped import skipped_records

    records = skipped_records(folder)
    rows = [
        [f"{bad['file']}, {bad['place']}", shown_cause(bad["cause"])] for bad in itertools.islice(records, DOCUMENTS)
    ]
    if count := len(rows) + sum(1 for _ in records):
        print(f"skipped {count:,} bad records, and saved them in skipped/. The first is {': '.join(rows[0])}")
    return {"skipped_records": count, "skipped": visuals.table(["place", "cause"], rows)} if count else {}


def preview_files(paths: Iterable[str]) -> dict[str, Any]:
    """A preview of the first file that can be read with the default options, if any can."""
    for path in itertools.islice(filter(is_data_file, paths), 3):
        from marin_assets.data.readers import read_documents

        with contextlib.suppress(MarinError, OSError):
            return preview(read_documents(path))
    return {}


def preview_folder(folder: str, without: str | None = None) -> dict[str, Any]:
    names = (name for name in storage.list_files(folder) if name.split("/")[0] != without)
    return preview_files(storage.join(folder, name) for name in names)
