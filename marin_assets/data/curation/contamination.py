"""Finding documents that hold the text of evaluation items."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marin_assets.data.curation.documents import Batch, Decision, removed
from marin_assets.data.curation.words import Words
from marin_assets.data.readers import read_records
from marin_assets.data.readers.records import describe_fields, find_name
from marin_assets.errors import MarinError
from marin_assets.fields import texts_in

SHORTEST_WORDS = 8
"""A passage with fewer could occur in any document by chance."""


def _passages(record: dict[str, Any], keys: Sequence[str], where: str) -> list[str]:
    """Each text of an item, and its question with its answer."""
    names = [find_name(record, key) or key for key in keys]
    if missing := [name for name in names if name not in record]:
        raise MarinError(f"{where}: no field {missing[0]!r}. Its fields are {describe_fields(record)}.")
    passages = list(texts_in([record[name] for name in names] if keys else record))
    match record:
        case {"query": str(query), "choices": list(choices), "gold": int(gold)} if 0 <= gold < len(choices):
            passages.append(f"{query} {choices[gold]}")
        case {"context": str(context), "continuation": str(continuation)}:
            passages.append(f"{context} {continuation}")
    # A prompt's label is no part of the question as it appears on the web.
    return [passage.removeprefix("Question:").encode(errors="replace").decode() for passage in passages]


class EvaluationIndex:
    def __init__(self, files: Mapping[str, str], keys: Sequence[str], ngram: int) -> None:
        self._items, passages, text_indices = list[str](), [], []
        for path, name in files.items():
            for number, (where, record) in enumerate(read_records(path), start=1):
                found = _passages(record, keys, where)
                passages += found
                text_indices += [len(self._items)] * len(found)
                self._items.append(f"{name}#{number}")
        words = Words.of(passages)
        grams, texts = words.ngrams(ngram)
        self._ngram, self._shortest = ngram, min(ngram, SHORTEST_WORDS)
        is_usable = words.counts[texts] >= self._shortest
        items = np.array(text_indices, np.int64)[texts[is_usable]]
        if not len(items):
            raise MarinError(f"no item of {', '.join(files.values())} has a text of {self._shortest} words or more")
        self._grams, firsts = np.unique(grams[is_usable], return_index=True)
        self._item_indices = items[firsts]
        self._lengths = set(np.minimum(words.counts[texts[is_usable]], ngram).tolist())
        self.items, self.too_short = len(self._items), len(self._items) - len(np.unique(items))
        # Nearly all n-grams are ruled out by their first bits, which is ten times faster than a search.
        self._prefix_filter = np.zeros(1 << 24, bool)
        self._prefix_filter[self._grams >> np.uint64(40)] = True

    def process(self, batch: Batch) -> list[Decision]:
        words = Words.of([document.text for document in batch.documents])
        remaining, text_indices = words.remaining, words.text_indices
        matches = np.full(len(batch.documents), self.items)
        for length, hashes in words.ngram_hashes(self._ngram):
            if length in self._lengths:
                starts = np.flatnonzero(self._prefix_filter[hashes >> np.uint64(40)] & (remaining >= length))
                found = np.searchsorted(self._grams, hashes[starts]) % len(self._grams)
                is_match = self._grams[found] == hashes[starts]
                np.minimum.at(matches, text_indices[starts[is_match]], self._item_indices[found[is_match]])
        return [
            Decision(document) if match == self.items else removed(document, "contaminated", self._items[match])
            for document, match in zip(batch.documents, matches.tolist(), strict=True)
        ]
