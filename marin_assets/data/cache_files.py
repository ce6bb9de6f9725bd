"""Writing the files of a token cache. docs/data.md describes the format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from marin_assets import storage
from marin_assets.data.cache_checks import ShardNotes
from marin_assets.data.origins import remove_other_origins, write_origins
from marin_assets.data.readers.rows import Origin
from marin_assets.data.tasks import Shard
from marin_assets.data.token_cache import FORMAT, INDEX_TYPE, MANIFEST_FILE, shard_sizes
from marin_assets.data.tokenizer import Tokenizer

SHARD_TOKENS = 1 << 24
DROPPED = "dropped_characters"
"""A count of each shard that only describes it, and so stays out of the manifest and the digest."""


class Documents(NamedTuple):
    ids: np.ndarray
    """Those of all documents, concatenated."""
    lengths: np.ndarray
    sizes: np.ndarray
    """Each document's bytes of text."""
    dropped: np.ndarray
    """Each document's characters that got no token."""


def id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


def write_shard(folder: str, name: str, parts: list[Documents], notes: ShardNotes | None = None) -> Shard:
    tokens, lengths, sizes, dropped = map(np.concatenate, zip(*parts, strict=True))
    index = np.empty(len(lengths), INDEX_TYPE)
    index["token_end"], index["byte_end"] = np.cumsum(lengths), np.cumsum(sizes)
    storage.write_bytes(storage.join(folder, name + ".tokens"), tokens.tobytes())
    storage.write_bytes(storage.join(folder, name + ".index"), index.tobytes())
    if notes:
        notes.write(folder, name, tokens, index["token_end"])
    shard = {"name": name, "documents": len(lengths), "tokens": len(tokens), "bytes": int(sizes.sum())}
    return shard | {DROPPED: int(dropped.sum())}


def write_cache_origins(folder: str, name: str, origins: list[Origin]) -> None:
    """No step of a run takes a validation document, so those need none."""
    if name.startswith("train/"):
        write_origins(folder, name, origins)


def finalize_cache(folder: str, tokenizer: Tokenizer, splits: Mapping[str, list[Shard]], **more: Any) -> dict[str, Any]:
    """Delete the files left over from earlier attempts, and write and return the manifest, with `more` in it."""
    for split, shards in splits.items():
        listed = {name for shard in shards for name in shard_sizes(shard, id_type(tokenizer))}
        for name in {f"{split}/{name}" for name in storage.list_files(storage.join(folder, split))} - listed:
            storage.remove_file(storage.join(folder, name))
    remove_other_origins(folder, [shard["name"] for shards in splits.values() for shard in shards])
    manifest = {
        "format": FORMAT,
        "dtype": id_type(tokenizer).str,
        "vocab_size": tokenizer.vocab_size,
        "bos_id": tokenizer.bos_id,
        "eos_id": tokenizer.eos_id,
        "tokenizer": tokenizer.identity,
        "splits": {
            split: [{key: value for key, value in shard.items() if key != DROPPED} for shard in shards]
            for split, shards in splits.items()
        },
        **more,
    }
    tokenizer.save(storage.join(folder, "tokenizer"))
    storage.write_json(storage.join(folder, MANIFEST_FILE), manifest)
    return manifest
