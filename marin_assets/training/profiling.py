"""JAX profiles of chosen steps, in `profile/`. Steps that follow each other share one."""

import tempfile
from collections.abc import Collection

import jax

from marin_assets import storage
from marin_assets.training.state_names import profile_folder


class Profiler:
    def __init__(self, folder: str, steps: Collection[int]) -> None:
        self._folder, self._steps = folder, frozenset(steps)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._first = self._last = 0

    def before(self, step: int) -> None:
        if step in self._steps and self._scratch is None:
            self._scratch, self._first = tempfile.TemporaryDirectory(), step
            jax.profiler.start_trace(self._scratch.name)
        self._last = step

    def has(self, step: int) -> bool:
        return step in self._steps

    def close(self) -> None:
        """The profiler cannot write to every store, so it writes to this machine first."""
        if (scratch := self._scratch) is None:
            return
        self._scratch = None
        with scratch:
            jax.profiler.stop_trace()
            target = storage.join(
                self._folder, profile_folder(self._first, self._last), f"process-{jax.process_index()}"
            )
            storage.remove(target)
            storage.copy_files(scratch.name, target, storage.list_files(scratch.name))
