"""Resumable training state, saved by Orbax. A save that was cut short is never seen."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp

from marin_assets import storage
from marin_assets.lm.step import TrainState


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-").replace(".", "-"): leaf for path, leaf in leaves}


class Checkpoints:
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the arrays are copied. They are written while training goes on."""
        self._manager.save(step, args=ocp.args.StandardSave(_by_name(state)))

    def restore(self, shapes: TrainState) -> TrainState:
        wanted = _by_name(shapes)
        restored = self._manager.restore(self.latest_step, args=ocp.args.StandardRestore(wanted))
        return jax.tree.unflatten(jax.tree.structure(shapes), [restored[name] for name in wanted])


@contextlib.contextmanager
def open_checkpoints(folder: str, keep_every: int | None) -> Iterator[Checkpoints]:
    """Keeps the newest state and that of every `keep_every`th step. Waits for a save in flight on the way out."""
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, keep_period=keep_every, cleanup_tmp_directories=True, save_root_metadata=False
    )
    with _plain_path(folder) as path, ocp.CheckpointManager(path, options=options) as manager:
        yield Checkpoints(manager)


@contextlib.contextmanager
def _plain_path(folder: str) -> Iterator[str]:
    """Orbax reads its folder's path as a glob. With a bracket in it, a save succeeds and cannot be restored."""
    folder = storage.absolute(folder)
    if not storage.is_local(folder) or glob.escape(folder) == folder:
        yield folder
        return
    storage.make_folder(folder)
    with tempfile.TemporaryDirectory() as parent:
        os.symlink(folder, link := os.path.join(parent, "state"))
        yield link
