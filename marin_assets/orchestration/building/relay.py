"""Forwarding what a running worker produces: its output to the attempt's log, and its live files to the artifact."""

import contextlib
import time
from collections.abc import Callable

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.lease import LeaseLost
from marin_assets.compute.faults import fatal_message
from marin_assets.compute.protocol import parse_line
from marin_assets.orchestration.building.events import Event, Notice, Output, ProgressReport
from marin_assets.redaction import redactor
from marin_assets.storage.growing import GrowingFile, flush_interval


class Relay:
    def __init__(self, handle: ArtifactStep, attempt: Attempt, folder: Folder, emit: Callable[[Event], None]) -> None:
        self._handle, self._attempt, self._folder, self._emit = handle, attempt, folder, emit
        self._hide = redactor()
        self._log = GrowingFile(attempt.log)
        self._copied = dict.fromkeys(handle.recipe.live_files, 0)
        self._next_copy = 0.0
        self.last_line = ""
        self.fatal_line = ""
        """What JAX's runtime said as it aborted a worker. A stack trace follows that."""
        self.began = 0.0
        """When the first worker started the step, if that is known."""
        self.written_on_import: set[str] = set()

    def on_line(self, line: str) -> None:
        text, progress = parse_line(line)
        if text.strip():
            self.last_line = self._hide(text)
            self.fatal_line = self.fatal_line or fatal_message(self.last_line)
            self.log(self.last_line)
            self._emit(Output(self._handle, self.last_line))
        if progress is not None:
            if time.monotonic() >= self._next_copy:
                self._copy_live_files()
            self._emit(ProgressReport(self._handle, progress))

    def notify(self, text: str) -> None:
        self.log(self._hide(text))
        self._emit(Notice(self._handle, self._hide(text)))

    def log(self, text: str) -> None:
        # On a full disk, the worker's own error is the one to report.
        with contextlib.suppress(OSError):
            self._log.append(text.encode(errors="replace") + b"\n" if text else b"")

    def _copy_live_files(self) -> None:
        """The worker never writes to the artifact's folder itself, so the lease's holder does it."""
        for name, offset in self._copied.items():
            source, target = storage.join(self._attempt.work, name), storage.join(self._folder.path, name)
            with contextlib.suppress(OSError, LeaseLost):
                self._folder.guard()
                if storage.is_local(target):
                    new = storage.read_bytes(source, start=offset)
                    with storage.open_file(target, "ab" if offset else "wb") as copy:
                        self._copied[name] += copy.write(new[: new.rfind(b"\n") + 1])
                else:
                    self._next_copy = time.monotonic() + flush_interval(0)
                    storage.copy_file(source, target)

    def close(self) -> None:
        self._copy_live_files()
        with contextlib.suppress(OSError):
            self._log.close()
