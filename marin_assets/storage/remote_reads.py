"""Reading a file at a URL. Each block is a request of its own, and so needs the retries that the opening gets."""

import contextlib
import io
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from marin_assets.errors import ReadFailed
from marin_assets.storage.remote_calls import call_remote
from marin_assets.url_credentials import redact_url

Value = TypeVar("Value")

_BLOCK_BYTES = 1 << 20
_REPLACED = "it was replaced while it was read"


class RemoteReader(io.RawIOBase):
    """`open_` gives the client's own file. That may keep an error for good, so after one it is opened anew."""

    _file: Any = None
    _checksum = 0
    """Of what has been read from a server without ranges, which names no version either."""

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
        return self._read(-1)

    def readinto(self, buffer: Any) -> int:
        content = self._read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        self._drop()
        super().close()

    def _read(self, count: int) -> bytes:
        content = self._use(lambda file: file.read(count))
        if self._file.size is None:
            self._checksum = zlib.crc32(content, self._checksum)
        return content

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
            if isinstance(error.__cause__, ValueError) and self._url.startswith("http"):  # That is how fsspec says so.
                advice = "Its server sends only whole files. Download it, and name the copy."
            raise ReadFailed(
                f"reading stopped at byte {self._position:,} of {redact_url(str(error))}. {advice}"
            ) from error

    def _reopen(self) -> None:
        try:
            self._file = self._open()
        except FileNotFoundError as error:  # fsspec says so whatever kept a web server from answering.
            raise error.__cause__ or OSError("it is gone") from None
        if _version_of(self._file) != self._version:
            raise OSError(_REPLACED)
        if self._file.size is not None:
            self._file.seek(self._position)
        checksum = 0
        while left := self._position - self._file.tell():  # A server without ranges starts from the beginning.
            if not (block := self._file.read(min(left, _BLOCK_BYTES))):
                raise OSError(_REPLACED)
            checksum = zlib.crc32(block, checksum)
        if checksum != self._checksum:
            raise OSError(_REPLACED)


def _version_of(file: Any) -> list[Any]:
    details = getattr(file, "details", {})
    return [details.get(key) for key in ("size", "ETag", "generation")]
