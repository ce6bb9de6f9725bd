"""Forwarding what a running worker produces: its output to the attempt's log, and its live files to the artifact."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.store.attempt import Attempt
from marin_assets.artifacts.store.folder import Folder
from marin_assets.artifacts.store.lease import LeaseLost
from marin_assets.compute.faults import fatal_message
from marin_assets.compute.protocol import parse_line
from marin_assets.orchestration.building.events import Event, Notice, Output, ProgressReport
from marin_assets.redaction import redact, redactor
from marin_assets.storage.growing import GrowingFile, flush_interval

# JAX prints this for each group of CPU workers. It goes to the log, and is not shown.
_GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to (\d+) peer ranks\. Expected number .* is : \1")


class Relay:
    def __init__(self, handle: ArtifactStep, attempt: Attempt, folder: Folder, emit: Callable[[Event], None]) -> None:
        self._handle, self._attempt, self._folder, self._emit = handle, attempt, folder, emit
        self._log = GrowingFile(attempt.log)
        self._copied = dict.fromkeys(handle.recipe.live_files, 0)
        self._has_news, self._closed = threading.Event(), threading.Event()
        self._copier = threading.Thread(target=self._keep_copying, daemon=True)
        if self._copied and not storage.is_local(folder.path):
            self._copier.start()
        self.last_line = ""
        self.fatal_line = ""
        """What JAX's runtime said as it aborted a worker. A stack trace follows that."""
        self.began = 0.0
        """When the first worker started the step, if that is known."""
        self.written_on_import: set[str] = set()

    @functools.cached_property
    def _hide(self) -> Callable[[str], str]:
        """Made at the first line, since launching the job may have renewed a token."""
        return redactor()

    def on_line(self, line: str) -> None:
        text, progress = parse_line(line)
        if _GREETING.fullmatch(text):
            self.log(text)
        elif text.strip():
            self.last_line = self._hide(text)
            self.fatal_line = self.fatal_line or fatal_message(self.last_line)
            self.log(self.last_line)
            self._emit(Output(self._handle, self.last_line))
        if progress is not None:
            self._has_news.set()
            if storage.is_local(self._folder.path):
                self._copy_live_files()
            self._emit(ProgressReport(self._handle, progress))

    def notify(self, text: str) -> None:
        self.log(text := redact(text))
        self._emit(Notice(self._handle, text))

    def log(self, text: str) -> None:
        # On a full disk, the worker's own error is the one to report.
        with contextlib.suppress(OSError):
            self._log.append(text.encode(errors="replace") + b"\n" if text else b"")

    def _keep_copying(self) -> None:
        """An object is copied whole, which must not hold up the thread that follows the job."""
        while self._has_news.wait() and not self._closed.is_set():
            self._has_news.clear()
            self._copy_live_files()
            if self._closed.wait(flush_interval(sum(self._copied.values()))):
                return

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
                    self._copied[name] = storage.size(source)
                    storage.copy_file(source, target)

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()
        if self._copier.is_alive():
            self._copier.join()  # A copy that landed later would replace the committed file.
        self._copy_live_files()
        with contextlib.suppress(OSError):
            self._log.close()
