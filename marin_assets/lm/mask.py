"""Which keys a query may see. Training, scoring and generation all ask here."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

Segments = Int[Array, "batch seq"]


class Layout(NamedTuple):
    """Where each token stands in its row."""

    positions: Int[Array, "#batch seq"]
    segments: Segments
    """The number of its document."""
    last_segments: Segments | None = None
    """If given, a token is also seen from the segments after its own, up to this one."""

    @classmethod
    def of_documents(cls, segments: Segments) -> "Layout":
        return cls(jnp.arange(segments.shape[1])[None], segments)

    @classmethod
    def of_trees(cls, positions: Int[Array, "batch seq"], ends: Int[Array, "batch seq"]) -> "Layout":
        """For trees laid out depth first. A token is seen by its descendants, which come before the index in `ends`."""
        return cls(positions, jnp.arange(ends.shape[1])[None], ends - 1)

    def part(self, start: int, end: int) -> "Layout":
        return jax.tree.map(lambda values: values[:, start:end], self)


def attention_mask(queries: Layout, keys: Layout, sliding_window: int | None) -> Bool[Array, "*batch queries keys"]:
    """A query sees the keys of its own document up to itself, and of those at most the last `sliding_window`."""
    position, segment = queries.positions[..., None], queries.segments[..., None]
    keys = jax.tree.map(lambda values: values[..., None, :], keys)
    is_visible = position >= keys.positions
    if sliding_window is not None:
        is_visible &= position - sliding_window < keys.positions
    if keys.last_segments is None:
        return is_visible & (segment == keys.segments)
    return is_visible & (segment >= keys.segments) & (segment <= keys.last_segments)


def positions_in_documents(segments: Segments) -> Int[Array, "batch seq"]:
    """Counted from 0 at the start of each document."""
    indices = jnp.arange(segments.shape[1])[None]
    is_start = segments != jnp.roll(segments, 1, axis=1)
    return indices - jax.lax.cummax(jnp.where(is_start, indices, 0), axis=1)
