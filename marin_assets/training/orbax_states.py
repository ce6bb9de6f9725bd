"""Training state on a disk: `<step>/` is a checkpoint as Orbax's `CheckpointManager` lays it out, with our checksums.

It is written under another name, and gets its own only once the checksums are in it.

Orbax shares the writing among replicas. But it copies a process's whole share to the host first: `save_concurrent_gb`
bounds only the writing, and `save_device_host_concurrent_gb` never divides an array. So a large state goes elsewhere.
"""

import contextlib
import glob
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from marin_assets import storage
from marin_assets.training.state_checksums import write_checksums

_ITEM = "default"
_PARTIAL = ".partial"
_RESTORE_GB = 16


class OrbaxStates:
    def __init__(self, folder: str, checkpointer: Any) -> None:
        self._folder, self._checkpointer = folder, checkpointer

    def steps(self) -> list[int]:
        return sorted(int(name) for name in storage.children(self._folder) if name.isdecimal())

    def path(self, step: int) -> str:
        return storage.join(self._folder, str(step))

    def is_whole(self, step: int) -> bool:
        """A save that was cut short never gets its name."""
        return storage.exists(self.path(step))

    def remove(self, step: int) -> None:
        if storage.exists(self.path(step)):
            storage.move(self.path(step), self.path(step) + _PARTIAL)
            storage.remove(self.path(step) + _PARTIAL)

    def start_save(
        self, step: int, arrays: dict[str, jax.Array], is_temporary: bool = False
    ) -> Callable[[Mapping[str, bytes]], None]:
        """Copies the arrays. The result finishes the save, with some more files, and may run on another thread."""
        partial = self.path(step) + _PARTIAL
        self._checkpointer.save(partial, args=ocp.args.Composite(**{_ITEM: ocp.args.StandardSave(arrays)}))

        def finish(more_files: Mapping[str, bytes]) -> None:
            self._checkpointer.wait_until_finished()
            if jax.process_index() == 0:
                for name, content in more_files.items():
                    storage.write_bytes(storage.join(partial, name), content)
                names, sha256 = storage.list_files(partial), storage.sha256 if is_temporary else storage.hash_once
                write_checksums(partial, {name: sha256(storage.join(partial, name)) for name in names})
                storage.move(partial, self.path(step))

        return finish

    def restore(self, step: int, wanted: dict[str, Any]) -> dict[str, jax.Array]:
        """Through the handler, as a checkpointer would wait for a process that has failed to read its part."""
        with contextlib.closing(ocp.StandardCheckpointHandler(restore_concurrent_gb=_RESTORE_GB)) as handler:
            return handler.restore(Path(self.path(step), _ITEM), args=ocp.args.StandardRestore(wanted))


@contextlib.contextmanager
def open_orbax_states(folder: str) -> Iterator[OrbaxStates]:
    storage.make_folder(folder)
    for name in storage.children(folder) if jax.process_index() == 0 else ():
        if name.endswith(_PARTIAL) or ".orbax-checkpoint-tmp" in name:
            storage.remove(storage.join(folder, name))
    with _plain_path(folder) as path, ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        yield OrbaxStates(path, checkpointer)


@contextlib.contextmanager
def _plain_path(folder: str) -> Iterator[str]:
    """Orbax reads its folder's path as a glob. With a bracket in it, a save succeeds and cannot be restored."""
    folder = storage.absolute(folder)
    if glob.escape(folder) == folder:
        yield folder
        return
    with tempfile.TemporaryDirectory() as parent:
        os.symlink(folder, link := os.path.join(parent, "state"))
        yield link
