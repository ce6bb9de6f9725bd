"""The lease that lets one builder at a time change an artifact's folder.

On a disk it is a file lock, which the kernel releases when its holder dies, so a successor never waits for a timeout.
"""

import contextlib
import dataclasses
import fcntl
import os
import time
from collections.abc import Callable, Iterator

from marin_assets import storage
from marin_assets.artifacts.store.bucket_lease import BucketLease, LeaseLost, LeaseWatch, living_holder
from marin_assets.artifacts.store.folder import Folder
from marin_assets.errors import MarinError
from marin_assets.storage.buckets import require_conditional_writes


class Busy(MarinError):
    pass


class FileLease:
    holder, lapses = "", 0

    def __init__(self, path: str) -> None:
        storage.make_folder(os.path.dirname(path))
        self.path, self._descriptor = path, os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_lost(self) -> bool:
        """True once the lock file is deleted: another builder could then lock a new one."""
        try:
            return not os.path.samestat(os.stat(self.path), os.fstat(self._descriptor))
        except FileNotFoundError:
            return True

    def confirm(self) -> None:
        if self.is_lost():
            raise LeaseLost(f"its lock file {self.path} was deleted while it was being built")

    check = confirm

    def release(self) -> None:
        os.close(self._descriptor)


Lease = FileLease | BucketLease


@contextlib.contextmanager
def hold_lease(folder: Folder, wait: Callable[[], None]) -> Iterator[tuple[Folder, Lease]]:
    """Take the lease, calling `wait` for as long as another builder has it. `wait` may raise to give up.

    The folder that this gives checks the lease before each change.
    """
    if not storage.is_local(folder.lock):
        require_conditional_writes(folder.lock.partition("/.locks/")[0] + "/.locks")
    lease = FileLease(folder.lock) if storage.is_local(folder.lock) else BucketLease(folder.lock)
    with contextlib.ExitStack() as stack:
        stack.callback(lease.release)
        while not lease.try_acquire():
            wait()
        yield dataclasses.replace(folder, guard=lease.check), lease


@contextlib.contextmanager
def try_lease(folder: Folder) -> Iterator[Folder]:
    """Take the lease, or raise `Busy`. In a bucket, telling a dead holder from a live one takes up to a minute."""
    watch = None if storage.is_local(folder.lock) else LeaseWatch(folder.lock)

    def wait() -> None:
        if watch is None or (watch.holder() and watch.changes > 1):
            raise Busy(f"{folder} is being built right now. Try again afterwards.")
        time.sleep(watch.seconds / 60)

    with hold_lease(folder, wait) as (guarded, _):
        yield guarded


def is_leased(folder: Folder) -> bool:
    if not storage.is_local(folder.lock):
        return living_holder(folder.lock) is not None
    try:
        with try_lease(folder) if os.path.exists(folder.lock) else contextlib.nullcontext():
            return False
    except Busy:
        return True
