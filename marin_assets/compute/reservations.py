"""Sharing out one machine's cores, memory and accelerators among all runs on it, first come, first served.

Each step that waits or works has a file in a shared folder, and keeps a lock on it, which the kernel releases when its
process dies. A step starts once it fits beside all whose files were there when it came, whether they work or wait. So
nobody is starved, and no two steps wait for each other.
"""

import contextlib
import dataclasses
import fcntl
import json
import math
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from marin_assets.compute.gpus import may_be_same
from marin_assets.errors import shorten_list

FOLDER_VARIABLE = "MARIN_RESERVATIONS"
_DEFAULT_FOLDER = "/tmp/marin-assets-reservations"
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.claim")
_NESTED = ".nested"
_MAX_FILE_BYTES = 1 << 16
_FOLDER_LOCK_SECONDS = 2
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What a step's file says. Other releases read it too, so fields may only be added."""

    step: str
    process: int
    cores: float
    affinity: list[int]
    """The cores that its process may run on."""
    memory: float
    accelerators: list[str]
    """Those that it holds or, while it waits, all that it could take."""
    is_waiting: bool = True

    @classmethod
    def parse(cls, line: bytes) -> "Claim | None":
        """None for whatever is not a claim."""
        try:
            stored = json.loads(line)
            claim = cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})
            is_sound = (
                str.isprintable(claim.step)
                and all(math.isfinite(amount) and amount >= 0 for amount in (claim.cores, claim.memory))
                and all(isinstance(number, int) for number in [claim.process, *claim.affinity])
                and all(isinstance(name, str) for name in claim.accelerators)
            )
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return None
        return claim if is_sound else None


class Reservation:
    """One step's place in the queue, and then its share of the machine."""

    def __init__(self, claim: Claim, count: int, cores: float, memory: float, warn: Callable[[str], None]) -> None:
        """It takes `count` of the claim's accelerators. `cores` and `memory` are what there is in all."""
        self._wanted, self._count, self._cores, self._memory, self._warn = claim, count, cores, memory, warn
        self._claim = claim
        self._file: BinaryIO | None = None
        self._ahead: list[str] = []
        self.obstacle = ""
        """What it waits for and who has that, as of the last try."""

    @property
    def accelerators(self) -> tuple[str, ...]:
        return () if self._claim.is_waiting else tuple(self._claim.accelerators)

    @property
    def variables(self) -> dict[str, str]:
        """Runs that the step itself starts queue in a folder of their own, or they would wait for the step."""
        return {FOLDER_VARIABLE: self._file.name + _NESTED} if self._file else {}

    def try_acquire(self) -> bool:
        """The first try joins the queue."""
        if self._claim.is_waiting and self._file is None:
            self._join()
        elif self._claim.is_waiting and self._take_turn():
            with contextlib.suppress(OSError):  # Others then take it to want more than it does, which is safe.
                self._publish()
        return not self._claim.is_waiting

    def release(self) -> None:
        """Give up the share, or the place in the queue. It can be acquired again."""
        file, self._file, self._claim, self._ahead = self._file, None, self._wanted, []
        if file:
            _remove(file.name)
            file.close()

    def _join(self) -> None:
        shared = os.path.abspath(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)
        try:
            self._join_in(shared)
        except OSError as error:
            self._warn(
                f"the folder {shared} cannot be used ({error.strerror}), so this step may compete with other runs "
                f"for the machine. Set {FOLDER_VARIABLE} to a folder that can."
            )
            try:
                # The steps of one run must still get different GPUs.
                self._join_in(os.path.join(tempfile.gettempdir(), f"marin-assets-reservations-{os.getuid()}"))
            except OSError:
                self._take_turn()

    def _join_in(self, folder: str) -> None:
        try:
            _make_folder(folder)
            with _locked(folder):
                self._ahead = _live_files(folder)
                self._file = open(os.path.join(folder, f"{uuid.uuid4().hex}.claim"), "xb", buffering=0)  # noqa: SIM115
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.fchmod(self._file.fileno(), 0o644)
                self._take_turn()
                self._publish()
        except OSError:
            self.release()
            raise

    def _publish(self) -> None:
        assert self._file is not None
        self._file.write(json.dumps(dataclasses.asdict(self._claim)).encode() + b"\n")

    def _take_turn(self) -> bool:
        ahead = {path: claim for path in self._ahead if (claim := _read_claim(path))}
        self._ahead, others, own = list(ahead), list(ahead.values()), self._wanted
        on_same_cores = [other for other in others if other.cores and set(other.affinity) & set(own.affinity)]
        free = [name for name in own.accelerators if not any(_has(other, name) for other in others)]
        lacking: dict[str, list[Claim]] = {}
        if own.cores + sum(other.cores for other in on_same_cores) > self._cores + _ROUNDING:
            lacking["cores"] = on_same_cores
        if own.memory and own.memory + sum(other.memory for other in others) > self._memory:
            lacking["memory"] = [other for other in others if other.memory]
        if len(free) < self._count:
            lacking["accelerators"] = [other for other in others if any(_has(other, name) for name in own.accelerators)]
        self.obstacle = _describe(lacking) if lacking else ""
        if not lacking:
            self._claim = dataclasses.replace(own, accelerators=free[: self._count], is_waiting=False)
        return not lacking


def own_affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _has(claim: Claim, accelerator: str) -> bool:
    return any(may_be_same(accelerator, name) for name in claim.accelerators)


def _describe(lacking: dict[str, list[Claim]]) -> str:
    names = {f"{claim.step} (process {claim.process})": claim for claims in lacking.values() for claim in claims}
    holders = sorted(name for name, claim in names.items() if not claim.is_waiting)
    waiters = sorted(name for name, claim in names.items() if claim.is_waiting)
    text = f"waiting for {' and '.join(lacking)}"
    text += f", in use by {shorten_list(holders)}" if holders else ""
    return text + (f", in line behind {shorten_list(waiters)}" if waiters else "")


def _make_folder(folder: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.makedirs(folder)
        if folder == _DEFAULT_FOLDER:
            os.chmod(folder, 0o1777)  # Like /tmp itself: anyone adds files, and removes only their own.


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """So that of two steps that come at once, one sees the other. A paused process may keep the lock for good."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + _FOLDER_LOCK_SECONDS
        while not _try_lock(descriptor, fcntl.LOCK_EX) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_if_live(path: str) -> bytes | None:
    """None once its owner is gone, and empty if it cannot be read."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        stack.callback(os.close, descriptor)
        return None if _try_lock(descriptor, fcntl.LOCK_SH) else os.read(descriptor, _MAX_FILE_BYTES)
    return b""


def _read_claim(path: str) -> Claim | None:
    """The last whole line counts."""
    lines = (_read_if_live(path) or b"").split(b"\n")[:-1]
    return Claim.parse(lines[-1]) if lines else None


def _live_files(folder: str) -> list[str]:
    """Removes what killed processes left behind."""
    live = []
    for path in (os.path.join(folder, name) for name in os.listdir(folder) if _FILE_NAME.fullmatch(name)):
        if _read_if_live(path) is None:
            _remove(path)
        else:
            live.append(path)
    return live


def _remove(path: str) -> None:
    if os.path.isdir(path + _NESTED):
        shutil.rmtree(path + _NESTED, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.remove(path)
