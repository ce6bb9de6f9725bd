"""Token caches as batches of inputs, targets, document numbers and loss weights.

Plain documents are joined and cut into windows that overlap by one token, so every token is a target once in each
epoch. A document's attention starts at its BOS or, for a tokenizer without one, at the EOS before it.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from marin_assets import storage
from marin_assets.data.block_cache import BlockCache
from marin_assets.data.mixture import SPAN_BLOCKS
from marin_assets.data.packed_chats import PackedChats, empty_row
from marin_assets.data.step_draws import StepDraws
from marin_assets.data.token_cache import TokenStream

Arrays = dict[str, Any]

CACHED_BYTES = 1 << 30
"""For the blocks of all sources. One that gets no room is read piece by piece."""
_MOST_HOSTS_FOR_BLOCKS = 4
"""Each of more hosts uses too little of a block to fetch it whole, and reads just its own pieces."""


def split_windows(windows: np.ndarray, bos_id: int | None, eos_id: int) -> Arrays:
    inputs, targets = windows[:, :-1], windows[:, 1:]
    starts = inputs == (eos_id if bos_id is None else bos_id)
    # That a BOS follows an EOS is not worth learning.
    is_given = np.zeros_like(starts) if bos_id is None else (inputs == eos_id) & (targets == bos_id)
    segments = np.cumsum(starts, axis=1, dtype=np.int32)
    return {"inputs": inputs, "targets": targets, "segments": segments, "weights": (~is_given).astype(np.float32)}


class Windows:
    """A cache of plain text, as rows."""

    def __init__(self, stream: TokenStream, seq_len: int) -> None:
        self._stream, self._seq_len = stream, seq_len

    def __len__(self) -> int:
        return -(-self._stream.num_tokens // self._seq_len)

    def __getitem__(self, row: int) -> Arrays:
        return {name: values[0] for name, values in self.split(self.read(row, 1)).items()}

    def read(self, first: int, count: int) -> np.ndarray:
        """The windows of consecutive rows, as one view of their tokens."""
        tokens = self._stream.tokens(first * self._seq_len - 1, count * self._seq_len + 1)
        return sliding_window_view(tokens, self._seq_len + 1)[:: self._seq_len]

    def split(self, windows: np.ndarray) -> Arrays:
        return split_windows(windows, self._stream.bos_id, self._stream.eos_id)


def as_rows(stream: TokenStream, seq_len: int) -> Windows | PackedChats:
    return Windows(stream, seq_len) if stream.content == "text" else PackedChats(stream, seq_len)


class _Read(NamedTuple):
    """Rows of a source that are fetched together, in rising order."""

    source: str
    indices: list[int]
    block: int | None = None
    """If they are taken from a whole block, its number."""


@dataclass
class TrainingBatches:
    """It may be called from several threads at once."""

    sources: Mapping[str, Windows | PackedChats]
    draws: StepDraws
    row_of_draw: Callable[[int], tuple[str, int]]
    """Its source, and its index there."""
    seq_len: int
    location: str = ""
    """A path in the caches' store. Reads from a bucket overlap."""
    blocks: Mapping[str, int] = field(default_factory=dict)
    """The rows in a block, for each source that is shuffled by blocks."""

    def __post_init__(self) -> None:
        # With room for less than two spans, a block could be fetched anew for each of its pieces.
        room, self._caches = 0 if storage.is_local(self.location) else CACHED_BYTES, dict[str, BlockCache]()
        for name in sorted(self.blocks, key=lambda name: -len(self.sources[name])):
            rows = min(2 * SPAN_BLOCKS * self.blocks[name], len(self.sources[name]))
            if (size := rows * self.seq_len * np.dtype(np.int32).itemsize) <= room:
                room, self._caches[name] = room - size, BlockCache(partial(self._block, name), 2 * SPAN_BLOCKS)

    def __call__(self, number: int, rows: Sequence[int]) -> Arrays:
        """Some rows of a batch. Those past the last draw are empty."""
        draws = self.draws.of_step(number)
        wanted = {place: self.row_of_draw(draws[row]) for place, row in enumerate(rows) if row < len(draws)}
        takes_blocks = len(rows) * _MOST_HOSTS_FOR_BLOCKS >= len(draws)
        reads = list(self._reads(sorted(set(wanted.values())), takes_blocks))
        found: dict[tuple[str, int], Any] = {}
        for read, fetched in zip(reads, storage.read_in_parallel(self.location, self._fetch, reads), strict=True):
            found |= {(read.source, index): each for index, each in zip(read.indices, fetched, strict=True)}
        batch = {name: np.zeros((len(rows), self.seq_len), row.dtype) for name, row in empty_row(0).items()}
        for source in {source for source, _ in wanted.values()}:
            places = [place for place, row in wanted.items() if row[0] == source]
            arrays = self._arrays(source, [found[wanted[place]] for place in places])
            if len(places) == len(rows):
                return arrays
            for name, values in arrays.items():
                batch[name][places] = values
        return batch

    def _reads(self, rows: list[tuple[str, int]], takes_blocks: bool) -> Iterator[_Read]:
        for source, group in itertools.groupby(rows, lambda row: row[0]):
            indices = np.array([index for _, index in group])
            if isinstance(self.sources[source], PackedChats):
                yield from (_Read(source, [index]) for index in indices.tolist())
            elif takes_blocks and source in self._caches:
                blocks = indices // self.blocks[source]
                yield from (_Read(source, indices[blocks == each].tolist(), int(each)) for each in np.unique(blocks))
            else:
                runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
                yield from (_Read(source, run.tolist()) for run in runs)

    def _fetch(self, read: _Read) -> list[Any]:
        """For each row, its window or a chat's arrays."""
        source = self.sources[read.source]
        if isinstance(source, PackedChats):
            return [source[index] for index in read.indices]
        if read.block is None:
            return list(source.read(read.indices[0], len(read.indices)))
        windows = self._caches[read.source][read.block]
        return [windows[index % self.blocks[read.source]] for index in read.indices]

    def _arrays(self, name: str, fetched: list[Any]) -> Arrays:
        if isinstance(source := self.sources[name], Windows):
            return source.split(np.stack(fetched))
        return {key: np.stack([row[key] for row in fetched]) for key in fetched[0]}

    def _block(self, name: str, number: int) -> np.ndarray:
        source, first = self.sources[name], number * self.blocks[name]
        assert isinstance(source, Windows)
        return source.read(first, min(self.blocks[name], len(source) - first))
