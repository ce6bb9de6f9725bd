"""Resumable training state: Orbax on a disk, `bucket_states` at a URL. A save that was cut short is never seen."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp

from marin_assets import storage
from marin_assets.training.bucket_states import BucketStates, holds_bucket_states
from marin_assets.training.step import TrainState


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-").replace(".", "-"): leaf for path, leaf in leaves}


class _OrbaxStates:
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, arrays: dict[str, Any]) -> None:
        self._manager.save(step, args=ocp.args.StandardSave(arrays))

    def restore(self, step: int, wanted: dict[str, Any]) -> dict[str, Any]:
        return self._manager.restore(step, args=ocp.args.StandardRestore(wanted))


class SavedStates:
    def __init__(self, states: _OrbaxStates | BucketStates) -> None:
        self._states = states

    @property
    def latest_step(self) -> int | None:
        return self._states.latest_step()

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the arrays are copied. They are written while training goes on."""
        self._states.save(step, _by_name(state))

    def restore(self, shapes: TrainState) -> TrainState:
        wanted = _by_name(shapes)
        restored = self._states.restore(self.latest_step or 0, wanted)
        return jax.tree.unflatten(jax.tree.structure(shapes), [restored[name] for name in wanted])


@contextlib.contextmanager
def open_states(folder: str, keep_every: int | None) -> Iterator[SavedStates]:
    """Keeps the newest state and that of every `keep_every`th step. Waits for a save in flight on the way out."""
    # A run that was copied from a bucket to a disk goes on in the bucket's format.
    if not storage.is_local(folder) or holds_bucket_states(folder):
        with BucketStates(folder, keep_every) as states:
            yield SavedStates(states)
        return
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, keep_period=keep_every, cleanup_tmp_directories=True, save_root_metadata=False
    )
    with _plain_path(folder) as path, ocp.CheckpointManager(path, options=options) as manager:
        yield SavedStates(_OrbaxStates(manager))


@contextlib.contextmanager
def _plain_path(folder: str) -> Iterator[str]:
    """Orbax reads its folder's path as a glob. With a bracket in it, a save succeeds and cannot be restored."""
    folder = storage.absolute(folder)
    if glob.escape(folder) == folder:
        yield folder
        return
    storage.make_folder(folder)
    with tempfile.TemporaryDirectory() as parent:
        os.symlink(folder, link := os.path.join(parent, "state"))
        yield link
