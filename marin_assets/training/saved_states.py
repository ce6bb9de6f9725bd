"""Resumable training state: which saves are kept, and which one a run goes on from.

The formats are in `orbax_states` and `bucket_states`. In either, a state's folder also holds:

    <process>.sha256    the checksums of the files
    history.gz          the metrics up to its step, so that a damaged `metrics.jsonl` costs no training
    kept                an empty mark on a state that no later attempt may delete, whatever its `keep_checkpoint_every`

States of release 0.1 have none of these. They count as intact if they can be read.
"""

import contextlib
import math
import posixpath
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

from marin_assets import storage
from marin_assets.errors import Interrupted
from marin_assets.training.bucket_states import HOST_BYTES, BucketStates, holds_bucket_states
from marin_assets.training.metrics import METRICS_FILE, History, read_history
from marin_assets.training.orbax_states import OrbaxStates, open_orbax_states
from marin_assets.training.processes import in_any_process, wait_for_all
from marin_assets.training.state_checksums import SUFFIX, find_damage
from marin_assets.training.state_names import HISTORY_FILE, KEPT_FILE, STATE_FOLDER, describe_missing_states
from marin_assets.training.step import TrainState

_NEWEST_WHILE_TRAINING = 2


@dataclass(frozen=True)
class Keeping:
    """The steps whose states are saved and kept for good."""

    every: int | None = None
    branch_step: int = 0

    def __contains__(self, step: int) -> bool:
        return step == self.branch_step or bool(self.every and step > self.branch_step and step % self.every == 0)


class _Damaged(Exception):
    """Why a state cannot be used. Every process raises it, or none does."""


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-").replace(".", "-"): leaf for path, leaf in leaves}


