"""The lease that lets one builder at a time change an artifact's folder.

It is a file lock, which the kernel releases when its holder dies, so a successor never waits for a timeout.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts.folder import Folder
from marin_assets.errors import MarinError


class Busy(MarinError):
    pass


@dataclass(frozen=True)
class Lease:
    path: str
    descriptor: int

    def is_held(self) -> bool:
        """False once the lock file is deleted: another builder could then lock a new one."""
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(self.descriptor))
        except FileNotFoundError:
            return False


@contextlib.contextmanager
def hold_lease(folder: Folder, wait: Callable[[], None]) -> Iterator[Lease]:
    """Take the lease, calling `wait` for as long as another builder has it. `wait` may raise to give up."""
    if not storage.is_local(folder.lock):
        raise MarinError(
            f"cannot build {folder} in {folder.path}: building needs a file lock, so MARIN_PREFIX must be a folder "
            "on a local or shared disk. A store at a URL can only be read."
        )
    storage.make_folder(os.path.dirname(folder.lock))
    descriptor = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        while not _try_lock(descriptor):
            wait()
        yield Lease(folder.lock, descriptor)
    finally:
        os.close(descriptor)


def try_lease(folder: Folder) -> contextlib.AbstractContextManager[Lease]:
    """Take the lease, or raise `Busy` at once."""

    def give_up() -> None:
        raise Busy(f"{folder} is being built right now. Try again afterwards.")

    return hold_lease(folder, give_up)


def is_leased(folder: Folder) -> bool:
    try:
        with try_lease(folder) if os.path.exists(folder.lock) else contextlib.nullcontext():
            return False
    except Busy:
        return True


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
