"""A job's folder in the store, through which a coordinator and its hosts talk.

Both sides can reach the store, so no network path between them is needed, and every back end works alike.

    bundle.tar.gz    the request and the code
    command          run, stop or kill; a job whose command is gone has been superseded
    hosts/<rank>     each host's address, once it is ready to start
    messages/        each host's output and, at last, its exit status; an empty message is a heartbeat
    <rank>.json      the worker's result
"""

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from marin_assets import storage
from marin_assets.artifacts.store.lease import DiskLease, Lease, LeaseWatch, lease_seconds
from marin_assets.compute.shared_disk import Snapshot

Command = Literal["run", "stop", "kill"]

_BEATS_PER_LEASE = 10


@dataclass(frozen=True, kw_only=True)
class Message:
    rank: int
    boot: str
    """Tells a host from the same one after a restart."""
    number: int
    lines: list[str]
    status: int | None = None
    is_out_of_time: bool = False
    """Whether it stopped its worker because the job's time limit was near."""
    written: Snapshot = None
    """On a shared disk, its last view of the step's output."""


class BucketMailbox:
    """Each message is an object."""

    def __init__(self, folder: str, lease: str, holder: str) -> None:
        self.folder, self._holder, self._lease = folder, holder, LeaseWatch(lease)

    @contextlib.contextmanager
    def serving(self, count: int, lease: Lease) -> Iterator[None]:
        try:
            self.set_command("run")
            yield
        finally:
            with contextlib.suppress(OSError):
                storage.remove(storage.join(self.folder, "command"))

    @property
    def lease_seconds(self) -> float:
        return self._lease.seconds

    def command(self) -> str | None:
        """None once the coordinator is gone, or has no more use for the job."""
        try:
            is_held = self._lease.holder() == self._holder
            return storage.read_bytes(storage.join(self.folder, "command")).decode() if is_held else None
        except FileNotFoundError:
            return None

    def set_command(self, command: Command) -> None:
        storage.write_bytes(storage.join(self.folder, "command"), command.encode())

    def check_in(self, rank: int, address: str) -> None:
        storage.write_bytes(storage.join(self.folder, "hosts", str(rank)), address.encode())

    def have_checked_in(self, count: int) -> bool:
        return len(storage.children(storage.join(self.folder, "hosts"))) >= count

    def addresses(self, ranks: list[int]) -> list[str]:
        paths = [storage.join(self.folder, "hosts", str(rank)) for rank in ranks]
        return [content.decode() for content in storage.in_parallel(self.folder, storage.read_bytes, paths)]

    def post(self, message: Message) -> None:
        name = f"{message.rank}-{message.boot}-{message.number:09d}"
        storage.write_json(storage.join(self.folder, "messages", name), dataclasses.asdict(message))

    def collect(self) -> list[Message]:
        """Take the messages out, each host's in order. One whose upload was tried twice can come twice."""
        folder = storage.join(self.folder, "messages")
        paths = [storage.join(folder, name) for name in storage.list_files(folder)]
        messages = [Message(**content) for content in storage.in_parallel(folder, storage.read_json, paths)]
        storage.in_parallel(folder, storage.remove_file, paths)
        return messages


class DiskMailbox:
    """NFS may cache listings and missing files for a minute, but opening a file shows what was written to it.

    So the coordinator makes every file before the job starts, and each is then written in place by one side. The
    command carries the coordinator's heartbeat, which is the job's age.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self.lease_seconds = folder, float(lease_seconds())
        self.age = 0.0
        """The seconds since the job was made, as of the last `command`."""
        self.has_seen_heartbeat = False
        """Whether `command` has seen the age change. Until then, the coordinator may be long dead."""
        self._first_age: str | None = None
        self._made = self._heard = time.monotonic()
        self._command, self._lock = "run", threading.Lock()
        self._offsets: list[int] = []
        self._checked_in = 0

    def _path(self, *names: object) -> str:
        return os.path.join(self.folder, *map(str, names))

    @contextlib.contextmanager
    def serving(self, count: int, lease: Lease) -> Iterator[None]:
        assert isinstance(lease, DiskLease)
        lease.cover_remote_workers()
        for name in ("command", *(f"{kind}/{rank}" for kind in ("hosts", "messages") for rank in range(count))):
            storage.open_file(self._path(name), "wb").close()
        self._offsets, self._made, has_ended = [0] * count, time.monotonic(), threading.Event()

        def beat() -> None:
            while not has_ended.wait(self.lease_seconds / _BEATS_PER_LEASE) and not lease.is_lost():
                with contextlib.suppress(OSError):
                    self._write_command()

        self._write_command()
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()
            with contextlib.suppress(OSError):
                self.set_command("kill")
                for name in ("command", "hosts", "messages"):
                    storage.remove(self._path(name))

    def _write_command(self) -> None:
        with self._lock, open(self._path("command"), "r+b") as file:
            file.write(f"{self._command:4} {time.monotonic() - self._made:012.1f} {self.lease_seconds:06.0f}".encode())

    def set_command(self, command: Command) -> None:
        self._command = command
        self._write_command()

    def command(self) -> str | None:
        """None once it has had no heartbeat for a whole lease. A file that is missing counts as silence."""
        before = time.monotonic()
        with contextlib.suppress(OSError, ValueError):
            command, age, seconds = storage.read_bytes(self._path("command")).decode().split()
            if float(age) != self.age:
                self.age, self._heard = float(age), time.monotonic()
            self._command, self.lease_seconds = command, float(seconds)
            self._first_age = self._first_age or age
            self.has_seen_heartbeat |= age != self._first_age
        return self._command if before - self._heard < self.lease_seconds else None

    def check_in(self, rank: int, address: str) -> None:
        self._append(self._path("hosts", rank), address)

    def have_checked_in(self, count: int) -> bool:
        while self._checked_in < count and storage.read_bytes(self._path("hosts", self._checked_in)).endswith(b"\n"):
            self._checked_in += 1
        return self._checked_in == count

    def addresses(self, ranks: list[int]) -> list[str]:
        return [storage.read_bytes(self._path("hosts", rank)).decode().strip() for rank in ranks]

    def post(self, message: Message) -> None:
        self._append(self._path("messages", message.rank), "\n" + json.dumps(dataclasses.asdict(message)))

    def _append(self, path: str, line: str) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(line.encode() + b"\n")

    def collect(self) -> list[Message]:
        """The new messages, each host's in order."""
        messages = []
        for rank, offset in enumerate(self._offsets):
            # NFS shows zeros for pages that are still on their way.
            content = storage.read_bytes(self._path("messages", rank), offset).partition(b"\0")[0]
            lines, end, _ = content.rpartition(b"\n")
            self._offsets[rank] += len(lines + end)
            for line in filter(None, lines.split(b"\n")):
                with contextlib.suppress(ValueError):  # A full disk cut it short.
                    messages.append(Message(**json.loads(line)))
        if any(message.number == 1 for message in messages):
            with contextlib.suppress(OSError):
                self._write_command()  # A host that has just started waits for a heartbeat.
        return messages


Mailbox = BucketMailbox | DiskMailbox


def open_mailbox(folder: str, lease: str, holder: str) -> Mailbox:
    return DiskMailbox(folder) if storage.is_local(folder) else BucketMailbox(folder, lease, holder)


def bundle_path(folder: str) -> str:
    return storage.join(folder, "bundle.tar.gz")
