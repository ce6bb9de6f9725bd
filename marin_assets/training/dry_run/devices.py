"""Devices that exist only for the compiler."""

import importlib.util
import os
import sys
from typing import Any

from marin_assets.accelerators import Hardware, TpuSlice
from marin_assets.errors import MarinError

# Pallas reads a GPU's generation off its name, and knows only some names. These stand for their generations.
_KINDS = {
    70: "Tesla V100",
    75: "Tesla T4",
    80: "NVIDIA A100",
    86: "NVIDIA A10",
    89: "NVIDIA L4",
    90: "NVIDIA H100",
    100: "NVIDIA B200",
    120: "NVIDIA RTX PRO 6000",
}
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The shared memory that a block of threads may ask for, by compute capability."""
_GPU = """
platform_name: "CUDA"
device_description_str: "{kind}"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: "{kind}"
  device_memory_size: {memory}
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared_per_core}
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.10.0"
}}
"""
"""The speeds are an H100's for every kind. They sway the order of operations, and not what compiles."""


def start_jax_without_devices() -> None:
    """No accelerator of this machine is opened, and the TPU library asks no metadata server where it is."""
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_LOG_DIR="disabled",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import jax

    # Not by the environment, which JAX has read already if the experiment imports it.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)


def absent_gpus(hardware: Hardware) -> list[Any]:
    _require("jax_cuda13_plugin", "GPU", "compile")
    from jax.experimental import topologies

    assert hardware.chip is not None
    capability = hardware.chip.capability
    description = _GPU.format(
        kind=_KINDS[capability],
        memory=hardware.chip.memory,
        major=capability // 10,
        minor=capability % 10,
        features="feature_extension: ACCELERATED_FEATURES" if capability >= 90 else "",
        shared=_SHARED_KIB[capability] << 10,
        shared_per_core=_SHARED_KIB[capability] + 1 << 10,
    )
    topology = f"1x{hardware.devices // hardware.neighbours}x{hardware.neighbours}"
    return list(topologies.get_topology_desc("gpus", "cuda", target_config=description, topology=topology).devices)


def absent_tpus(tpu: TpuSlice, slices: int) -> list[Any]:
    _require("libtpu", "TPU", "tpu")
    from jax.experimental import topologies

    name = f"{tpu.family.replace('v5litepod', 'v5e')}:{tpu.topology}"
    hosts = {"chips_per_host_bounds": (*map(int, tpu.topology.split("x")), 1)[:3]} if tpu.hosts == 1 else {}
    cores = {"chip_config_name": "megacore"} if tpu.chip.cores == 2 else {}
    return list(topologies.get_topology_desc(name, "tpu", num_slices=slices, **hosts, **cores).devices)


def _require(module: str, platform: str, extra: str) -> None:
    if sys.platform != "linux":
        raise MarinError(f"the {platform} compiler runs only on Linux")
    if importlib.util.find_spec(module) is None:
        raise MarinError(
            f"the {platform} compiler comes with the `{extra}` extra. "
            f"In a checkout, run `make install-{extra}`; otherwise add it where you install marin-assets."
        )
