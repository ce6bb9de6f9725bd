"""The transformer, for every family. Like layers are stacked and scanned, so compile time does not grow with depth."""

import copy
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from marin_assets.lm.attention import attend, attend_in
from marin_assets.lm.auxiliary import AfterStep, Auxiliary, no_auxiliary
from marin_assets.lm.blocks import Block, Hidden, LayerKind, LowRank, Mix, in_stack, norm
from marin_assets.lm.config.models import TransformerConfig
from marin_assets.lm.config.weight_shapes import Shapes, layer_shapes, outer_shapes
from marin_assets.lm.cpu.operations import Place
from marin_assets.lm.embedding import look_up
from marin_assets.lm.experts import rebalance
from marin_assets.lm.lora import Adapter
from marin_assets.lm.mask import Layout, Segments, positions_in_documents
from marin_assets.lm.rope import Heads, Positions
from marin_assets.lm.sharding import KEPT, Runtime

_EMBEDDING_SCALE = 0.02
_UNROLLED_LAYERS = 4  # So few layers both compile and run faster without a loop.


def _initial_weights(config: TransformerConfig, shapes: Shapes, key: PRNGKeyArray) -> dict[str, Array]:
    architecture, numbers = config.architecture, itertools.count()

    def initial(path: str, shape: tuple[int, ...]) -> Array:
        if path.endswith("bias"):
            return jnp.zeros(shape)
        if path.endswith("norm"):
            return jnp.full(shape, 1 - architecture.gain_offset, jnp.float32)
        noise = jax.random.truncated_normal(jax.random.fold_in(key, next(numbers)), -3, 3, shape, jnp.float32)
        if path.endswith("embedding"):
            return noise * _EMBEDDING_SCALE
        return noise * (architecture.init_scale or 1 / math.sqrt(shape[-1 if path == "head" else -2]))

    return {path: initial(path, shape) for path, shape in shapes.items()}


