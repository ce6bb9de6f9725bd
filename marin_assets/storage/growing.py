"""A file that others can read while it grows. An object store cannot append, so there it is written again and again."""

import contextlib
import threading

from marin_assets import storage

_MIN_SECONDS = 2
_BYTES_PER_SECOND = 100_000


class GrowingFile:
    def __init__(self, path: str, content: bytes = b"") -> None:
        storage.write_bytes(path, content)
        self._path = path
        self._file = storage.open_file(path, "ab") if storage.is_local(path) else None
        self._content, self._written = bytearray(content), len(content)
        self._lock, self._closed = threading.Lock(), threading.Event()
        if self._file is None:
            threading.Thread(target=self._keep_flushing, daemon=True).start()

    def append(self, content: bytes) -> None:
        if self._file is None:
            self._content += content
        else:
            self._file.write(content)
            self._file.flush()

    def flush(self) -> None:
        with self._lock:
            if len(self._content) > self._written:
                content = bytes(self._content)
                storage.write_bytes(self._path, content)
                self._written = len(content)

    def _keep_flushing(self) -> None:
        while not self._closed.wait(flush_interval(len(self._content))):
            with contextlib.suppress(OSError):
                self.flush()

    def close(self) -> None:
        self._closed.set()
        self.flush()
        if self._file is not None:
            self._file.close()


def flush_interval(size: int) -> float:
    """The seconds between two writes of a growing object. A larger one is written less often."""
    return max(_MIN_SECONDS, size / _BYTES_PER_SECOND)
