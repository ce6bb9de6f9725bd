"""Starting JAX on exactly the devices that were asked for. A missing one is an error: there is no fallback."""

import contextlib
import ctypes
import glob
import os
import platform
import sys
from collections.abc import Sequence
from typing import Any

from marin_assets.accelerators import GPU_MEMORY_SHARE, Chip, Hardware, chip_of_kind, usable_memory
from marin_assets.errors import MarinError
from marin_assets.redaction import redacted_start

_COMPILE_CACHE_BYTES = 2 << 30
_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8


def start_jax(kind: str, address: str, processes: int, index: int, own_gpus: list[int] | None) -> None:
    """This must be the first use of JAX. Several processes meet at `address`, where the first one listens."""
    if kind == "cpu":
        keep_freed_memory()
        if processes > 1:
            _wake_without_preempting()
    if kind == "gpu" and "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would take 75%. It refuses both names.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    import jax

    jax.config.update("jax_platforms", _JAX_PLATFORMS[kind])
    cache_compilations()
    if processes > 1:
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM away from the trainer.
        options: dict[str, Any] = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, processes, index, local_device_ids=own_gpus, **options)


def _wake_without_preempting() -> None:
    """Gloo's thread, woken by a message, spins until it gets a lock. It must not take the core of the lock's holder.

    Threads that start after this inherit the policy. Some sandboxes refuse it, which costs only speed.
    """
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def find_devices(kind: str, variant: str, chip: Chip | None, count: int) -> list[Any]:
    """All CPU devices, or `count` accelerators. `variant` is the user's name for `chip`."""
    import jax

    try:
        devices = jax.devices(kind)
    except RuntimeError as error:
        cause = redacted_start(str(error), 200).partition("\n")[0]
        raise MarinError(
            f"it asks for a {kind.upper()}, and JAX finds none ({cause}). Is the `{kind}` extra installed?"
        ) from error
    if kind == "cpu":
        return devices
    if len(devices) < count or (chip and not chip.is_kind(devices[0].device_kind)):
        found = f"{len(devices)} x {devices[0].device_kind}"
        raise MarinError(f"it asks for {count} x {variant} {kind.upper()}, and there are {found}")
    return devices[:count]


def first_device() -> Any:
    """For work outside of a step. With a GPU compiler installed and no GPU, JAX would print a traceback first."""
    import jax

    if not glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/dxg"):
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    return jax.local_devices()[0]


def describe_hardware(devices: Sequence[Any], slices: int) -> Hardware:
    """A known chip counts with the memory that `plan` counts on, unless JAX has another amount of it."""
    import jax

    kind, chip = devices[0].platform, chip_of_kind(devices[0].device_kind)
    on_host = sum(device.process_index == devices[0].process_index for device in devices)
    if kind == "cpu":
        return Hardware(kind, len(devices), len(devices) // slices, slices)
    planned, found = usable_memory(kind, chip), (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    # In whole GiB, so that hosts whose drivers differ by a few bytes still choose alike.
    memory = planned if not found or (planned and 0.97 < found / planned < 1.1) else found >> 30 << 30
    return Hardware(kind, len(devices), len(devices) // slices if kind == "tpu" else on_host, slices, chip, memory)


def stop_jax() -> None:
    """Every process waits here for the others."""
    import jax

    jax.distributed.shutdown()


def keep_freed_memory() -> None:
    """Stop glibc from handing a step's buffers back to the kernel, only to fault them in again for the next step.

    This affects the whole process, and must come before JAX starts its threads.
    """
    _set_malloc_options({_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0, _ARENA_MAX: 1})


def return_large_buffers() -> None:
    """Undo `keep_freed_memory` for buffers over 32 MiB, where a step takes seconds and its buffers a gigabyte.

    glibc cannot fit an aligned buffer into the hole that one of the same size has left, so it would keep several.
    """
    _set_malloc_options({_MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 1 << 16})


def _set_malloc_options(options: dict[int, int]) -> None:
    for option, value in options.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(option, value)


def cache_folder(name: str) -> str:
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "marin-assets", name)
    os.makedirs(folder, exist_ok=True)
    return folder


def cache_compilations() -> None:
    """So that a resumed run reuses its compiled step. The user's own JAX settings win."""
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder = cache_folder("jax")
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", folder)
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", _COMPILE_CACHE_BYTES)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
