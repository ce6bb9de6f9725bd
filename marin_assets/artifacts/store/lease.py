"""The lease that lets one builder at a time change an artifact's folder.

On a disk it is a file lock, which the kernel releases when its holder dies. In a bucket it is one object, replaced by
conditional writes and kept alive by a heartbeat. No two clocks are compared: such a lease has expired once someone has
seen it unchanged for as long as its holder allowed.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from marin_assets import storage
from marin_assets.artifacts.store.folder import Folder
from marin_assets.errors import MarinError
from marin_assets.fields import reject
from marin_assets.storage import buckets

_BEATS_PER_LEASE = 6


class LeaseLost(MarinError):
    pass


class Busy(MarinError):
    pass


def lease_seconds() -> float:
    text = os.environ.get("MARIN_LEASE_SECONDS") or "60"
    if not text.isdecimal() or not 3 <= int(text) <= 3600:
        reject("MARIN_LEASE_SECONDS", text, "a whole number from 3 to 3600")
    return int(text)


class LeaseWatch:
    """Observes someone else's lease in a bucket, to tell when it has expired."""

    def __init__(self, path: str) -> None:
        self._path, self._content, self._since = path, b"", time.monotonic()
        self.seconds = lease_seconds()
        self.changes = 0

    def holder(self, content: bytes | None = None) -> str | None:
        """None if it is free or has expired. During an outage it counts as unchanged."""
        before = time.monotonic()
        try:
            content = storage.read_bytes(self._path) if content is None else content
        except FileNotFoundError:
            content = b""
        except OSError:
            content = self._content or None
            if content is None:
                raise
        if content != self._content:
            self._content, self._since, self.changes = content, time.monotonic(), self.changes + 1
        try:
            state = json.loads(content)
            self.seconds = float(state["seconds"])
            return state["holder"] if before - self._since < self.seconds else None
        except (ValueError, LookupError, TypeError):
            return None


class FileLease:
    holder, expirations = "", 0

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


class BucketLease:
    def __init__(self, path: str) -> None:
        self.path, self.holder, self._seconds = path, uuid.uuid4().hex, lease_seconds()
        self._watch = LeaseWatch(path)
        self._version: str | None = None
        self._renewed = (0.0, 0.0)
        self._next_try = 0.0
        self.expirations = 0
        """How often its heartbeat was so late that others may have seen it as expired."""
        self._lock, self._released = threading.Lock(), threading.Event()

    def try_acquire(self) -> bool:
        if time.monotonic() < self._next_try:
            return False
        self._next_try = time.monotonic() + self._seconds / 60
        found = buckets.read_versioned(self.path)
        if self._watch.holder(found.content) or not self._write(found.version, self.holder):
            return False
        threading.Thread(target=self._beat, daemon=True).start()
        return True

    def _write(self, version: str | None, holder: str | None) -> bool:
        began = time.monotonic(), time.time()
        content = {"holder": holder, "seconds": self._seconds, "beat": uuid.uuid4().hex}
        self._version = buckets.swap(self.path, version, json.dumps(content).encode())
        self.expirations += version is not None and self._age() > 0.8 * self._seconds
        self._renewed = began
        return self._version is not None

    def _renew(self, holder: str | None) -> None:
        with self._lock:
            if self._version is None or self._write(self._version, holder):
                return
            # An earlier write of ours may have arrived after we had given up on it.
            found = buckets.read_versioned(self.path)
            if self.holder.encode() in found.content:
                self._write(found.version, holder)

    def _beat(self) -> None:
        while not self._released.wait(self._seconds / _BEATS_PER_LEASE) and self._version is not None:
            with contextlib.suppress(OSError):
                self._renew(None if self._released.is_set() else self.holder)

    def _age(self) -> float:
        """One clock stops while a machine sleeps, and the other can jump."""
        return max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1])

    def is_lost(self) -> bool:
        return self._version is None

    def check(self) -> None:
        """Asks the store only if the last heartbeat is old."""
        if self._age() > self._seconds / 2 or self.is_lost():
            self.confirm()

    def confirm(self) -> None:
        self._renew(self.holder)
        if self.is_lost():
            raise LeaseLost("it lost its lease to another builder while it was paused or cut off from the store")

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            self._renew(None)
        self._version = None


Lease = FileLease | BucketLease


@contextlib.contextmanager
def hold_lease(folder: Folder, wait: Callable[[], None]) -> Iterator[tuple[Folder, Lease]]:
    """Take the lease, calling `wait` for as long as another builder has it. `wait` may raise to give up.

    The folder that this gives checks the lease before each change.
    """
    if not storage.is_local(folder.lock):
        buckets.require_conditional_writes(folder.lock.partition("/.locks/")[0] + "/.locks")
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
    """In a bucket, this waits for the holder's next heartbeat, or else for the lease to expire."""
    if not storage.is_local(folder.lock):
        watch = LeaseWatch(folder.lock)
        while (holder := watch.holder(buckets.read_versioned(folder.lock).content)) and watch.changes < 2:
            time.sleep(watch.seconds / _BEATS_PER_LEASE / 4)
        return holder is not None
    try:
        with try_lease(folder) if os.path.exists(folder.lock) else contextlib.nullcontext():
            return False
    except Busy:
        return True
