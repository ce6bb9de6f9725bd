"""Sampling continuations in batches. A row's random numbers depend on the seed and its own number, not on its batch."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from marin_assets.errors import MarinError
from marin_assets.inference.config import SamplingSettings
from marin_assets.inference.decoding import open_decoder
from marin_assets.inference.kv_cache import Logits, cache_bytes_per_token
from marin_assets.inference.placement import for_generation
from marin_assets.lm.any_model import Model, check_token_ids
from marin_assets.lm.estimates import GENERATION_CACHE_BYTES
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime

_MOST_ROWS, _MOST_UNCACHED_ROWS = 64, 4


@dataclass
class Continuation:
    number: int
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    has_ended: bool = False
    """Whether `is_end` ended it, and not `max_tokens`."""


def generate(
    model: Model,
    prompts: Sequence[list[int]],
    runtime: Runtime,
    settings: SamplingSettings,
    *,
    window: int,
    is_end: Callable[[list[int]], bool],
    first_number: int = 0,
    slides: bool = True,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Continuation]:
    """A text that outgrows the model's `window` goes on from its last half window or, unless it `slides`, ends there.

    Finished rows leave the batch at once, and waiting ones join once it is half empty. Every process must call this.
    """
    check_token_ids(max((id_ for prompt in prompts for id_ in prompt), default=0), model.vocab_size)
    model, runtime = for_generation(model, runtime)
    rows = [Continuation(first_number + index, list(prompt)) for index, prompt in enumerate(prompts)]

    def context(row: Continuation) -> list[int]:
        tokens = row.prompt + row.tokens
        return tokens if len(tokens) <= window else tokens[-max(window // 2, 1) :]

    waiting, decoder = deque(sorted(rows, key=lambda row: -len(row.prompt))), open_decoder(model, runtime, window)
    active: list[tuple[Continuation, int]] = []  # Each with the number of its tokens at which its window is full.
    done = 0
    while waiting or active:
        longest = max(len(context(row)) for row in (*islice(waiting, 1), *(row for row, _ in active[:1])))
        size = rows_at_once(model, min(longest + settings.max_tokens, window), runtime)
        if waiting and len(active) <= size // 2:
            joining = [waiting.popleft() for _ in range(min(size - len(active), len(waiting)))]
            decoder.regroup(range(len(active)), list(map(context, joining)), settings.max_tokens)
            active += [(row, len(row.tokens) + window + 1 - len(context(row))) for row in joining]
        tokens, keep = _next_tokens(decoder.logits, [row for row, _ in active], settings, runtime), []
        for index, ((row, full), token) in enumerate(zip(active, tokens, strict=True)):
            row.tokens.append(token)
            row.has_ended = is_end(row.tokens)
            if row.has_ended or len(row.tokens) == settings.max_tokens or (len(row.tokens) == full and not slides):
                on_progress(done := done + 1, len(rows))
            elif len(row.tokens) == full:
                waiting.append(row)
            else:
                keep.append(index)
        decoder.append(tokens)
        decoder.regroup(keep, [], 0)
        active = [active[index] for index in keep]
    return rows


def rows_at_once(model: Model, tokens: int, runtime: Runtime) -> int:
    """For sequences that may grow to so many tokens."""
    most = _MOST_UNCACHED_ROWS
    if isinstance(model, Transformer):
        most = min(max(GENERATION_CACHE_BYTES // (cache_bytes_per_token(model, runtime) * tokens), 1), _MOST_ROWS)
    return (1 << (most.bit_length() - 1)) * runtime.shards("batch")


def _next_tokens(logits: Logits, rows: list[Continuation], settings: SamplingSettings, runtime: Runtime) -> list[int]:
    draws = np.zeros((len(logits), 3), np.uint32)
    draws[: len(rows)] = [(settings.seed, row.number, len(row.tokens)) for row in rows]
    kinds = (settings.temperature > 0, settings.top_p < 1)
    tokens = np.asarray(_choose(logits, draws, settings.temperature, settings.top_p, kinds, runtime))[: len(rows)]
    if tokens.min() < 0:
        raise MarinError("the model's logits are not finite numbers")
    return tokens.tolist()


@partial(jax.jit, static_argnames=("kinds", "runtime"))
def _choose(
    logits: Logits,
    draws: Int[Array, "batch 3"],
    temperature: float,
    top_p: float,
    kinds: tuple[bool, bool],
    runtime: Runtime,
) -> Int[Array, " batch"]:
    choose = partial(choose_token, temperature=temperature, top_p=top_p, kinds=kinds)
    return runtime.constrain(jax.vmap(choose)(logits, draws))


def choose_token(
    logits: Float[Array, " vocab"],
    draw: Int[Array, " 3"],
    temperature: float | Array,
    top_p: float | Array,
    kinds: tuple[bool, bool],
) -> Array:
    """One row's next token, or -1 if its logits are broken. `draw` is the seed, the row's number and the token's."""
    is_random, has_nucleus = kinds
    is_sound = jnp.isfinite(logits.max())
    if is_random:
        logits = (logits - logits.max()) / jnp.maximum(temperature, 1e-20)
        logits = jnp.where(logits >= _nucleus_floor(logits, top_p), logits, -jnp.inf) if has_nucleus else logits
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(draw[0]), draw[1]), draw[2])
        logits += jax.random.gumbel(key, logits.shape)
    return jnp.where(is_sound, jnp.argmax(logits), -1)


def _nucleus_floor(logits: Float[Array, " vocab"], top_p: float | Array) -> Array:
    """The highest floor that keeps `top_p` of the probability, given a largest logit of 0. Sorting would be slower."""
    probabilities = jax.nn.softmax(logits)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        is_enough = jnp.where(logits >= middle, probabilities, 0).sum() >= top_p
        return jnp.where(is_enough, middle, bounds[0]), jnp.where(is_enough, bounds[1], middle)

    return jax.lax.fori_loop(0, 28, halve, (jnp.float32(-64), jnp.float32(0)))[0]
