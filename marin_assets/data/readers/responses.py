"""The HTTP responses in a crawl. Many keep a `Content-Encoding` or `Transfer-Encoding` that the crawler has undone."""

import io
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import brotli
import zstandard
from warcio.bufferedreaders import BufferedReader
from warcio.recordloader import ArcWarcRecord
from warcio.statusandheaders import StatusAndHeadersParser

from marin_assets.data.readers import records

_STEP_BYTES = 1024


class _Bounded:
    """A decompressor for warcio, whose own would expand a block of any size in memory."""

    unused_data = b""

    def __init__(self, start: Callable[[], Callable[[bytes], bytes]]) -> None:
        self._decompress, self._size = start(), 0

    def decompress(self, data: bytes) -> bytes:
        pieces = []
        for start in range(0, len(data), _STEP_BYTES):
            if self._size > records.MAX_DOCUMENT_CHARACTERS:
                break
            pieces.append(self._decompress(data[start : start + _STEP_BYTES]))
            self._size += len(pieces[-1])
        return b"".join(pieces)

    def flush(self) -> None:
        """warcio calls this when it closes a stream. Nothing is held back."""


# Of these, warcio lacks zstd, and has br only with another package.
_DECOMPRESSORS: dict[str, Callable[[], Callable[[bytes], bytes]]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS).decompress,
    "deflate": lambda: zlib.decompressobj().decompress,
    "deflate_alt": lambda: zlib.decompressobj(-zlib.MAX_WBITS).decompress,
    "br": lambda: partial(brotli.Decompressor().process, output_buffer_limit=records.MAX_DOCUMENT_CHARACTERS + 1),
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress,
}
BufferedReader.DECOMPRESSORS.update({name: partial(_Bounded, start) for name, start in _DECOMPRESSORS.items()})


class Response(NamedTuple):
    status: str
    content_type: str | None
    body: Any
    """A stream, which decodes what is read of it."""


def parse_response(block: bytes) -> Response:
    stream = io.BytesIO(block or b"\r\n")
    headers = StatusAndHeadersParser([], verify=False).parse(stream)
    if transfer := headers.get_header("Transfer-Encoding"):
        headers.replace_header("Transfer-Encoding", transfer.lower())
    record = ArcWarcRecord("warc", "response", None, stream, headers, None, len(block))
    return Response(headers.get_statuscode(), headers.get_header("Content-Type"), record.content_stream())
