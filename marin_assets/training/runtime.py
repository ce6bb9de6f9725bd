"""Choosing how to run on the devices at hand: the mesh, the kernels and rematerialization."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from marin_assets.accelerators import Hardware, chip_of_kind
from marin_assets.lm.any_model import model_shapes
from marin_assets.lm.attention import AttentionCall
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.lm.cpu.build import describe_arithmetic, with_kernels
from marin_assets.lm.custom import attention_calls
from marin_assets.lm.devices import describe_hardware, return_large_buffers
from marin_assets.lm.estimates import head_sizes
from marin_assets.lm.kernel_choice import choose_attention, choose_experts
from marin_assets.lm.sharding import Runtime, make_mesh
from marin_assets.training.config import TrainerConfig
from marin_assets.training.memory import estimate_memory
from marin_assets.training.parallelism import Parallelism, choose_parallelism

_CUSTOM_BYTES_PER_PARAMETER = 32
"""Twice what its state and gradient take, as nothing is known of a user's model's activations."""


def choose_runtime(
    config: TrainerConfig,
    devices: Sequence[Any] | None = None,
    slices: int = 1,
    log: Callable[[str], None] = print,
    other_models: Sequence[ModelConfig] = (),
    kernels: bool | None = None,
    hardware: Hardware | None = None,
) -> Runtime:
    """The kernels must also suit the `other_models` that run in a step. `kernels` is as for `with_kernels`.

    `hardware` describes devices that are not there to be asked.
    """
    devices, model = list(devices or jax.devices()), config.model
    if config.mesh is None and not hardware and devices[0].platform == "cpu" and jax.process_count() == 1:
        # Simulated devices are nobody's request, so use only as many as divide the batch.
        sizes = [config.microbatch_size] if config.microbatch_size else config.batch_sizes
        devices = devices[: math.gcd(*sizes, len(devices))]
    hardware = hardware or describe_hardware(devices, slices)
    shape, remat = choose_parallelism(config, hardware, lambda choice: _memory(config, hardware, choice))
    runtime = Runtime(make_mesh(shape, devices), hardware.platform, config.precision, hardware=hardware, remat=remat)
    runtime = dataclasses.replace(runtime, interprets=devices[0].platform != hardware.platform)
    if runtime.platform == "cpu":
        runtime = _tuned_for_cpu(runtime, config, kernels)
    rows, attention = config.microbatch_rows(runtime.platform, shape.batch_shards, runtime.kernels), "the model's own"
    if calls := {call for each in (model, *other_models) for call in _attention_calls(each, config, rows, runtime)}:
        runtime, attention = choose_attention(runtime, calls)
    runtime, experts = choose_experts(runtime, [model, *other_models])
    choices = [shape.describe(), config.precision, f"microbatch {rows}", "rematerialized" * remat]
    choices += ["" if runtime.kernels else f"attention {attention}", experts and f"experts {experts}"]
    choices += [describe_arithmetic(runtime)] if runtime.platform == "cpu" else []
    log(", ".join(filter(None, [describe_devices(runtime), *choices])))
    return runtime


def _tuned_for_cpu(runtime: Runtime, config: TrainerConfig, kernels: bool | None) -> Runtime:
    model = config.model
    if config.is_post_training:
        return_large_buffers()
        runtime = dataclasses.replace(runtime, lean=isinstance(model, TransformerConfig))
    if isinstance(model, TransformerConfig):
        return with_kernels(runtime, model, kernels, config.vocab_size * model.hidden_dim)
    head = jax.eval_shape(lambda weights: weights.output_head, model_shapes(model, config.vocab_size, Runtime()))
    return with_kernels(runtime, model, kernels, 0 if head is None else head.size)


def _memory(config: TrainerConfig, hardware: Hardware, choice: Parallelism) -> int:
    if isinstance(config.model, TransformerConfig):
        return estimate_memory(config, hardware, choice).total
    weights, shards = model_shapes(config.model, config.vocab_size, Runtime()), choice.mesh.shards("width")
    return _CUSTOM_BYTES_PER_PARAMETER * sum(
        weight.size // (shards if any(size % shards == 0 for size in weight.shape) else 1)
        for weight in jax.tree.leaves(weights)
    )


def _attention_calls(model: ModelConfig, config: TrainerConfig, rows: int, runtime: Runtime) -> set[AttentionCall]:
    if isinstance(model, TransformerConfig):
        windows = {kind.sliding_window for kind in model.architecture.attention}
        return {AttentionCall(config.seq_len, *head_sizes(model), runtime.dtype, window) for window in windows}
    return attention_calls(model, config.vocab_size, (rows, config.seq_len), runtime.dtype)


def describe_devices(runtime: Runtime) -> str:
    return f"{runtime.mesh.size} x {runtime.mesh.devices.flat[0].device_kind}"


def peak_flops(runtime: Runtime) -> float:
    """What MFU is a share of: the maker's bf16 figure for a known chip, or else a matrix product timed now."""
    if chip := chip_of_kind(runtime.mesh.devices.flat[0].device_kind):
        return chip.peak_flops * runtime.mesh.size
    if runtime.platform == "cpu":
        return time_matrix_product(1024, jnp.float32) * jax.process_count()
    return time_matrix_product(8192, jnp.bfloat16) * runtime.mesh.size


def time_matrix_product(size: int, dtype: Any) -> float:
    """The best FLOP/s of some square products on one device."""
    matrix = jax.jit(lambda: jnp.sin(jnp.arange(size * size)).reshape(size, size).astype(dtype))()
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
