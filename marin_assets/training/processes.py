"""Agreement among the processes of one run. Every process must make the same calls, in the same order."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def in_any_process(*flags: bool) -> list[bool]:
    if jax.process_count() == 1 or not flags:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()
