"""Next-token logits for sequences that grow, come and go: from a KV cache, or for a user's model from its window."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from marin_assets.inference import kv_cache
from marin_assets.inference.kv_cache import SPARE_SLOT, Feed, Logits
from marin_assets.inference.packing import shared_length
from marin_assets.lm.any_model import Model, with_shardings
from marin_assets.lm.cpu.build import with_kernels
from marin_assets.lm.forward import to_logits
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime, full_precision

# Arrays come in few sizes, since each is compiled. They grow once they are full.
_FEWEST_SLOTS, _SHORTEST_TABLE, _RESERVED_TOKENS = 2048, 1024, 128
_CPU_PREFILL, _ACCELERATOR_PREFILL = (64, 256), (256, 4096)
"""The tokens that a device takes of prompts at once, near their end and before."""


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _padded_rows(count: int) -> int:
    """For a single row, XLA would copy the whole cache in each layer."""
    return max(_power_of_two(count), 2) if count <= 16 else -(-count // 16) * 16


def most_slots(lengths: Sequence[int]) -> int:
    """How large a device's cache may get for rows that grow to these lengths."""
    return _power_of_two(sum(lengths) + len(lengths) * _RESERVED_TOKENS + 1)


def token_shapes(model: Transformer, runtime: Runtime, rows: int, length: int) -> tuple[Any, ...]:
    """The cache, feed and order that `kv_cache.advance` gets once so many rows have grown to that length."""
    shards = runtime.shards("batch")
    own = -(-rows // shards)
    cache = kv_cache.grown.eval_shape(model, None, max(most_slots([length] * own), _FEWEST_SLOTS), runtime)
    cache = with_shardings(cache, jax.tree.map(lambda x: runtime.sharding(x.shape, *kv_cache.CACHE_AXES), cache))
    count, sizes = _padded_rows(own) * shards, (1, 1, 1, max(_power_of_two(length), _SHORTEST_TABLE))
    feed = Feed._make([jax.ShapeDtypeStruct((count, size), "int32") for size in sizes])
    return cache, feed, jax.ShapeDtypeStruct((count,), "int32")


@dataclass
class _Row:
    shard: int
    slots: list[int]
    last_token: int
    """It has the last slot, which is written when the row's logits are asked for."""


@dataclass
class _Piece:
    tokens: list[int]
    start: int
    row: _Row


class CachedDecoder:
    """Only the cache is on the devices, so rows come and go without anything being copied."""

    def __init__(self, model: Transformer, runtime: Runtime) -> None:
        self._model = jax.jit(Transformer.merged)(model) if model.adapter else model
        # A post-training run has chosen for itself.
        self._runtime = runtime if runtime.lean else with_kernels(runtime, model.config)
        self._shards = runtime.shards("batch")
        self._rows: list[_Row] = []
        self._free: list[list[int]] = [[] for _ in range(self._shards)]
        self._size = 0
        self._cache: kv_cache.Cache | None = None
        self._logits: Logits | None = None

    def regroup(self, keep: Sequence[int], prompts: Sequence[list[int]], new_tokens: int) -> None:
        """The rows become those in `keep`, and then one for each prompt. Each may get about `new_tokens` more."""
        self._rows, self._logits = [self._rows[index] for index in keep], None
        if not prompts:
            return
        self._collect_free_slots()
        counts = [sum(row.shard == shard for row in self._rows) for shard in range(self._shards)]
        most = max(*counts, -(-(len(self._rows) + len(prompts)) // self._shards))
        # In sorted order, a prompt shares most with the one before it.
        order = iter(sorted(range(len(prompts)), key=prompts.__getitem__))
        members = [list(itertools.islice(order, most - count)) for count in counts]
        shared = {
            index: shared_length(prompts[before][:-1], prompts[index][:-1])
            for indices in members
            for before, index in itertools.pairwise(indices)
        }
        unshared = [sum(len(prompts[index]) - shared.get(index, 0) for index in indices) for indices in members]
        self._reserve([tokens + most * min(new_tokens, _RESERVED_TOKENS) for tokens in unshared])
        new: dict[int, _Row] = {}
        for shard, indices in enumerate(members):
            slots: list[int] = []
            for index in indices:
                slots = slots[: shared.get(index, 0)]
                slots += [self._free[shard].pop() for _ in prompts[index][len(slots) :]]
                new[index] = _Row(shard, slots, prompts[index][-1])
        self._rows += [new[index] for index in range(len(prompts))]
        self._prefill(
            [[_Piece(prompts[i][shared.get(i, 0) : -1], shared.get(i, 0), new[i]) for i in each] for each in members]
        )

    def append(self, tokens: Sequence[int]) -> None:
        """One for each row."""
        self.logits  # noqa: B018  It writes the tokens before these.
        if min(map(len, self._free)) < len(self._rows):
            self._collect_free_slots()
            self._reserve([len(self._rows)] * self._shards)
        for row, token in zip(self._rows, tokens, strict=True):
            row.slots.append(self._free[row.shard].pop())
            row.last_token = int(token)
        self._logits = None

    @property
    def logits(self) -> Logits:
        """Of each row's next token. Padding may follow."""
        if self._logits is None:
            by_shard: list[list[_Piece]] = [[] for _ in range(self._shards)]
            places = []
            for row in self._rows:
                places.append((row.shard, len(by_shard[row.shard])))
                by_shard[row.shard].append(_Piece([row.last_token], len(row.slots) - 1, row))
            count = _padded_rows(max(map(len, by_shard)))
            order = np.zeros(count * self._shards, np.int32)
            order[: len(places)] = [shard * count + place for shard, place in places]
            feed = self._feed(by_shard, count, 1)
            self._logits, self._cache = kv_cache.advance(self._model, self._cache, feed, order, self._runtime)
        return self._logits

    def _collect_free_slots(self) -> None:
        is_free = np.ones((self._shards, self._size), bool)
        is_free[:, : SPARE_SLOT + 1] = False
        for row in self._rows:
            is_free[row.shard, row.slots] = False
        self._free = [np.flatnonzero(each)[::-1].tolist() for each in is_free]

    def _reserve(self, counts: list[int]) -> None:
        """So many free slots on each device."""
        if (lack := max(count - len(free) for count, free in zip(counts, self._free, strict=True))) > 0:
            self._size = max(_power_of_two(self._size + lack + 1), _FEWEST_SLOTS)
            self._cache = kv_cache.grown(self._model, self._cache, self._size, self._runtime)
            self._collect_free_slots()

    def _prefill(self, by_shard: list[list[_Piece]]) -> None:
        """Prompts are cut into short pieces of one length, so that little is padded whatever their own lengths."""
        few, many = _CPU_PREFILL if self._runtime.platform == "cpu" else _ACCELERATOR_PREFILL
        longest = max(len(piece.row.slots) for pieces in by_shard for piece in pieces)
        length = few // 4 if longest <= _SHORTEST_TABLE else few  # Each piece reads all that comes before it.
        waiting = [
            [
                _Piece(whole.tokens[start : start + length], whole.start + start, whole.row)
                for whole in pieces
                for start in range(0, len(whole.tokens), length)
            ]
            for pieces in by_shard
        ]
        while left := max(map(len, waiting)):
            count = (many if left * length > many - few else few) // length
            feed = self._feed([pieces[:count] for pieces in waiting], count, length)
            self._cache = kv_cache.prefill(self._model, self._cache, feed, self._runtime)
            waiting = [pieces[count:] for pieces in waiting]

    def _feed(self, by_shard: list[list[_Piece]], count: int, length: int) -> Feed:
        width = max(_power_of_two(max(len(row.slots) for row in self._rows)), _SHORTEST_TABLE)
        feed = Feed._make(np.zeros((self._shards * count, size), np.int32) for size in (length, length, length, width))
        for shard, pieces in enumerate(by_shard):
            for index, piece in enumerate(pieces, start=shard * count):
                used, end = len(piece.tokens), piece.start + len(piece.tokens)
                feed.tokens[index, :used], feed.positions[index, :used] = piece.tokens, range(piece.start, end)
                feed.slots[index, :used], feed.table[index, :end] = (
                    piece.row.slots[piece.start : end],
                    piece.row.slots[:end],
                )
        return feed


@partial(jax.jit, static_argnames="runtime")
def _last_logits(model: Model, tokens: Int[Array, "batch seq"], lengths: Array, runtime: Runtime) -> Logits:
    with full_precision(runtime):
        output = model(tokens, jnp.zeros_like(tokens), runtime)[0][jnp.arange(len(tokens)), lengths - 1]
        return runtime.constrain(to_logits(output, model.output_head), "batch", None)


class WindowDecoder:
    """The model always sees `window` positions, so it compiles once. It is causal, so padding changes nothing."""

    def __init__(self, model: Model, runtime: Runtime, window: int) -> None:
        self._model, self._runtime, self._window = model, runtime, window
        self._rows: list[list[int]] = []
        self._size = 1

    def regroup(self, keep: Sequence[int], prompts: Sequence[list[int]], new_tokens: int) -> None:
        self._rows = [*(self._rows[index] for index in keep), *map(list, prompts)]
        self._size = max(self._size, _power_of_two(len(self._rows)))

    def append(self, tokens: Sequence[int]) -> None:
        self._rows = [[*row, int(token)] for row, token in zip(self._rows, tokens, strict=True)]

    @property
    def logits(self) -> Logits:
        rows = self._rows + [[0]] * (self._size - len(self._rows))
        tokens = np.array([row + [0] * (self._window - len(row)) for row in rows], np.int32)
        return _last_logits(self._model, tokens, np.array(list(map(len, rows)), np.int32), self._runtime)


Decoder = CachedDecoder | WindowDecoder


def open_decoder(model: Model, runtime: Runtime, window: int) -> Decoder:
    """One without rows. No row may grow past `window` tokens."""
    return CachedDecoder(model, runtime) if isinstance(model, Transformer) else WindowDecoder(model, runtime, window)
