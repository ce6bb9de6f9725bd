"""Preference pairs as a run takes them, and their log-probabilities under a model that is not being trained."""

import io
import zipfile
from collections.abc import Callable, Sequence

import jax
import numpy as np

from marin_assets import storage
from marin_assets.data.token_cache import TokenStream
from marin_assets.inference.language_model import LanguageModel
from marin_assets.inference.packing import Scored
from marin_assets.inference.scoring import score
from marin_assets.training.processes import in_any_process, wait_for_all
from marin_assets.training.sequence_rows import tree_size

_PAIRS_IN_FILE = 2048

Pair = tuple[Scored, Scored]
"""The chosen sequence, and the rejected one."""


def _answer(ids: np.ndarray, mask: np.ndarray) -> Scored:
    """Without what follows its last learned token. It has no tokens if none is learned."""
    learned = np.flatnonzero(mask).tolist() or [0, -1]
    start, end = learned[0], learned[-1] + 1
    return Scored(ids[:end].tolist(), start, tuple(mask[start:end].tolist()))


class Pairs:
    """Those of a split that still say something once each sequence is cut to `seq_len` inputs.

    `numbers` has their places in the cache.
    """

    def __init__(self, stream: TokenStream, seq_len: int) -> None:
        self._stream, self._seq_len, self.numbers = stream, seq_len, list[int]()
        self.cut = self.longest = self.largest_tree = self.largest_id = 0
        documents = zip(stream.documents(), stream.masks(), strict=True)
        for number, both in enumerate(zip(documents, documents, strict=True)):
            chosen, rejected = pair = self._within_limit(both)
            if chosen.tokens and rejected.tokens and chosen.tokens != rejected.tokens:
                self.numbers.append(number)
                self.cut += any(len(ids) > seq_len + 1 for ids, _ in both)
                self.longest = max(self.longest, *(len(each.tokens) - 1 for each in pair))
                self.largest_tree = max(self.largest_tree, tree_size(pair))
                self.largest_id = max(self.largest_id, *(int(ids.max()) for ids, _ in both))
        self.dropped = stream.num_documents // 2 - len(self.numbers)

    def _within_limit(self, documents: Sequence[tuple[np.ndarray, np.ndarray]]) -> Pair:
        chosen, rejected = (_answer(ids[: self._seq_len + 1], mask[: self._seq_len + 1]) for ids, mask in documents)
        return chosen, rejected

    def __len__(self) -> int:
        return len(self.numbers)

    def read(self, indices: Sequence[int]) -> list[Pair]:
        def pair(index: int) -> Pair:
            return self._within_limit([self._stream.document(2 * self.numbers[index] + side) for side in (0, 1)])

        return storage.read_in_parallel(self._stream.path, pair, indices)


def log_probabilities(model: LanguageModel, pairs: Sequence[Pair]) -> np.ndarray:
    """Of each pair's chosen and rejected answer, `[pairs, 2]`."""
    scores = score(model.weights, [answer for pair in pairs for answer in pair], model.runtime, model.window)
    return np.array([each.log_probability for each in scores], np.float32).reshape(-1, 2)


def reference_log_probabilities(
    pairs: Pairs,
    parts: Sequence[tuple[str, Sequence[int]]],
    reference: Callable[[], LanguageModel],
    log: Callable[[str], None],
) -> np.ndarray:
    """`[len(pairs), 2]`, filled in at each part's indices. They are kept in files that start with the part's path."""
    values = np.full((len(pairs), 2), np.nan, np.float32)
    for path, indices in parts:
        for start in range(0, len(indices), _PAIRS_IN_FILE):
            some, file = list(indices[start : start + _PAIRS_IN_FILE]), f"{path}-{start // _PAIRS_IN_FILE:05d}.npz"
            if in_any_process((found := _read(file)) is None)[0]:
                log(f"scoring pairs {start + 1:,} to {start + len(some):,} of {len(indices):,} with the reference")
                found = log_probabilities(reference(), pairs.read(some))
                if jax.process_index() == 0:
                    np.savez(content := io.BytesIO(), log_probabilities=found)
                    storage.write_bytes(file, content.getvalue())
                wait_for_all("keep the reference's scores")
            values[some] = found
    return values


def _read(file: str) -> np.ndarray | None:
    """None if it is missing or damaged, which its checksum shows."""
    try:
        with zipfile.ZipFile(io.BytesIO(storage.read_bytes(file))) as archive:
            return np.load(io.BytesIO(archive.read("log_probabilities.npy")))
    except (FileNotFoundError, zipfile.BadZipFile, KeyError, EOFError, NotImplementedError):
        return None
