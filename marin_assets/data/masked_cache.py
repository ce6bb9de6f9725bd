"""Writing the files of a token cache with loss masks. docs/data.md describes the format."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marin_assets import storage
from marin_assets.data.cache_checks import ShardNotes
from marin_assets.data.cache_files import Documents, finalize_cache, id_type, write_shard
from marin_assets.data.tasks import Shard
from marin_assets.data.token_cache import MASKED_FORMAT
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError


class Masked(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray
    """True on the tokens that are learned."""


def write_masked_shard(
    folder: str, name: str, tokenizer: Tokenizer, documents: Sequence[Masked], notes: ShardNotes | None = None
) -> Shard:
    """A document's bytes are those of its learned text, in which special tokens count for nothing."""
    if any(len(ids) != len(mask) or not mask.any() or mask[0] for ids, mask in documents):
        raise MarinError("a document needs a mask of its own length, which learns some token and not the first")
    ids, mask = map(np.concatenate, zip(*documents, strict=True))
    lengths = np.array([len(each.ids) for each in documents])
    is_text = mask & ~np.isin(ids, list(tokenizer.special_tokens.values()))
    sizes = tokenizer.count_bytes(ids[is_text], np.cumsum(is_text)[np.cumsum(lengths) - 1])
    storage.write_bytes(storage.join(folder, name + ".mask"), mask.tobytes())
    whole = Documents(ids.astype(id_type(tokenizer)), lengths, sizes, np.zeros(1, int))
    shard = write_shard(folder, name, [whole], notes)
    added = np.intersect1d(ids, list(tokenizer.added_tokens.values()))
    return shard | {"learned": int(mask.sum()), "special_ids": added.tolist()}


def finalize_masked_cache(
    folder: str, tokenizer: Tokenizer, content: str, splits: Mapping[str, list[Shard]], end_of_turn_id: int | None
) -> dict[str, Any]:
    """Write and return the manifest. The saved tokenizer stops at the end of a turn as well as at its EOS."""
    special_ids = sorted({id_ for shards in splits.values() for shard in shards for id_ in shard["special_ids"]})
    kept = ("name", "documents", "tokens", "bytes", "learned")
    listed = {split: [{key: shard[key] for key in kept} for shard in shards] for split, shards in splits.items()}
    more = {"format": MASKED_FORMAT, "content": content, "end_of_turn_id": end_of_turn_id, "special_ids": special_ids}
    return finalize_cache(folder, tokenizer.with_end_of_turn(end_of_turn_id), listed, **more)


def write_masked_cache(
    folder: str,
    tokenizer: Tokenizer,
    content: str,
    splits: Mapping[str, Iterable[tuple[Any, Any]]],
    end_of_turn_id: int | None = None,
) -> dict[str, Any]:
    """A cache of ids and masks that were made elsewhere, with one shard for each split. Returns the manifest."""
    shards = {}
    for split, pairs in splits.items():
        documents = [Masked(np.asarray(ids, np.int64), np.asarray(mask, bool)) for ids, mask in pairs]
        shards[split] = [write_masked_shard(folder, f"{split}/00000-00000", tokenizer, documents)]
    return finalize_masked_cache(folder, tokenizer, content, shards, end_of_turn_id)
