"""Looking tokens up in a table that is split over devices."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marin_assets.lm.config.mesh import SHARDING
from marin_assets.lm.sharding import Runtime

_MOST_POOLING_DEVICES = 32
"""With more, each has only a sliver of a row, and looking that up for all their tokens is slow."""


def look_up(
    table: Float[Array, "vocab width"], tokens: Int[Array, "batch seq"], runtime: Runtime
) -> Float[Array, "batch seq width"]:
    """On accelerators the tokens go to the table, and each device gets the gradient of its own part alone."""
    if runtime.platform == "cpu" or runtime.mesh.size == 1:
        return runtime.constrain(table, "vocab", None)[tokens]
    vocab_size, width = table.shape

    def in_own_rows(part: Array, tokens: Array) -> Array:
        if len(part) == vocab_size:
            return part[tokens]
        rows = tokens - jax.lax.axis_index(SHARDING["vocab"]) * len(part)
        return jnp.where(((rows >= 0) & (rows < len(part)))[..., None], part[jnp.clip(rows, 0, len(part) - 1)], 0)

    def on_device(part: Array, tokens: Array) -> Array:
        if part.shape[1] == width:
            found = in_own_rows(part, tokens)
        elif runtime.shards("width") > _MOST_POOLING_DEVICES:
            found = in_own_rows(jax.lax.all_gather(part, SHARDING["width"], axis=1, tiled=True), tokens)
        else:
            pooled = in_own_rows(part, jax.lax.all_gather(tokens, SHARDING["width"], tiled=True))
            found = jax.lax.all_to_all(pooled, SHARDING["width"], 0, 2, tiled=True)
        return found if len(part) == vocab_size else runtime.sum_over("vocab", found)

    specs = runtime.spec(table.shape, "vocab", "width"), runtime.spec(tokens.shape, "batch", "seq")
    return runtime.per_device(on_device, specs, specs[1])(table, tokens)