def _is_machine_trouble(error: BaseException | None) -> bool:
    """Whether a read failed for lack of memory, permission or network, which says nothing against the state."""
    if error is None or isinstance(error, FileNotFoundError):
        return False
    is_trouble = isinstance(error, OSError | MemoryError | jax.errors.JaxRuntimeError)
    # TensorStore raises ValueError for everything, and starts it with a status code.
    has_code = str(error).startswith(("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "UNAVAILABLE"))
    return is_trouble or has_code or _is_machine_trouble(error.__cause__)


class SavedStates:
    """Every process must make the same calls."""

    def __init__(
        self,
        folder: str,
        states: OrbaxStates | BucketStates,
        writer: ThreadPoolExecutor,
        shapes_at: Callable[[int], TrainState],
        keeping: Keeping,
        log: Callable[[str], None],
    ) -> None:
        self._folder, self._states, self._writer, self._shapes_at = folder, states, writer, shapes_at
        self._keeping, self._log = keeping, log
        self._writing: Future[None] | None = None
        self._files = {step: self._files_of(step) for step in states.steps()}
        self._steps, self._kept = list(self._files), set[int]()
        wait_for_all("list the saved states")

    @property
    def latest_step(self) -> int | None:
        return self._steps[-1] if self._steps else None

    def resume(self) -> tuple[TrainState, History] | None:
        """The newest state that is intact, with its metrics. Those after it are deleted."""
        resumed, newest, kept = None, self.latest_step, self._kept_by_earlier_attempts()
        while self._steps and resumed is None:
            try:
                resumed = self._load(self._steps[-1])
            except _Damaged as damage:
                self._discard(self._steps[-1], damage)
        if self.latest_step != newest:
            self._log(f"going on from the state of step {self.latest_step}" if resumed else "training from the start")
        self._kept = {step for step in self._steps if step in kept or step in self._keeping}
        for step in self._kept if jax.process_index() == 0 else ():
            storage.write_bytes(storage.join(self._states.path(step), KEPT_FILE), b"")
        every, after = self._keeping.every, self._keeping.branch_step
        if missing := describe_missing_states(every, after, self.latest_step or 0, self._steps):
            self._log(f"warning: {missing}")
        return resumed

    def save(self, step: int, state: TrainState, history: History, *, is_last: bool = False) -> None:
        """Returns once the arrays are copied. They are written, and hashed, while training goes on."""
        self._settle()
        replaced = self._expendable(_NEWEST_WHILE_TRAINING)
        self._steps = [*(each for each in self._steps if each not in replaced), step]
        if step in self._keeping:
            self._kept.add(step)
        replaced_now = self._expendable(_NEWEST_WHILE_TRAINING)
        finish = self._states.start_save(step, _by_name(state), is_temporary=not is_last and step not in self._kept)

        def write() -> None:
            if jax.process_index() > 0:
                finish({})
                return
            self._remove(replaced)
            finish({HISTORY_FILE: history.pack(), **({KEPT_FILE: b""} if step in self._kept else {})})
            # If another process is still writing, the next save deletes them.
            if replaced_now and self._states.is_whole(step):
                self._remove(replaced_now)

        self._writing = self._writer.submit(write)

    def close(self, *, is_finished: bool) -> None:
        """Wait for the last save. A finished run needs no state to fall back on, and must hold no damaged one."""
        self._settle()
        self._remove(self._expendable(1 if is_finished else _NEWEST_WHILE_TRAINING))
        for step in sorted(self._kept - {self.latest_step}) if is_finished else ():
            self._files[step] = self._files_of(step)
            try:
                self._check(step) if self._has_checksums(step) else self._restore_unchecked(step)
            except _Damaged as damage:
                self._discard(step, damage)

    def _settle(self) -> None:
        if self._writing is not None:
            self._writing.result()
        wait_for_all("finish a save")

    def _expendable(self, newest: int) -> list[int]:
        return [step for step in self._steps[:-newest] if step not in self._kept]

    def _kept_by_earlier_attempts(self) -> set[int]:
        marked = {step for step in self._steps if KEPT_FILE in self._files[step]}
        # Release 0.1 left no marks, but it deleted every state before its newest unless that was to be kept.
        older = [] if any(map(self._has_checksums, self._steps)) else self._steps[:-1]
        return marked | {step for step in self._steps if older and step % math.gcd(*older) == 0}

    def _files_of(self, step: int) -> set[str]:
        """Without hidden ones, which a file browser may have left."""
        names = storage.list_files(self._states.path(step))
        return {name for name in names if not posixpath.basename(name).startswith(".")}

    def _has_checksums(self, step: int) -> bool:
        return any(name == HISTORY_FILE or name.endswith(SUFFIX) for name in self._files[step])

    def _load(self, step: int) -> tuple[TrainState, History]:
        if self._has_checksums(step):
            self._check(step)
            packed = storage.read_bytes(storage.join(self._states.path(step), HISTORY_FILE))
            return self._restore(step), History.unpack(packed)
        if (history := read_history(self._folder, step)) is None:
            raise _Damaged(f"{METRICS_FILE} lacks lines up to that step")
        return self._restore_unchecked(step), history

    def _check(self, step: int) -> None:
        if damage := find_damage(self._states.path(step), self._files[step], unlisted_files={KEPT_FILE}):
            raise _Damaged(damage)
        if not self._states.is_whole(step):
            raise _Damaged("a part of it is missing")

    def _restore(self, step: int) -> TrainState:
        wanted = _by_name(shapes := self._shapes_at(step))
        restored = self._states.restore(step, wanted)
        return jax.tree.unflatten(jax.tree.structure(shapes), [restored[name] for name in wanted])

    def _restore_unchecked(self, step: int) -> TrainState:
        if not self._states.is_whole(step):
            raise _Damaged("a part of it is missing")
        state = None
        try:
            state = self._restore(step)
        except Exception as error:  # Orbax raises a plain Exception for an array that it cannot read.
            if _is_machine_trouble(error):
                raise
        if in_any_process(state is None)[0] or state is None or int(state.step) != step:
            raise _Damaged("its arrays cannot be read")
        return state

    def _discard(self, step: int, damage: _Damaged) -> None:
        self._log(f"warning: the saved state of step {step} is damaged or incomplete ({damage}), so it is dropped")
        self._steps.remove(step)
        wait_for_all("read a damaged state")
        self._remove([step])
        wait_for_all("delete a damaged state")

    def _remove(self, steps: list[int]) -> None:
        for step in steps if jax.process_index() == 0 else ():
            self._states.remove(step)


def _is_too_large_for_orbax(path: str, shapes_at: Callable[[int], TrainState]) -> bool:
    """Only the bucket's format is saved in bounded memory. A run that began in Orbax's keeps to that."""
    if any(name.isdecimal() for name in storage.children(path)):
        return False
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes_at(0))) > HOST_BYTES


@contextlib.contextmanager
def open_states(
    folder: str, shapes_at: Callable[[int], TrainState], keeping: Keeping, log: Callable[[str], None]
) -> Iterator[SavedStates]:
    """The states of the run in `folder`, which is finished if the block ends without an exception."""
    path = storage.join(folder, STATE_FOLDER)
    # A run that was copied from a bucket to a disk goes on in the bucket's format.
    is_bucket = not storage.is_local(path) or holds_bucket_states(path) or _is_too_large_for_orbax(path, shapes_at)
    with contextlib.ExitStack() as stack:
        stored = BucketStates(path) if is_bucket else stack.enter_context(open_orbax_states(path))
        states = SavedStates(folder, stored, stack.enter_context(ThreadPoolExecutor(1)), shapes_at, keeping, log)
        try:
            yield states
        except Interrupted:  # After any other error, the processes may not all get here.
            states.close(is_finished=False)
            raise
        states.close(is_finished=True)
