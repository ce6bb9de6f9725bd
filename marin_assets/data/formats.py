"""Which files hold documents and which make up a tokenizer, going by their names."""

import posixpath
from typing import Literal

from marin_assets.errors import MarinError

Format = Literal["parquet", "jsonl", "text"]

SUPPORTED = ".parquet, .jsonl or .txt files"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
)

_FORMATS: dict[str, Format] = {
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "text",
    ".text": "text",
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_METADATA_FILES = {
    "artifact.json",
    "splits.json",
    "dataset_info.json",
    "dataset_infos.json",
    "license.txt",
    "readme.txt",
}


def split_compression(path: str) -> tuple[str, str | None]:
    """The path without its compression suffix, and fsspec's name for the compression."""
    if path.startswith(("http://", "https://")):
        path = path.partition("?")[0]
    stem, suffix = posixpath.splitext(path)
    return (stem, _COMPRESSIONS[suffix.lower()]) if suffix.lower() in _COMPRESSIONS else (path, None)


def _known_format(path: str) -> Format | None:
    return _FORMATS.get(posixpath.splitext(split_compression(path)[0])[1].lower())


def is_data_file(name: str) -> bool:
    """Whether a file that was found in a folder, rather than named, is read."""
    return _known_format(name) is not None and posixpath.basename(name).lower() not in _METADATA_FILES


def format_of(path: str) -> Format:
    if (found := _known_format(path)) is None:
        raise MarinError(
            f"{path}: cannot tell its format from its name. Documents are read from {SUPPORTED}; "
            "the last two may be compressed (.gz, .zst, .bz2, .xz)."
        )
    return found
