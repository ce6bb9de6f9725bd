"""Reading a finished token cache back, to check it."""

import hashlib
from collections.abc import Iterable

import numpy as np

from marin_assets.data.token_cache import TokenStream


def id_range(streams: Iterable[TokenStream]) -> tuple[int, int]:
    shards = (ids for stream in streams for ids in stream.shard_tokens())
    lows, highs = zip(*((int(ids.min()), int(ids.max())) for ids in shards), strict=True)
    return min(lows), max(highs)


def count_shared_documents(training: TokenStream, validation: TokenStream) -> int:
    """How many validation documents also occur, token for token, in the training split. Empty ones do not count."""

    def key(ids: np.ndarray) -> bytes:
        return hashlib.blake2b(ids.data, digest_size=12).digest()

    special_tokens = 1 if validation.bos_id is None else 2
    held_out = [key(ids) for ids in validation.documents() if len(ids) > special_tokens]
    wanted = set(held_out)
    found = wanted.intersection(map(key, training.documents()))
    return sum(document in found for document in held_out)
