"""What earlier releases read wrongly from a corpus, and which artifacts that can concern.

These tests run whenever such an artifact is planned, so each reads little. A file that is gone concerns none.
"""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Correction, KnownFiles
from marin_assets.data.formats import known_format, may_be_data
from marin_assets.data.reading import Reading
from marin_assets.data.saved_datasets import without_leftovers
from marin_assets.errors import MarinError
from marin_assets.fields import texts_in

_MAX_BYTES, _MAX_FILES = 2 << 20, 64
_CURATED_SHARD = re.compile(r"/\d{5,}-\d{5,}\.parquet$")
_FAR_DATE = re.compile(r"(\d{5,}|-\d{4,}|0000)-\d\d-\d\d|<value out of range")


def _data_files(recipe: Any, files: KnownFiles, *kinds: str) -> list[str]:
    """Those that it read as one of these formats, or as any."""
    found = {path: recipe.format or known_format(path) for path in files.read if may_be_data(path)}
    return [path for path, kind in found.items() if kind and (kind in kinds or not kinds)]


def _first_present(paths: Sequence[str]) -> Iterator[str]:
    return filter(storage.exists, paths[:_MAX_FILES])


def _searchable(paths: Sequence[str]) -> list[str] | None:
    """Those that are still there, or None if they are too many or too large. In a bucket, each look is a request."""
    found, size = [], 0
    for path in _first_present(paths):
        if len(paths) > _MAX_FILES or (size := size + storage.size(path)) > _MAX_BYTES:
            return None
        found.append(path)
    return found


def _records(recipe: Any, paths: Sequence[str]) -> Iterator[dict[str, Any]]:
    """By extension where there is one, since `format` does not apply to all that a step reads."""
    from marin_assets.data.readers import raw_records

    for path in paths:
        reading = Reading(text_key=recipe.text_key, encoding=recipe.encoding)
        kind = known_format(path) or recipe.format
        for _, record in raw_records(path, "text" if kind in ("csv", "tsv") else kind, reading):
            yield record if isinstance(record, dict) else {"text": record.content}


def may_hold_text(recipe: Any, files: KnownFiles, is_concerned: Callable[[str], bool]) -> bool:
    """Whether a text that the step read passes a test. Of a corpus too large to search, that is assumed."""
    paths = _searchable(_data_files(recipe, files))
    try:
        return paths is None or any(any(map(is_concerned, texts_in(each))) for each in _records(recipe, paths))
    except MarinError:
        return True


def _has_other_encodings(recipe: Any, files: KnownFiles) -> bool:
    if not (paths := _searchable(_data_files(recipe, files, "html", "warc"))):
        return paths is None
    from marin_assets.data.readers.charsets import may_be_utf8
    from marin_assets.data.readers.decoding import decompressed

    try:
        for path in paths:
            with storage.open_file(path) as file, decompressed(file, path) as page:
                (content := page.read()).decode()
            if not may_be_utf8(content):
                return True
    except (UnicodeDecodeError, MarinError):
        return True
    return False


def _has_leftovers(recipe: Any, files: KnownFiles) -> bool:
    folders = {posixpath.dirname(path) for path in files.read if path.endswith(".arrow")}
    paths = _data_files(recipe, files) if folders else []
    named = {word for part in recipe.source for word in str(part).split("/")}
    names_a_split = not named.isdisjoint(map(posixpath.basename, folders))
    for root in set(map(posixpath.dirname, folders)):
        names = [path.removeprefix(root + "/") for path in paths if path.startswith(root + "/")]
        try:
            if without_leftovers(root, names, all_splits=names_a_split) != names:
                return True
        except MarinError:
            return True
    return False


def _has_binary_files(recipe: Any, files: KnownFiles) -> bool:
    if not recipe.skip_bad_records or recipe.format not in ("text", "json", "csv", "tsv"):
        return False
    from marin_assets.data.readers.decoding import BinaryFile, read_blocks

    for path in _first_present([path for path in _data_files(recipe, files) if not known_format(path)]):
        with storage.open_file(path) as file, contextlib.closing(read_blocks(file, path, recipe.encoding)) as blocks:
            try:
                next(blocks, None)
            except MarinError as error:
                return isinstance(error, BinaryFile)
    return False


def _has_units(recipe: Any, files: KnownFiles) -> bool:
    for path in _first_present(_data_files(recipe, files, "csv", "tsv")):
        from marin_assets.data.readers.csv_files import drops_units

        with contextlib.suppress(MarinError), storage.open_file(path) as file:
            if drops_units(file, path, recipe):
                return True
    return False


def _has_far_dates(recipe: Any, files: KnownFiles) -> bool:
    """Only the spelling of a field changes, which is not worth rebuilding a corpus that is too large to search."""
    others = KnownFiles([path for path in files.read if not _CURATED_SHARD.search(path)])
    paths = _searchable(_data_files(recipe, others, "parquet", "arrow")) or []
    values = (value for record in _records(recipe, paths) for value in record.values())
    with contextlib.suppress(MarinError):
        return any(isinstance(value, str) and _FAR_DATE.match(value) for value in values)
    return False


READING_CORRECTIONS = (
    Correction(2, "web pages are decoded as browsers decode them", _has_other_encodings),
    Correction(2, "of a folder that `datasets` saved, only one split's listed files are read", _has_leftovers),
    Correction(2, "a binary file among text files is set aside whole", _has_binary_files),
    Correction(2, "a table's row of units is no document", _has_units),
)
FIELD_CORRECTIONS = (Correction(2, "a date out of range leaves the dates of other rows as they are", _has_far_dates),)
"""For the steps that keep a document's other fields."""
