"""XLA's options for a training step, after MaxText's recipes for each chip. They hide communication behind products."""

import contextlib
import functools
import os
from typing import Any

import jax

from marin_assets.accelerators import TPUS
from marin_assets.lm.sharding import Runtime

_PIPELINED = ("all_gather", "reduce_scatter", "all_reduce")
_GPU = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_highest_priority_async_stream": True,
    "xla_gpu_all_reduce_combine_threshold_bytes": 1 << 30,
    "xla_gpu_all_gather_combine_threshold_bytes": 1 << 27,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 1 << 27,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    # A layer's collectives move into the turn of the loop before or after it. JAX 0.10 and 0.12 name this otherwise.
    **{f"xla_gpu_enable_pipelined_{kind}": True for kind in _PIPELINED},
    **{f"xla_gpu_pipeline_{kind}": "COLLECTIVE_PIPELINING_MODE_ON" for kind in _PIPELINED},
    # With this model of how long operations take, the moved collectives are scheduled beside no product at all.
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
    # Hosts that share out the timing of kernels wait for each other, and one with the step in its cache never comes.
    "xla_gpu_shard_autotuning": False,
}
_ASYNCHRONOUS_GATHERS = {"xla_enable_async_all_gather": "true", "xla_tpu_overlap_compute_collective_tc": "true"}
_FUSED_GATHERS = _ASYNCHRONOUS_GATHERS | {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
_ACROSS_SLICES = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_TPU: dict[Any, dict[str, str]] = {
    TPUS["v4"]: {"xla_enable_async_all_gather": "true"},
    TPUS["v5litepod"]: _FUSED_GATHERS | _ACROSS_SLICES,
    TPUS["v5p"]: _ASYNCHRONOUS_GATHERS | _ACROSS_SLICES | {"xla_tpu_enable_async_collective_fusion": "false"},
    TPUS["v6e"]: _FUSED_GATHERS | _ACROSS_SLICES | {"xla_tpu_scoped_vmem_limit_kib": "98304"},
}


def compile_step(lowered: jax.stages.Lowered, runtime: Runtime) -> jax.stages.Compiled:
    """With the chip's options, unless the step compiles only without them."""
    if options := step_options(runtime):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return runtime.compile(lowered, options)
    return runtime.compile(lowered)


@functools.cache
def step_options(runtime: Runtime) -> dict[str, Any]:
    """Those that this version of the compiler knows, and that the user's own flags do not set."""
    if runtime.hardware is None or runtime.platform == "cpu" or runtime.interprets:
        return {}
    options: dict[str, Any] = _GPU if runtime.platform == "gpu" else _TPU.get(runtime.hardware.chip, {})
    flags = f"{os.environ.get('XLA_FLAGS', '')} {os.environ.get('LIBTPU_INIT_ARGS', '')}".split()
    given = {_subject(flag.lstrip("-").partition("=")[0]) for flag in flags}
    nothing = runtime.lower(jax.jit(lambda x: x), jax.ShapeDtypeStruct((), "int32", sharding=runtime.sharding()))

    def is_known(name: str) -> bool:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return bool(runtime.compile(nothing, {name: options[name]}))
        return False

    return {name: value for name, value in options.items() if _subject(name) not in given and is_known(name)}


def _subject(flag: str) -> str:
    return flag.replace("enable_pipelined", "pipeline")
