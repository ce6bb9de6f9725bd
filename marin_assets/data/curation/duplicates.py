"""Finding exact and near duplicates of earlier documents.

Each document's signature has bucket keys and a sketch. Documents that share a key are compared, and are duplicates if
enough bytes of their sketches agree. For exact duplicates both come from one hash of the text. For near duplicates the
sketch is a MinHash, and the keys hash its bands, as in locality-sensitive hashing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marin_assets.data.curation.documents import Batch, Decision, Document, Processor, removed
from marin_assets.data.curation.signatures import Signatures
from marin_assets.data.curation.words import Words, mix, text_hash

PERMUTATIONS = 256
_SEED = 1
_PAIRS_AT_ONCE = 1 << 16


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


def _candidates(keys: np.ndarray, originals: int) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a document and an earlier one with its key: the first, and the latest.

    All pairs would be quadratic in the copies of one page. With `originals`, the earlier one must have a lower index.
    """
    order = np.argsort(keys, kind="stable")
    ordered, positions = keys[order], np.arange(len(keys))
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    first = np.maximum.accumulate(np.where(is_first, positions, 0))
    if originals:
        latest = np.maximum.accumulate(np.where(order < originals, positions, -1))
        has_earlier = (order >= originals) & (latest >= first)
    else:
        latest, has_earlier = positions - 1, ~is_first
    has_two = has_earlier & (latest > first)
    later = np.concatenate([order[has_earlier], order[has_two]])
    return later, order[np.concatenate([first[has_earlier], latest[has_two]])]


def find_matches(keys: np.ndarray, sketches: np.ndarray, min_agreement: int, originals: int = 0) -> np.ndarray:
    """For each document the earliest one that it was found to be a copy of, or itself."""
    matches = np.arange(len(keys))
    for column in keys.T if len(keys) else ():
        later, earlier = _candidates(np.ascontiguousarray(column), originals)
        is_earlier = earlier < matches[later]
        later, earlier = later[is_earlier], earlier[is_earlier]
        for start in range(0, len(later), _PAIRS_AT_ONCE):
            copies, sources = later[start : start + _PAIRS_AT_ONCE], earlier[start : start + _PAIRS_AT_ONCE]
            is_copy = (sketches[copies] == sketches[sources]).sum(axis=1) >= min_agreement
            np.minimum.at(matches, copies[is_copy], sources[is_copy])
    return matches


def remove_duplicates(signatures: Signatures, method: ExactHash | MinHash) -> Processor:
    keys = signatures.column("keys", "<u8", method.keys, by_column=True)
    sketches = signatures.column("sketch", np.uint8, method.sketch_bytes)
    matches, ids = find_matches(keys, sketches, method.min_agreement, signatures.last_start), signatures.ids()

    def process(batch: Batch) -> list[Decision]:
        indices = signatures.indices(batch)
        return [
            Decision(document) if match == index else removed(document, method.reason, ids[match].as_py())
            for document, index, match in zip(
                batch.documents, indices, matches[indices.start : indices.stop].tolist(), strict=True
            )
        ]

    return process
