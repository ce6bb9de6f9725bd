"""Starting JAX on exactly the devices that a step asked for. A missing one is an error: there is no fallback."""

import os
from typing import Any

from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import requested_devices
from marin_assets.errors import MarinError
from marin_assets.lm.allocator import keep_freed_memory

_COMPILE_CACHE_BYTES = 2 << 30
_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def claim_devices(job: Job) -> list[Any]:
    """This must be the worker's first use of JAX."""
    resources, rank = job.resources, job.rank
    if resources.platform == "cpu":
        keep_freed_memory()
    import jax

    jax.config.update("jax_platforms", _JAX_PLATFORMS[resources.platform])
    _cache_compilations()
    own_gpus = list(range(rank.on_machine * resources.count, (rank.on_machine + 1) * resources.count))
    if rank.count > 1:
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM away from the trainer.
        jax.distributed.initialize(
            rank.address,
            rank.count,
            rank.index,
            local_device_ids=own_gpus if resources.platform == "gpu" else None,
            cluster_detection_method="deactivate",
            coordinator_bind_address=rank.address,
        )
    name = resources.platform.upper()
    try:
        devices = jax.devices(resources.platform)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:200]
        raise MarinError(
            f"it asks for a {name}, and JAX finds none ({cause}). Is the `{resources.platform}` extra installed?"
        ) from error
    if resources.platform == "cpu":
        return devices
    chip, count = requested_devices(resources)
    if len(devices) < count or (chip and not chip.is_kind(devices[0].device_kind)):
        found = f"{len(devices)} x {devices[0].device_kind}"
        raise MarinError(f"it asks for {count} x {resources.variant} {name}, and there are {found}")
    return devices[:count]


def release_devices(job: Job) -> None:
    """Every process waits here, so all their files are written before any is hashed."""
    if job.rank.count > 1:
        import jax

        jax.distributed.shutdown()


def _cache_compilations() -> None:
    """So that a resumed run reuses its compiled step. The user's own JAX settings win."""
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.join(home, "marin-assets", "jax")
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_compilation_cache_max_size", _COMPILE_CACHE_BYTES)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
