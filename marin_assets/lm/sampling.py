"""Sampling a continuation from a model."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from marin_assets.lm.model import Llama


@jax.jit
def _next_logits(model: Llama, window: Int[Array, " seq"], position: Int[Array, ""]) -> Float[Array, " vocab"]:
    return model.head @ model(window[None], jnp.zeros_like(window)[None])[0, position]


def generate(
    model: Llama, prompt: Sequence[int], *, max_tokens: int, temperature: float, seed: int, stop_id: int
) -> list[int]:
    """The ids that follow `prompt`, up to `stop_id`. A temperature of 0 takes the likeliest token."""
    random = np.random.default_rng(seed)
    tokens = list(prompt)
    # One fixed window means one compilation. Attention is causal, so the padding at its end changes nothing.
    width = min(model.config.max_seq_len, len(tokens) + max_tokens)
    for _ in range(max_tokens):
        context = tokens[-width:]
        window = np.pad(np.array(context, np.int32), (0, width - len(context)))
        logits = np.asarray(_next_logits(model, window, len(context) - 1), np.float64)
        token = int(np.argmax(logits + temperature * random.gumbel(size=len(logits))))
        if token == stop_id:
            break
        tokens.append(token)
    return tokens[len(prompt) :]
