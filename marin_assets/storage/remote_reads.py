"""Reading a file at a URL. Each block is a request of its own, and so needs the retries that the opening gets."""

import contextlib
import io
from collections.abc import Callable
from typing import Any, TypeVar

from marin_assets.errors import ReadFailed
from marin_assets.storage.remote_calls import call_remote
from marin_assets.url_credentials import redact_url

Value = TypeVar("Value")

_BLOCK_BYTES = 1 << 20


class RemoteReader(io.RawIOBase):
    """`open_` gives the client's own file. That may keep an error for good, so after one it is opened anew."""

    _file: Any = None

    def __init__(self, url: str, open_: Callable[[], Any]) -> None:
        self._url, self._open, self._position = url, open_, 0
        self._file = open_()
        self._version = _version_of(self._file)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._use(lambda file: file.seek(offset, whence))
        return self._position

    def readall(self) -> bytes:
        return self._use(lambda file: file.read())

    def readinto(self, buffer: Any) -> int:
        content = self._use(lambda file: file.read(len(buffer)))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        self._drop()
        super().close()

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):
                file.close()

    def _use(self, action: Callable[[Any], Value]) -> Value:
        def attempt() -> Value:
            try:
                if self._file is None:
                    self._reopen()
                value = action(self._file)
            except Exception:
                self._drop()
                raise
            self._position = self._file.tell()
            return value

        try:
            return call_remote(self._url, attempt)
        except OSError as error:
            advice = "The request failed, which says nothing of the file's content. Run again."
            raise ReadFailed(
                f"reading stopped at byte {self._position:,} of {redact_url(str(error))}. {advice}"
            ) from error

    def _reopen(self) -> None:
        try:
            self._file = self._open()
        except FileNotFoundError as error:  # fsspec says so whatever kept a web server from answering.
            raise error.__cause__ or OSError("it is gone") from None
        if _version_of(self._file) != self._version:
            raise OSError("it was replaced while it was read")
        if self._file.size is not None:
            self._file.seek(self._position)
        while left := self._position - self._file.tell():  # A server without ranges starts from the beginning.
            if not self._file.read(min(left, _BLOCK_BYTES)):
                raise OSError("it was replaced while it was read")


def _version_of(file: Any) -> list[Any]:
    details = getattr(file, "details", {})
    return [details.get(key) for key in ("size", "ETag", "generation")]
