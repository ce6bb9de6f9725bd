"""Sampling a continuation from a model."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from marin_assets.lm.custom import Model
from marin_assets.lm.sharding import Runtime


@partial(jax.jit, static_argnames="runtime")
def _next_logits(model: Model, window: Int[Array, " seq"], position: int, runtime: Runtime) -> Float[Array, " vocab"]:
    output = model(window[None], jnp.zeros_like(window)[None], runtime)[0][0, position].astype(jnp.float32)
    return runtime.constrain(output if model.output_head is None else model.output_head @ output)


def generate(
    model: Model,
    prompt: Sequence[int],
    runtime: Runtime,
    *,
    window: int,
    max_tokens: int,
    temperature: float,
    seed: int,
    stop_id: int,
) -> list[int]:
    """The ids that follow `prompt`, up to `stop_id`. A temperature of 0 takes the likeliest token.

    The model always sees `window` positions, so it compiles once. Attention is causal, so padding changes nothing.
    """
    random, tokens = np.random.default_rng(seed), list(prompt)
    runtime = dataclasses.replace(runtime, attention="xla")
    for _ in range(max_tokens):
        context = tokens[-window:]
        padded = np.pad(np.array(context, np.int32), (0, window - len(context)))
        logits = np.asarray(_next_logits(model, padded, len(context) - 1, runtime), np.float64)
        token = int(np.argmax(logits + temperature * random.gumbel(size=len(logits))))
        if token == stop_id:
            break
        tokens.append(token)
    return tokens[len(prompt) :]