class Transformer(eqx.Module):
    config: TransformerConfig = eqx.field(static=True)
    embedding: Float[Array, "vocab width"]
    position_embedding: Float[Array, "max_seq_len width"] | None
    dense: Block | None
    sparse: Block | None
    """Each holds its layers along a leading axis."""
    final_norm: Float[Array, " width"]
    final_norm_bias: Float[Array, " width"] | None
    head: Float[Array, "vocab width"] | None
    adapter: Adapter | None

    def __init__(self, config: TransformerConfig, vocab_size: int, key: PRNGKeyArray) -> None:
        def stack(name: str) -> Block | None:
            def block(key: PRNGKeyArray) -> Block:
                return Block.from_weights(_initial_weights(config, layer_shapes(config, name), key))

            layers = config.architecture.layers_in(name)
            return jax.vmap(block)(keys[jnp.array(layers)]) if layers else None

        keys = jax.random.split(key, config.num_layers + 1)
        outer = _initial_weights(config, outer_shapes(config, vocab_size), keys[-1])
        self.config, self.dense, self.sparse = config, stack("dense"), stack("sparse")
        self.embedding, self.position_embedding = outer["embedding"], outer.get("position_embedding")
        self.final_norm, self.final_norm_bias = outer["final_norm"], outer.get("final_norm_bias")
        self.head, self.adapter = outer.get("head"), None

    def with_adapter(self, adapter: Adapter | None) -> "Transformer":
        return self._replace(adapter=adapter)

    def merged(self) -> "Transformer":
        """The same function, with any adapter added into the weights."""

        def is_low_rank(weight: Any) -> bool:
            return isinstance(weight, LowRank)

        stacks = {name: self._stack(name) for name in set(self.config.architecture.stack_of_layer)}
        stacks = jax.tree.map(lambda x: x.merged() if is_low_rank(x) else x, stacks, is_leaf=is_low_rank)
        return self._replace(**stacks, **{name: self._table(name) for name in self.token_tables}, adapter=None)

    def _replace(self, **fields: Any) -> "Transformer":
        """`dataclasses.replace` would call `__init__`, which draws new weights."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def _stack(self, name: str) -> Block:
        return self.adapter.applied_to_stack(name, getattr(self, name)) if self.adapter else getattr(self, name)

    def _table(self, name: str) -> Float[Array, "vocab width"]:
        return self.adapter.applied_to_table(name, getattr(self, name)) if self.adapter else getattr(self, name)

    @property
    def token_tables(self) -> dict[str, Array]:
        """The weights with a row for each token."""
        return {"embedding": self.embedding, **({} if self.head is None else {"head": self.head})}

    @property
    def vocab_size(self) -> int:
        return len(self.embedding)

    @property
    def output_head(self) -> Float[Array, "vocab width"]:
        return self._table("embedding" if self.head is None else "head")

    def __call__(
        self, tokens: Int[Array, "batch seq"], segments: Segments, runtime: Runtime
    ) -> tuple[Hidden, Auxiliary]:
        """The final hidden states. The loss applies the head itself, so that full logits never exist."""

        def mix(query: Heads, key: Heads, value: Heads, layer: LayerKind, _: None) -> tuple[Heads, None]:
            return layer.select(lambda kind: attend(query, key, value, segments, kind.sliding_window, runtime)), None

        # RoPE depends only on distances, so just learned positions need to start anew in each document.
        is_absolute = self.position_embedding is not None
        positions = positions_in_documents(segments) if is_absolute else jnp.arange(tokens.shape[1])[None]
        return self.run(tokens, positions, mix, None, runtime)[:2]

    def on_trees(
        self, tokens: Int[Array, "batch seq"], positions: Positions, ends: Int[Array, "batch seq"], runtime: Runtime
    ) -> tuple[Hidden, Auxiliary]:
        """The same for rows of prefix trees, which `Layout.of_trees` describes."""
        layout = Layout.of_trees(positions, ends)

        def mix(query: Heads, key: Heads, value: Heads, layer: LayerKind, _: None) -> tuple[Heads, None]:
            return layer.select(lambda kind: attend_in(layout, query, key, value, kind.sliding_window, runtime)), None

        used = jnp.where(ends.ravel() > 0, jnp.arange(ends.size) + 1, 0).max() if runtime.kernels else None
        return self.run(tokens, positions, mix, None, runtime, used)[:2]

    def run(
        self,
        tokens: Int[Array, "batch seq"],
        positions: Positions,
        mix: Mix,
        memory: Any,
        runtime: Runtime,
        used: Array | None = None,
    ) -> tuple[Hidden, Auxiliary, Any]:
        """The layers, with the caller's own attention. `memory` passes through `mix` from each layer to the next.

        With `used`, the tokens after so many, with the rows laid end to end, are padding whose output means nothing.
        """
        config = self.config
        kinds = tuple(dict.fromkeys(config.architecture.attention))

        def layer(
            stack: Block, carried: tuple[Hidden, Any], scanned: tuple[Block, Array, Any]
        ) -> tuple[Any, Auxiliary]:
            block, kind, number = scanned
            block = (
                in_stack(block, stack, Place(number, tokens.size if used is None else used))
                if runtime.kernels
                else block
            )
            return block(config, carried[0], positions, LayerKind(kinds, kind), mix, carried[1], runtime)

        x, total = self._embed(tokens, positions, runtime), no_auxiliary()
        kept = None if runtime.remat else jax.checkpoint_policies.save_only_these_names(KEPT)
        unroll = config.num_layers <= _UNROLLED_LAYERS and not runtime.remat
        recomputes = runtime.remat or runtime.lean or runtime.platform != "cpu"
        for layers, blocks in self._consecutive_blocks():
            indices = jnp.array([kinds.index(config.architecture.attention[number]) for number in layers])
            body: Any = partial(layer, blocks)
            body = jax.checkpoint(body, prevent_cse=False, policy=kept) if recomputes else body
            numbers = jnp.arange(len(layers)) if runtime.kernels else None
            (x, memory), of_layers = jax.lax.scan(body, (x, memory), (blocks, indices, numbers), unroll=unroll)
            total = total.followed_by(of_layers)
        return norm(config, x, self.final_norm, self.final_norm_bias), total, memory

    def _embed(self, tokens: Int[Array, "batch seq"], positions: Positions, runtime: Runtime) -> Hidden:
        x = look_up(self._table("embedding"), tokens, runtime).astype(jnp.float32)
        if (multiplier := self.config.architecture.embedding_multiplier) != 1:
            x *= multiplier
        if self.position_embedding is not None:
            x += runtime.constrain(self.position_embedding)[positions]
        return runtime.constrain(x.astype(runtime.dtype), "batch", "seq", None)

    def _consecutive_blocks(self) -> Iterator[tuple[list[int], Block]]:
        """Each run of layers from one stack, with their numbers. Mostly a run is a whole stack."""
        architecture = self.config.architecture
        for name, run in itertools.groupby(range(self.config.num_layers), architecture.stack_of_layer.__getitem__):
            layers = list(run)
            start = architecture.layers_in(name).index(layers[0])
            part = slice(start, start + len(layers))
            yield layers, jax.tree.map(lambda weights, part=part: weights[part], self._stack(name))

    def after_step(self, counts: dict[str, Array]) -> AfterStep:
        return rebalance(counts, self.config.architecture.routing)

    def logits(self, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq vocab"]:
        """For one document in each row."""
        return self(tokens, jnp.zeros_like(tokens), Runtime())[0] @ self.output_head.T.astype(jnp.float32)
