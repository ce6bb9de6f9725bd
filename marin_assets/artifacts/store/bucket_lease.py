"""A lease in an object store: one object, replaced by conditional writes and kept alive by a heartbeat.

No two clocks are compared. A lease has lapsed once someone has seen it stand still for as long as its holder allowed.
"""

import contextlib
import json
import os
import threading
import time
import uuid

from marin_assets import storage
from marin_assets.errors import MarinError
from marin_assets.fields import reject
from marin_assets.storage import buckets

_BEATS_PER_LAPSE = 6


class LeaseLost(MarinError):
    pass


def lease_seconds() -> float:
    text = os.environ.get("MARIN_LEASE_SECONDS") or "60"
    if not text.isdecimal() or not 3 <= int(text) <= 3600:
        reject("MARIN_LEASE_SECONDS", text, "a whole number from 3 to 3600")
    return int(text)


class LeaseWatch:
    """Follows a lease from outside."""

    def __init__(self, path: str) -> None:
        self._path, self._content, self._since = path, b"", time.monotonic()
        self.seconds = lease_seconds()
        self.changes = 0

    def holder(self, content: bytes | None = None) -> str | None:
        """None if it is free or has lapsed. An outage counts as standing still."""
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


def living_holder(path: str) -> str | None:
    """Waits for the holder's next heartbeat, or else for the lease to lapse."""
    watch = LeaseWatch(path)
    while (holder := watch.holder(buckets.read_versioned(path).content)) and watch.changes < 2:
        time.sleep(watch.seconds / _BEATS_PER_LAPSE / 4)
    return holder


class BucketLease:
    def __init__(self, path: str) -> None:
        self.path, self.holder, self._seconds = path, uuid.uuid4().hex, lease_seconds()
        self._watch = LeaseWatch(path)
        self._version: str | None = None
        self._renewed = (0.0, 0.0)
        self._next_try = 0.0
        self.lapses = 0
        """How often it has stood still for so long that others may have given it up."""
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
        self.lapses += version is not None and self._age() > 0.8 * self._seconds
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
        while not self._released.wait(self._seconds / _BEATS_PER_LAPSE) and self._version is not None:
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
