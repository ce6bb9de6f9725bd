"""Passing on what a running worker produces: its output to the attempt's log, and its live files to the artifact."""

import contextlib
from collections.abc import Callable

from marin_assets import storage
from marin_assets.artifacts.attempt import Attempt
from marin_assets.artifacts.handle import ArtifactStep
from marin_assets.artifacts.secrets import redactor
from marin_assets.compute.protocol import parse_line
from marin_assets.orchestration.events import Advanced, Event, Output


class Relay:
    def __init__(self, handle: ArtifactStep, attempt: Attempt, folder: str, emit: Callable[[Event], None]) -> None:
        self._handle, self._attempt, self._folder, self._emit = handle, attempt, folder, emit
        self._hide = redactor()
        self._log = storage.open_file(attempt.log, "wb")
        self._copied = dict.fromkeys(handle.recipe.live_files, 0)
        self.last_line = ""

    def on_line(self, line: str) -> None:
        text, progress = parse_line(line)
        if text.strip():
            self.last_line = self._hide(text)
            self.log(self.last_line)
            self._emit(Output(self._handle, self.last_line))
        if progress is not None:
            self._copy_live_files()
            self._emit(Advanced(self._handle, progress))

    def log(self, text: str) -> None:
        # On a full disk, the worker's own error is the one to report.
        with contextlib.suppress(OSError):
            self._log.write(text.encode(errors="replace") + b"\n" if text else b"")
            self._log.flush()

    def _copy_live_files(self) -> None:
        """The worker never writes to the artifact's folder itself, so the lease's holder does it."""
        for name, offset in self._copied.items():
            with contextlib.suppress(OSError):
                new = storage.read_bytes(storage.join(self._attempt.work, name), start=offset)
                whole_lines = new[: new.rfind(b"\n") + 1]
                with storage.open_file(storage.join(self._folder, name), "ab" if offset else "wb") as copy:
                    copy.write(whole_lines)
                self._copied[name] += len(whole_lines)

    def close(self) -> None:
        self._copy_live_files()
        with contextlib.suppress(OSError):
            self._log.close()
