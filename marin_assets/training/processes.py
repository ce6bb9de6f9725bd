"""Agreement among the processes of one run. Every process must make the same calls, in the same order."""

import itertools

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

_FLAGS = "marin-assets/flags"
_BARRIER_MILLISECONDS = 7 * 24 * 3600 * 1000
"""It is for the watchdog to say when another process has taken too long."""
_rounds = itertools.count()


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def in_any_process(*flags: bool) -> list[bool]:
    if jax.process_count() == 1 or not flags:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def in_any_host(*flags: bool) -> list[bool]:
    """`in_any_process` through JAX's coordination service, so that it need not wait its turn behind a queued step."""
    client = distributed.global_state.client  # JAX has no public name for it. Orbax takes it from here too.
    if jax.process_count() == 1 or client is None:
        return in_any_process(*flags)
    number = next(_rounds)
    folder = f"{_FLAGS}/{number}/"
    for index in (index for index, flag in enumerate(flags) if flag):
        client.key_value_set(f"{folder}{index}", str(index), allow_overwrite=True)
    client.wait_at_barrier(_FLAGS, _BARRIER_MILLISECONDS)
    raised = {int(index) for _, index in client.key_value_dir_get(folder)}
    if jax.process_index() == 0 and number:
        client.key_value_delete(f"{_FLAGS}/{number - 1}/")  # Whoever has reached this barrier has read those.
    return [index in raised for index in range(len(flags))]
