"""The signatures by which exact and near duplicates are found.

Each document's signature has bucket keys and a sketch. Documents that share a key are compared, and are duplicates if
enough bytes of their sketches agree. For exact duplicates both come from one hash of the text. For near duplicates the
sketch is a MinHash, and the keys hash its bands, as in locality-sensitive hashing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marin_assets.data.curation.documents import Document
from marin_assets.data.curation.words import Words, mix, text_hash

PERMUTATIONS = 256
_SEED = 1


class ExactHash:
    reason, keys, sketch_bytes, min_agreement = "duplicate", 1, 8, 8

    def sign(self, documents: Sequence[Document]) -> dict[str, np.ndarray]:
        hashes = np.frombuffer(b"".join(text_hash(each.text) for each in documents), np.uint8).reshape(-1, 16)
        return {"keys": hashes[:, :8], "sketch": hashes[:, 8:]}


@dataclass(frozen=True)
class MinHash:
    threshold: float
    ngram: int

    reason = "near_duplicate"
    sketch_bytes = PERMUTATIONS

    @property
    def band(self) -> int:
        """The most values that a key may hash while a pair at the threshold still shares one 99.5% of the time."""
        widths = (n for n in range(32, 1, -1) if (1 - self.threshold**n) ** (PERMUTATIONS // n) <= 0.005)
        return next(widths, 1)

    @property
    def keys(self) -> int:
        return PERMUTATIONS // self.band

    @property
    def min_agreement(self) -> int:
        """Two and a half standard errors below the threshold, or half of the pairs that just reach it would be missed.

        A sketch keeps one byte of each value, so values that differ agree once in 256 times.
        """
        probability = self.threshold + (1 - self.threshold) / 256
        return math.floor(PERMUTATIONS * probability - 2.5 * math.sqrt(PERMUTATIONS * probability * (1 - probability)))

    def sign(self, documents: Sequence[Document]) -> dict[str, np.ndarray]:
        from rensa import RMinHash

        words = Words.of([each.text for each in documents])
        grams, text_indices = words.ngrams(self.ngram)
        offsets = np.searchsorted(text_indices, np.arange(len(documents) + 1)).astype(np.uint64)
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(grams, offsets, PERMUTATIONS, _SEED)
        values = np.array(matrix.to_rows(), np.uint64)
        for wordless in np.flatnonzero(words.counts == 0).tolist():
            values[wordless] = np.frombuffer(text_hash(documents[wordless].text), "<u8")[0]
        bands = values[:, : self.keys * self.band].reshape(len(values), self.keys, self.band)
        keys = np.zeros(bands.shape[:2], np.uint64)
        for position in range(self.band):
            keys = mix(keys, bands[:, :, position])
        sketch = mix(values, np.arange(PERMUTATIONS, dtype=np.uint64)) >> np.uint64(56)
        return {"keys": keys.astype("<u8"), "sketch": sketch.astype(np.uint8)}
