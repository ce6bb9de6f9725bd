"""The HTTP responses in a crawl. Many keep a `Content-Encoding` or `Transfer-Encoding` that the crawler has undone."""

import io
import zlib
from collections.abc import Callable
from functools import partial
from typing import IO, NamedTuple

import brotli
import zstandard
from warcio.bufferedreaders import BufferedReader
from warcio.recordloader import ArcWarcRecord
from warcio.statusandheaders import StatusAndHeaders, StatusAndHeadersParser

from marin_assets.data.readers import records

_STEP_BYTES = 1024
_MAX_CODINGS = 5
_GZIP = 16 + zlib.MAX_WBITS


class _Bounded:
    """A decompressor for warcio, whose own would expand a block of any size in memory, and hide a failure."""

    unused_data = b""

    def __init__(self, start: Callable[[], Callable[[bytes], bytes]]) -> None:
        self._decompress, self._size = start(), 0
        self.failure: Exception | None = None

    def decompress(self, data: bytes) -> bytes:
        pieces, has_begun = [], self._size > 0
        try:
            for start in range(0, len(data), _STEP_BYTES):
                if self._size > records.MAX_DOCUMENT_CHARACTERS or self.failure:
                    break
                pieces.append(self._decompress(data[start : start + _STEP_BYTES]))
                self._size += len(pieces[-1])
        except (zlib.error, brotli.error, zstandard.ZstdError) as error:
            if not has_begun:  # warcio then takes the body as it is.
                raise
            self.failure = error
        return b"".join(pieces)

    def flush(self) -> None:
        """warcio calls this when it closes a stream. Nothing is held back."""


def _gzip_members() -> Callable[[bytes], bytes]:
    """zlib stops after the first of several. What follows the last, and is none, does not count."""
    member = zlib.decompressobj(_GZIP)

    def decompress(data: bytes) -> bytes:
        nonlocal member
        content = member.decompress(data)
        while (rest := member.unused_data).startswith(b"\x1f\x8b"):
            member = zlib.decompressobj(_GZIP)
            content += member.decompress(rest)
        return content

    return decompress


# Of these, warcio lacks zstd, and has br only with another package.
_DECOMPRESSORS: dict[str, Callable[[], Callable[[bytes], bytes]]] = {
    "gzip": _gzip_members,
    "deflate": lambda: zlib.decompressobj().decompress,
    "deflate_alt": lambda: zlib.decompressobj(-zlib.MAX_WBITS).decompress,
    "br": lambda: partial(brotli.Decompressor().process, output_buffer_limit=records.MAX_DOCUMENT_CHARACTERS + 1),
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress,
}
BufferedReader.DECOMPRESSORS.update({name: partial(_Bounded, start) for name, start in _DECOMPRESSORS.items()})


class Response(NamedTuple):
    status: str
    content_type: str | None
    codings: list[str]
    """In the order in which the server applied them."""
    stream: IO[bytes]

    def read_body(self) -> bytes:
        """It is cut just past the size limit. warcio undoes one coding at a time."""
        content = self.stream.read()
        for coding in reversed(self.codings[-_MAX_CODINGS:]):
            header = "Transfer-Encoding" if coding == "chunked" else "Content-Encoding"
            headers = StatusAndHeaders(self.status, [(header, coding)])
            stream = ArcWarcRecord("warc", "response", None, io.BytesIO(content), headers, None, None).content_stream()
            content = stream.read(records.MAX_DOCUMENT_CHARACTERS + 1)
            if failure := getattr(getattr(stream, "decompressor", None), "failure", None):
                raise records.RecordError(f"its HTTP response cannot be decoded ({failure}).")
            if len(content) > records.MAX_DOCUMENT_CHARACTERS:
                break
        return content


def parse_response(block: bytes) -> Response:
    stream = io.BytesIO(block or b"\r\n")
    headers = StatusAndHeadersParser([], verify=False).parse(stream)
    named = ",".join(headers.get_header(f"{kind}-Encoding") or "" for kind in ("Content", "Transfer"))
    codings = named.lower().replace(",", " ").split()
    return Response(headers.get_statuscode(), headers.get_header("Content-Type"), codings, stream)
