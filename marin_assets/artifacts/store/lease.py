"""The lease that lets one builder at a time change an artifact's folder.

It is a small state that only compare-and-swap changes, kept alive by a heartbeat: an object in a bucket, and a file's
name on a disk. No two clocks are compared: a lease has expired once someone has seen it unchanged for as long as its
holder allowed. On a disk, the holder has a file lock as well. Where that reaches, a holder that is only paused keeps
its lease, and on its own machine one that has died frees it at once.
"""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from marin_assets import storage
from marin_assets.artifacts.store import lease_token
from marin_assets.artifacts.store.folder import Folder
from marin_assets.errors import MarinError
from marin_assets.fields import reject
from marin_assets.storage import buckets

_BEATS_PER_LEASE = 6
_SWAP_TRIES = 3
_NO_FILE_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LeaseLost(MarinError):
    pass


class Busy(MarinError):
    pass


def lease_seconds() -> int:
    text = os.environ.get("MARIN_LEASE_SECONDS") or "60"
    if not text.isdecimal() or not 3 <= int(text) <= 3600:
        reject("MARIN_LEASE_SECONDS", text, "a whole number from 3 to 3600")
    return int(text)


def read_lease(path: str) -> buckets.Versioned:
    return (lease_token if storage.is_local(path) else buckets).read_versioned(path)


class LeaseWatch:
    """Observes someone else's lease, to tell when it has expired."""

    def __init__(self, path: str) -> None:
        self._path, self._content, self._since = path, b"", time.monotonic()
        self.seconds: float = lease_seconds()
        self.changes = 0

    def holder(self, content: bytes | None = None) -> str | None:
        """None if it is free or has expired. Without `content` it asks the bucket, and an outage changes nothing."""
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


class Lease:
    def __init__(self, path: str) -> None:
        self.path, self.holder, self._seconds = path, uuid.uuid4().hex, lease_seconds()
        self._watch = LeaseWatch(path)
        self._version: str | None = None
        self._renewed = (0.0, 0.0)
        self._next_try = 0.0
        self.expirations = 0
        """How often its heartbeat was so late that others may have seen it as expired."""
        self.is_in_use = False
        """Whether `try_acquire` has seen a sign of life from another holder."""
        self._lock, self._released = threading.Lock(), threading.Event()

    def try_acquire(self) -> bool:
        if time.monotonic() < self._next_try:
            return False
        self._next_try = time.monotonic() + self._seconds / 60
        found = read_lease(self.path)
        is_held = self._watch.holder(found.content) is not None
        self.is_in_use = is_held and self._watch.changes > 1
        if not self._may_take(found.version, is_held) or not self._write(found.version, self.holder):
            return False
        threading.Thread(target=self._beat, daemon=True).start()
        return True

    def _may_take(self, version: str | None, is_held: bool) -> bool:
        return not is_held

    def _state(self, holder: str | None) -> dict[str, object]:
        return {"holder": holder, "seconds": self._seconds, "beat": uuid.uuid4().hex}

    def _write(self, version: str | None, holder: str | None) -> bool:
        began = time.monotonic(), time.time()
        content = json.dumps(self._state(holder)).encode()
        written = (lease_token if storage.is_local(self.path) else buckets).swap(self.path, version, content)
        if written is not None:
            self.expirations += self._version is not None and self._age() > 0.8 * self._seconds
            self._version, self._renewed = written, began
        return written is not None

    def _renew(self, holder: str | None) -> None:
        """It is lost only once the store names someone else, since an earlier write of ours may have landed late."""
        with self._lock:
            for _ in range(_SWAP_TRIES):
                if self._version is None or self._write(self._version, holder):
                    return
                found = read_lease(self.path)
                self._version = found.version if self.holder.encode() in found.content else None
            if self._version is not None:
                raise OSError(f"the store neither renews the lease {self.path} nor shows another holder")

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


class DiskLease(Lease):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        storage.make_folder(os.path.dirname(path))
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.holder, self._has_file_lock = lease_token.new_holder(), False
        self._has_remote_workers = False

    def cover_remote_workers(self) -> None:
        """Those outlive a dead holder by a lease, with their files open. So a successor must wait longer than that."""
        self._has_remote_workers = True
        self.confirm()

    def _state(self, holder: str | None) -> dict[str, object]:
        longer = {"has_remote_workers": True, "seconds": self._seconds + max(self._seconds // 4, 3)}
        return super()._state(holder) | (longer if holder and self._has_remote_workers else {})

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._has_file_lock = True
        except BlockingIOError:
            self.is_in_use = True
            return False
        except OSError as error:
            if error.errno not in _NO_FILE_LOCKS:
                raise
        self._refuse_if_deleted()
        return super().try_acquire()

    def _may_take(self, version: str | None, is_held: bool) -> bool:
        if version and is_held:
            return self._has_file_lock and lease_token.has_died_here(self.path, version)
        return version is None or lease_token.has_settled(self.path, version)

    def _is_deleted(self) -> bool:
        """Another builder could then lock a new file."""
        try:
            return not os.path.samestat(os.stat(self.path), os.fstat(self._descriptor))
        except FileNotFoundError:
            return True

    def _refuse_if_deleted(self) -> None:
        if self._is_deleted():
            raise LeaseLost(f"its lock file {self.path} was deleted while it was being built")

    def is_lost(self) -> bool:
        return super().is_lost() or self._is_deleted()

    def confirm(self) -> None:
        self._refuse_if_deleted()
        super().confirm()

    def release(self) -> None:
        super().release()
        os.close(self._descriptor)


def open_lease(path: str) -> Lease:
    """It is not acquired yet, and must be released in any case."""
    if storage.is_local(path):
        return DiskLease(path)
    buckets.require_conditional_writes(path.partition("/.locks/")[0] + "/.locks")
    return Lease(path)


@contextlib.contextmanager
def hold_lease(folder: Folder, wait: Callable[[], None]) -> Iterator[tuple[Folder, Lease]]:
    """Take the lease, calling `wait` for as long as another builder has it. `wait` may raise to give up.

    The folder that this gives checks the lease before each change.
    """
    with _holding(folder, lambda lease: wait()) as held:
        yield held


@contextlib.contextmanager
def _holding(folder: Folder, wait: Callable[[Lease], None]) -> Iterator[tuple[Folder, Lease]]:
    lease = open_lease(folder.lock)
    try:
        while not lease.try_acquire():
            wait(lease)
        yield dataclasses.replace(folder, guard=lease.check), lease
    finally:
        lease.release()


@contextlib.contextmanager
def try_lease(folder: Folder) -> Iterator[Folder]:
    """Take the lease, or raise `Busy`. On another machine, a dead holder takes a minute to tell from a live one."""

    def wait(lease: Lease) -> None:
        if lease.is_in_use:
            raise Busy(f"{folder} is being built right now. Try again afterwards.")
        time.sleep(lease_seconds() / 60)

    with _holding(folder, wait) as (guarded, _):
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
