"""Whether a user's model can see what it must not: later tokens, or other documents.

Such a model reaches a low loss and is of no use. It is found by changing tokens that a position may not see, and
watching that position's output.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from marin_assets.data.batches import split_windows
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.lm.any_model import Model, with_weights
from marin_assets.lm.forward import Batch, ForwardPass
from marin_assets.lm.loss import Terms
from marin_assets.lm.sharding import Runtime, full_precision
from marin_assets.training.leaks import LATER_TOKENS, OTHER_DOCUMENTS
from marin_assets.training.step import Trainer

_TOLERANCE = 1e-4
"""As a share of a feature's largest value. Rounding stays well below it."""
_NUDGE = 0.01
_WATCHED_FEATURES = 512


def find_leaks(trainer: Trainer, model: Model, tokenizer: Tokenizer, *, looks_ahead: bool) -> set[str]:
    """What the model can see. With `looks_ahead`, also what it will see once weights that start at zero have moved.

    Every process must call this.
    """
    runtime, rows, seq_len = trainer.runtime, trainer.microbatch_rows, trainer.config.seq_len
    # In bf16, rounding would hide a small leak. cuDNN has no f32.
    exact = dataclasses.replace(runtime, precision="f32", attention=runtime.attention.replace("cudnn", "xla"))

    def as_batch(windows: np.ndarray) -> Batch:
        return runtime.place_rows(
            rows, lambda own: Batch(**split_windows(windows[own], tokenizer.bos_id, tokenizer.eos_id))
        )

    try:
        _first_row.eval_shape(model, as_batch(np.zeros((rows, seq_len + 1), np.int32)), exact)
    except Exception:  # The user's code may insist on the run's own types, in any way.
        exact = runtime
    probes = list(_probes(tokenizer, rows, seq_len))
    models, leaks = [model], set()
    if looks_ahead and probes:
        models.append(_nudged(model, trainer.trained_weights(model), as_batch(probes[0][1]), runtime))
    for each in models:
        for leak, first, second, watched in probes:
            before, after = (np.asarray(_first_row(each, as_batch(ids), exact)) for ids in (first, second))
            if (np.abs(before - after)[watched] > _TOLERANCE * np.abs(before).max(axis=0)).any():
                leaks.add(leak)
    return leaks


def _probes(tokenizer: Tokenizer, rows: int, seq_len: int) -> Iterator[tuple[str, np.ndarray, np.ndarray, slice]]:
    """Two batches of windows, and the positions of their first row at which the output must be the same."""
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size, dtype=np.int32), [tokenizer.start_id, tokenizer.eos_id])
    drawn = np.random.default_rng(0).integers(len(ordinary), size=(rows, seq_len + 1))
    tokens, others = ordinary[drawn], ordinary[(drawn + len(ordinary) // 2) % len(ordinary)]
    for cut in sorted({1, 2, seq_len // 3, seq_len // 2 + 1, seq_len - 1} & set(range(1, seq_len))):
        changed = tokens.copy()
        changed[0, cut:] = others[0, cut:]
        yield LATER_TOKENS, tokens, changed, slice(cut)
        # A new document starts at the cut. The model may tell so from its segments, or from these tokens.
        kept, changed = tokens.copy(), others.copy()
        changed[0, cut:] = tokens[0, cut:]
        for windows in (kept, changed):
            windows[0, cut] = tokenizer.start_id
            if tokenizer.bos_id is not None:
                windows[0, cut - 1] = tokenizer.eos_id
        yield OTHER_DOCUMENTS, kept, changed, slice(cut, None)


@partial(jax.jit, static_argnames="runtime")
def _first_row(model: Model, batch: Batch, runtime: Runtime) -> Array:
    with full_precision(runtime):
        output = model(batch.inputs, batch.segments, runtime)[0][0]
    watched = output[:, :: max(output.shape[-1] // _WATCHED_FEATURES, 1)]
    return runtime.constrain(
        jnp.where(jnp.isfinite(watched), watched, 0).astype(jnp.float32)
    )  # Without logits that are masked out.


@partial(jax.jit, static_argnames="runtime")
def _nudged(model: Model, weights: dict[str, Array], batch: Batch, runtime: Runtime) -> Model:
    """As after a first step of Adam."""

    def loss(weights: dict[str, Array]) -> Array:
        forward = ForwardPass(with_weights(model, weights), batch.inputs, batch.segments, runtime)
        return forward.cross_entropy(batch.targets, batch.weights, Terms())

    moved = jax.tree.map(lambda weight, slope: weight - _NUDGE * jnp.sign(slope), weights, jax.grad(loss)(weights))
    return with_weights(model, moved)
