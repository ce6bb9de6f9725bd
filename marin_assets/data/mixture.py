"""Sampling from a weighted mixture: which sequence of which source each draw, or row of a batch, takes.

The answer is a pure function of the seed and the draw's number. Resuming therefore needs no loader state, and any
number of processes agree on the batches.

A shuffle by blocks permutes a source's blocks, and then the pieces of each span of blocks. It stops at pieces because a
host reads only its own rows, which are consecutive draws: were single windows shuffled, each of many hosts would need
a few windows of every block, and could only read them one by one or fetch them all.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from fractions import Fraction

_ROUNDS = 6
SPAN_BLOCKS, BLOCK_PIECES = 64, 16
"""They decide the order of the data, so they are a format."""


def permute(index: int, size: int, key: str, *, backwards: bool = False) -> int:
    """Where a pseudo-random permutation of `range(size)`, or its inverse, sends `index`, without a table.

    A Feistel network permutes the next even power of two; values past `size` go through it again.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = (index & mask, index >> half) if backwards else (index >> half, index & mask)
        for round_number in range(_ROUNDS)[:: -1 if backwards else 1]:
            noise = hashlib.blake2b(f"{key}/{round_number}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = right << half | left if backwards else left << half | right
        if index < size:
            return index


_permute_again = functools.lru_cache(4096)(permute)
"""Consecutive draws ask for the same piece and block."""


def _permute_runs(index: int, size: int, run: int, key: str, backwards: bool) -> int:
    """The same for runs of consecutive indices. The last run may be short, and lands anywhere like the others."""
    runs = -(-size // run)
    missing = runs * run - size
    end_of_short = (_permute_again(runs - 1, runs, key, backwards=True) + 1) * run - missing if missing else size
    if not backwards and index >= end_of_short:
        index += missing
    moved = _permute_again(index // run, runs, key, backwards=backwards) * run + index % run
    return moved - missing if backwards and moved >= end_of_short else moved


def _shuffle(index: int, size: int, block: int | None, key: str, *, backwards: bool = False) -> int:
    if block is None:
        return permute(index, size, key, backwards=backwards)
    block = min(block, size)
    span, piece = SPAN_BLOCKS * block, -(-block // BLOCK_PIECES)

    def within_span(place: int) -> int:
        start = place - place % span
        return start + _permute_runs(place - start, min(span, size - start), piece, f"{key}/span {start}", backwards)

    def among_blocks(place: int) -> int:
        return _permute_runs(place, size, block, f"{key}/blocks", backwards)

    return within_span(among_blocks(index)) if backwards else among_blocks(within_span(index))


def position_of(index: int, size: int, seed: int, source: int, epoch: int, block: int | None = None) -> int:
    """How many of a source's sequences an epoch of a `Mixture` draws before this one."""
    return _shuffle(index, size, block, _key(seed, source, epoch), backwards=True)


def _key(seed: int, source: int, epoch: int) -> str:
    return f"{seed}/{source}/{epoch}"


Stages = Sequence[tuple[int, Sequence[float]]]
"""The draw at which each stage starts, the first at 0, and its weight for each source."""


def _shares(weights: Sequence[float]) -> list[Fraction]:
    """Each source takes its share of the draws that the sources before it left."""
    exact = [Fraction(weight) for weight in weights]
    return [weight / sum(exact[index:]) if weight else Fraction(0) for index, weight in enumerate(exact)]


class Mixture:
    """Sources take turns in exact proportion to their weights, so that even a tiny weight gets its share.

    A source goes on from where it was when a new stage begins. `blocks` has the sequences in a block, for the number of
    each source that is shuffled by blocks.
    """

    def __init__(
        self, sizes: Sequence[int], stages: Stages, seed: int, blocks: Mapping[int, int] | None = None
    ) -> None:
        self._sizes, self._seed, self._blocks = sizes, seed, blocks or {}
        self._stages = [(start, _shares(weights)) for start, weights in stages]

    def counts(self, draws: int) -> list[int]:
        """How many of the first `draws` draws go to each source."""
        counts = [0] * len(self._sizes)
        for start, shares in reversed(self._stages):
            left, draws = max(draws - start, 0), min(draws, start)
            for source, share in enumerate(shares):
                taken = (2 * left * share.numerator + share.denominator) // (2 * share.denominator)
                counts[source], left = counts[source] + taken, left - taken
        return counts

    def draw(self, number: int) -> tuple[int, int]:
        """The source, and the sequence within it. Each epoch of a source is a new permutation."""
        before, after = self.counts(number), self.counts(number + 1)
        source = next(index for index, count in enumerate(before) if after[index] > count)
        epoch, position = divmod(before[source], self._sizes[source])
        return source, _shuffle(
            position, self._sizes[source], self._blocks.get(source), _key(self._seed, source, epoch)
        )
