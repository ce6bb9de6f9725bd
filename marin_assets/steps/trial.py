"""The step that `marin-assets cluster check` runs. It reports what a worker finds, and is deleted afterwards."""

import contextlib
import importlib
import socket
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Job, Recipe
from marin_assets.artifacts.store.lease import open_lease
from marin_assets.errors import MarinError

_LIBRARIES = ("equinox", "optax", "tokenizers", "pyarrow")


@dataclass(frozen=True, kw_only=True)
class Trial(Recipe):
    kind = "step"
    is_distributed = True

    lock: str
    """That of its own artifact, which the coordinator holds."""

    def describe(self) -> str:
        return "A trial of the cluster."

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.steps.devices import claim_devices, release_devices

        devices = claim_devices(job)
        for library in _LIBRARIES:
            importlib.import_module(library)
        _check_sum(job.rank.count)
        with contextlib.ExitStack() as stack:
            stack.callback((lease := open_lease(self.lock)).release)
            if lease.try_acquire():
                raise MarinError("a worker could take the lease that its coordinator holds. The store cannot lock.")
        if job.rank.index == 0:
            storage.write_bytes(storage.join(job.output, "host.txt"), socket.gethostname().encode())
        release_devices(job)
        return {"devices": f"{len(devices)} x {devices[0].device_kind}"}


def _check_sum(processes: int) -> None:
    """It takes the compiler, a device in each process, and the network between them."""
    import jax.numpy as jnp
    from jax.experimental.multihost_utils import process_allgather

    total = process_allgather(jnp.ones((8, 8)) @ jnp.ones((8, 8)), tiled=True).sum()
    if total != 512 * processes:
        raise MarinError(f"its devices computed {total} where {512 * processes} is right")
