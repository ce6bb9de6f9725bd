"""Cutting token streams into batches of inputs, targets, document numbers and loss weights.

Documents are joined and cut into windows that overlap by one token, so every token is a target once in each epoch. A
document's attention starts at its BOS or, for a tokenizer without one, at the EOS before it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marin_assets import storage
from marin_assets.data.mixture import Mixture
from marin_assets.data.token_cache import TokenStream

Arrays = dict[str, Any]


def count_windows(tokens: int, seq_len: int) -> int:
    return -(-tokens // seq_len)


def _windows(windows: Sequence[tuple[TokenStream, int]], seq_len: int) -> np.ndarray:
    def read(window: tuple[TokenStream, int]) -> np.ndarray:
        return window[0].tokens(window[1] * seq_len - 1, seq_len + 1)

    return np.stack(storage.in_parallel(windows[0][0].path, read, windows))


def split_windows(windows: np.ndarray, bos_id: int | None, eos_id: int) -> Arrays:
    inputs, targets = windows[:, :-1], windows[:, 1:]
    starts = inputs == (eos_id if bos_id is None else bos_id)
    # That a BOS follows an EOS is not worth learning.
    is_given = np.zeros_like(starts) if bos_id is None else (inputs == eos_id) & (targets == bos_id)
    segments = np.cumsum(starts, axis=1, dtype=np.int32)
    return {"inputs": inputs, "targets": targets, "segments": segments, "weights": (~is_given).astype(np.float32)}


class TrainingBatches:
    def __init__(self, streams: Sequence[TokenStream], mixture: Mixture, batch_size: int, seq_len: int) -> None:
        self._streams, self._mixture, self._batch_size, self._seq_len = streams, mixture, batch_size, seq_len

    def __call__(self, number: int, rows: Sequence[int]) -> Arrays:
        """Some rows of a batch. Nothing is read for the others."""
        draws = [self._mixture.draw(number * self._batch_size + row) for row in rows]
        windows = _windows([(self._streams[source], index) for source, index in draws], self._seq_len)
        return split_windows(windows, self._streams[0].bos_id, self._streams[0].eos_id)
