"""The fastest kernels that work on a run's devices.

Which shapes and chips a kernel takes differs with every version of its library, so each is compiled before it is
chosen. On a real device it must also give the plain computation's output and gradients.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from marin_assets.lm.attention import TPU_LANES, AttentionCall, attend
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.lm.dispatch import grouped_product
from marin_assets.lm.sharding import Runtime, full_precision, make_mesh
from marin_assets.redaction import redacted_start

_TRIAL_TOKENS, _TRIAL_GROUPS = 1024, (300, 0, 1500, 248)
_TOLERANCE = 0.03
"""Of the norm of a result. Rounding to bf16 makes less than a third of this."""


class _Trial(NamedTuple):
    function: Callable[..., jax.Array]
    """Of a runtime and arrays."""
    shapes: Sequence[tuple[int, ...]]
    dtype: Any


def choose_attention(runtime: Runtime, calls: Collection[AttentionCall]) -> tuple[Runtime, str]:
    """The runtime with a kernel that takes all these calls, and words on the choice."""
    if runtime.platform == "cpu":
        return runtime, "xla"
    if runtime.platform == "tpu" and any(call.seq_len % TPU_LANES for call in calls):
        return runtime, f"xla (splash attention needs a seq_len that is a multiple of {TPU_LANES})"
    kernels = ["splash"] if runtime.platform == "tpu" else ["flash", *["cudnn"] * (runtime.precision == "bf16")]
    return _first_that_works(runtime, "attention", kernels, list(map(_attention_trial, calls)))


def choose_experts(runtime: Runtime, models: Collection[ModelConfig]) -> tuple[Runtime, str]:
    """The same for the models' routed experts. There are no words if they have none, or on a CPU."""
    sparse = [model for model in models if isinstance(model, TransformerConfig) and model.architecture.routing]
    if runtime.platform == "cpu" or not sparse:
        return runtime, ""
    trials = [_experts_trial(model, runtime) for model in sparse]
    return _first_that_works(runtime, "experts", ["megablox" if runtime.platform == "tpu" else "grouped"], trials)


def _attention_trial(call: AttentionCall) -> _Trial:
    length = min(call.seq_len, _TRIAL_TOKENS + call.seq_len % TPU_LANES)
    segments = np.searchsorted([length // 7, length // 2], np.arange(length)).astype(np.int32)[None]

    def function(runtime: Runtime, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return attend(query, key, value, jnp.asarray(segments), call.sliding_window, runtime)

    heads = [(2, call.query_size), (1, call.query_size), (1, call.value_size)]
    return _Trial(function, [(1, length, *each) for each in heads], call.dtype)


def _experts_trial(model: TransformerConfig, runtime: Runtime) -> _Trial:
    assert model.architecture.routing is not None
    size = model.architecture.routing.expert_size
    size //= 1 if size % runtime.shards("mlp") else runtime.shards("mlp")

    def function(runtime: Runtime, x: jax.Array, weights: jax.Array) -> jax.Array:
        return grouped_product(x, weights, jnp.array(_TRIAL_GROUPS), runtime)

    shapes = [(sum(_TRIAL_GROUPS), model.hidden_dim), (len(_TRIAL_GROUPS), model.hidden_dim, size)]
    return _Trial(function, shapes, runtime.dtype)


def _first_that_works(runtime: Runtime, field: str, kernels: list[str], trials: list[_Trial]) -> tuple[Runtime, str]:
    failures: list[str] = []
    for kernel in kernels:
        choice: dict[str, Any] = {field: kernel}
        candidate = dataclasses.replace(runtime, **choice)
        try:
            for trial in trials:
                _try(trial, candidate)
        except Exception as error:
            failures.append(f"{kernel} failed: {type(error).__name__}: {redacted_start(str(error).strip(), 200)}")
        else:
            return candidate, f"{kernel} ({'; '.join(['fused', *failures])})"
    return runtime, f"xla ({'; '.join(failures)})"


def _try(trial: _Trial, runtime: Runtime) -> None:
    present = [device for device in runtime.mesh.devices.flat if device in jax.local_devices()]
    runtime = dataclasses.replace(
        runtime, mesh=make_mesh(MeshShape(), (present or list(runtime.mesh.devices.flat))[:1])
    )

    def errors(*arrays: jax.Array) -> jax.Array:
        found = _output_and_gradients(partial(trial.function, runtime), arrays)
        if not present:
            return jnp.stack([each.sum() for each in found])
        plain = dataclasses.replace(runtime, attention="xla", experts="xla")
        expected = _output_and_gradients(partial(trial.function, plain), arrays)
        return jnp.stack(
            [jnp.linalg.norm(a - b) / (jnp.linalg.norm(b) + 1) for a, b in zip(found, expected, strict=True)]
        )

    shapes = [jax.ShapeDtypeStruct(shape, trial.dtype, sharding=runtime.sharding()) for shape in trial.shapes]
    with full_precision(runtime):
        compiled = runtime.compile(runtime.lower(jax.jit(errors), *shapes))
    if present:
        generator = np.random.default_rng(0)
        arrays = [generator.standard_normal(shape, np.float32).astype(trial.dtype) for shape in trial.shapes]
        if not (error := float(compiled(*jax.device_put(arrays, runtime.sharding())).max())) < _TOLERANCE:
            raise ArithmeticError(f"its results differ from the plain computation's by {error:.1%}")


def _output_and_gradients(function: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    output, pull_back = jax.vjp(function, *arrays)
    upstream = jnp.sin(jnp.arange(output.size, dtype=jnp.float32)).reshape(output.shape).astype(output.dtype)
    return [each.astype(jnp.float32).ravel() for each in (output, *pull_back(upstream))]
