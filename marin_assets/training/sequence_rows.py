"""Laying out a step's sequences as a batch, for objectives whose examples are whole sequences.

With plain attention, a row holds prefix trees: a prompt is computed once for all its answers, and several examples
share a row. A batch has a row for each example, so that the worst case fits, and the loop leaves out the empty ones.
With a fused kernel or a user's model, each sequence has a lane of its own.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from marin_assets.inference.packing import Row, Scored, shared_length
from marin_assets.lm.config.models import TransformerConfig
from marin_assets.lm.forward import Sequences
from marin_assets.lm.sharding import Runtime
from marin_assets.training.config import TrainerConfig
from marin_assets.training.objective import Objective

Example = Sequence[Scored]
"""Sequences that must stay in one row."""

_EFFICIENT_ROW, _SHORTEST_PASS = 512, 192
# On a CPU, a pass costs about as much as so many more tokens, and attention doubles the cost of a row this long.
_PASS_TOKENS, _DOUBLING_LENGTH = 75, 6000


def tree_size(example: Example) -> int:
    """The places that an example takes in a row: one for each token that is read, or each that is predicted."""
    return max(_count_nodes(example), _count_predictions(example))


def _count_nodes(example: Example) -> int:
    inputs = sorted(sequence.tokens[:-1] for sequence in example)
    return sum(len(each) - shared_length(each, last) for each, last in zip(inputs, [[], *inputs], strict=False))


def _count_predictions(example: Example) -> int:
    return sum(sum(each.mask) or len(each.tokens) - each.given for each in example)


@dataclass(frozen=True)
class RowLayout:
    rows: int
    microbatch_rows: int
    lanes: int
    lengths: tuple[int, ...]
    are_trees: bool
    capacity: int
    """The most sequences in a row."""

    @classmethod
    def choose(
        cls, config: TrainerConfig, runtime: Runtime, *, members: int, longest: int, largest_tree: int, step_tokens: int
    ) -> "RowLayout":
        """For examples of `members` sequences of at most `longest` inputs, in steps of at most `step_tokens`."""
        rows, microbatch = config.batch_size, config.microbatch_rows(runtime.platform, runtime.shards("batch"))
        if not isinstance(config.model, TransformerConfig):
            return cls(rows, microbatch, members, (config.seq_len,), False, members)
        are_trees = runtime.attention == "xla"
        # Our CPU kernels skip most of the work on a row's padding, so rows can be longer and have fewer lengths.
        efficient, quarters = (2 * _EFFICIENT_ROW, (2, 4)) if runtime.kernels else (_EFFICIENT_ROW, (1, 2, 3, 4))
        unit, needed = (32, max(largest_tree, min(step_tokens, efficient))) if are_trees else (128, longest)
        *shorter, top = (-(-needed * each // (4 * unit)) * unit for each in quarters)
        top = top if are_trees else min(top, config.seq_len)
        lengths = tuple(sorted({top, *(length for length in shorter if _SHORTEST_PASS <= length < top)}))
        if are_trees:
            return cls(rows, microbatch, 1, lengths, True, min(rows * members, top))
        return cls(rows, microbatch, members, lengths, False, members)

    @classmethod
    def largest(cls, config: TrainerConfig, runtime: Runtime) -> "RowLayout":
        """For sequences that all have `seq_len` tokens, and share none."""
        members, tree = config.sequences_per_row, config.sequences_per_row * config.seq_len
        sizes = {"longest": config.seq_len, "largest_tree": tree, "step_tokens": config.batch_size * tree}
        return cls.choose(config, runtime, members=members, **sizes)

    def row_shapes(self) -> Sequences:
        return Sequences._make([jax.ShapeDtypeStruct((self.lanes, self.lengths[-1]), "int32")] * len(Sequences._fields))

    def arrange(self, examples: Sequence[Example]) -> list[list[int]]:
        """The numbers of the examples in each row. Rows of like lengths fall into the same microbatch."""
        if self.are_trees:
            filled = self._pack(examples)
        else:
            by_length = sorted(range(len(examples)), key=lambda n: -max(len(each.tokens) for each in examples[n]))
            filled = [[number] for number in by_length]
        rows: list[list[int]] = [[] for _ in range(self.rows)]
        for place, numbers in enumerate(filled):
            microbatch, within = divmod(place, self.microbatch_rows)
            rows[within * (self.rows // self.microbatch_rows) + microbatch] = numbers
        return rows

    def _pack(self, examples: Sequence[Example]) -> list[list[int]]:
        """Each row starts with the largest example that is left, and gets the length that it fills best."""
        inputs = [each.tokens[:-1] for example in examples for each in example]
        shared = shared_length(min(inputs), max(inputs)) if inputs else 0
        predictions = [_count_predictions(example) for example in examples]
        left = sorted((_count_nodes(example) - shared, number) for number, example in enumerate(examples))

        def fill(length: int) -> tuple[float, int, list[int]]:
            room, slots, places, end = length - shared, length, list[int](), len(left)
            while end := bisect.bisect_right(left, (room, len(examples)), hi=end):
                size, number = left[end := end - 1]
                if predictions[number] <= slots:
                    room, slots, places = room - size, slots - predictions[number], [*places, end]
            cost = length * (1 + length / _DOUBLING_LENGTH) + _PASS_TOKENS
            return (length - room) / cost if places[:1] == [len(left) - 1] else -1, length, places

        rows = []
        while left:
            efficiency, length, places = max(map(fill, self.lengths))
            assert efficiency >= 0, "an example is larger than the longest row"
            rows.append((-length, [left.pop(place)[1] for place in places]))
        return [numbers for _, numbers in sorted(rows)]

    def fill(self, rows: Sequence[Sequence[Scored]]) -> Sequences:
        """From each row's sequences."""
        arrays = Sequences._make(np.zeros((len(Sequences._fields), len(rows), self.lanes, self.lengths[-1]), np.int32))
        arrays.targets[:] = -1
        for index, sequences in enumerate(rows):
            owned = [(sequence, owner) for owner, sequence in enumerate(sequences)]
            for lane, members in enumerate([sorted(owned)] if self.are_trees else [[each] for each in owned]):
                for array, values in zip(arrays, self._lane(members), strict=True):
                    array[index, lane, : len(values)] = values
        return arrays

    def _lane(self, members: list[tuple[Scored, int]]) -> tuple[list[int], ...]:
        row = Row(self.lengths[-1])
        for sequence, owner in members:
            row.add(owner, sequence)
        pairs = list(row.predictions)
        asked = [(*pairs[number], owner) for owner, numbers in row.members.items() for number in numbers]
        return row.tokens, row.positions, row.ends, *([each[column] for each in asked] for column in range(3))


@jax.jit
def count_inputs(sequences: Sequences) -> Array:
    """The tokens that go through the model."""
    return jax.numpy.sum(sequences.ends > 0)


class OnSequences(Objective):
    """An objective whose batches have `sequences` in a `layout`."""

    layout: RowLayout

    @property
    def lengths(self) -> Sequence[int]:  # type: ignore[override]
        return self.layout.lengths

    def used(self, batch: Any) -> Array:
        sequences = batch.sequences
        return jax.numpy.maximum((sequences.ends > 0).sum(axis=-1), (sequences.targets >= 0).sum(axis=-1)).max(axis=-1)

    def shortened(self, batch: Any, length: int) -> Any:
        return batch._replace(sequences=jax.tree.map(lambda array: array[..., :length], batch.sequences))
