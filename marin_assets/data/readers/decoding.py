"""From a file's bytes to its text, whatever the compression, byte-order mark and line ends."""

import codecs
import contextlib
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any

import zstandard
from fsspec.compression import compr

from marin_assets.data.formats import split_compression
from marin_assets.data.readers import records
from marin_assets.errors import MarinError, ReadFailed

MAX_EXPANSION, ALWAYS_ALLOWED_BYTES = 500, 32 << 20
"""Text shrinks to about a third, and even repetitive logs seldom to less than a hundredth."""

_BLOCK = 1 << 16
_SIGNATURES = re.compile(rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<bz2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\0)")
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_FIRST_LINE = re.compile(r"(?s:.{0,8}).*")
_NOT_TEXT = re.compile("[\x01-\x08\x0e-\x1a\x1c-\x1f\udc80-\udcff]|\0\0")


class BinaryFile(MarinError):
    cause = "it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8."


def is_binary(text: str) -> bool:
    """A zero alone does not tell: it may part documents, or be all that is wrong with one line."""
    if "\0" in text[:2] or text.startswith(("PK\3\4", "%PDF-")):
        return True
    line = _FIRST_LINE.match(start := text[:2048])
    return "\0" in start and line is not None and _NOT_TEXT.search(line[0]) is not None


def check_expansion(path: str, stored: int, expanded: int) -> None:
    if expanded > max(ALWAYS_ALLOWED_BYTES, stored * MAX_EXPANSION):
        raise MarinError(
            f"{path}: {stored:,} of its bytes expand to {expanded:,}, past the limit of {MAX_EXPANSION} times. "
            "If that is really your data, store it uncompressed."
        )


class _Zstandard(io.RawIOBase):
    """Unlike the library's own reader, this one notices a file that ends in the middle of a frame."""

    # A byte can expand 32,768 times, so small reads are what bounds the memory.
    _READ_BYTES = 1024

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._frame: Any = None
        self._unused = b""
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            compressed, self._unused = self._unused or self._file.read(self._READ_BYTES), b""
            if not compressed:
                if self._frame is not None:
                    raise EOFError("it ends in the middle of a frame")
                return 0
            self._frame = self._frame or zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            self._ready = memoryview(self._frame.decompress(compressed))
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


class _Expanded(io.RawIOBase):
    def __init__(self, file: IO[bytes], path: str, compression: str) -> None:
        self._file, self._path, self._count = file, path, 0
        self._content = _Zstandard(file) if compression == "zstd" else compr[compression](file, mode="rb")

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def close(self) -> None:
        self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._content.readinto(buffer)
        except ReadFailed:
            raise
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise MarinError(f"{self._path}: the file is damaged or cut short ({error})") from error
        self._count += count
        check_expansion(self._path, self._file.tell(), self._count)
        return count


def compression_of(start: bytes) -> str | None:
    return found.lastgroup if (found := _SIGNATURES.match(start)) else None


def decompressed(file: Any, path: str) -> io.BufferedReader:
    buffered = io.BufferedReader(file, _BLOCK)
    compression = compression_of(buffered.peek(10)) or split_compression(path)[1]
    return io.BufferedReader(_Expanded(buffered, path, compression), _BLOCK) if compression else buffered


def bom_encoding(start: bytes) -> str | None:
    return next((name for mark, name in _BOMS if start.startswith(mark)), None)


def read_blocks(file: Any, path: str, encoding: str | None = None) -> Generator[str]:
    """The text in pieces, with every line end as `\\n`. Bad bytes come through as surrogates, for errors to name."""
    content = decompressed(file, path)
    encoding = bom_encoding(content.peek(4)) or encoding or "utf-8"
    is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    with io.TextIOWrapper(content, encoding, "surrogatepass" if is_wide else "surrogateescape") as text:
        try:
            block = text.read(_BLOCK).removeprefix("\ufeff")
            if is_binary(block):
                raise BinaryFile(f"{path}, line 1: {BinaryFile.cause}")
            while block:
                yield block
                block = text.read(_BLOCK)
        except UnicodeError as error:
            raise MarinError(f"{path}: the file is damaged or cut short ({error})") from error


def peek_text(blocks: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The start of a text, up to and with the first block that is not blank, and the whole text again."""
    start = [""]
    with contextlib.suppress(StopIteration):
        while not start[-1].strip() and len(start) * _BLOCK <= records.MAX_DOCUMENT_CHARACTERS + _BLOCK:
            start.append(next(blocks))
    return "".join(start), itertools.chain(start, blocks)


def _split(text: str, separator: str) -> list[str]:
    """`str.split` looks at each character in turn, and `find` at many at once, which wins on long lines."""
    pieces, start = [], 0
    while (end := text.find(separator, start)) >= 0:
        pieces.append(text[start:end])
        start = end + len(separator)
    return [*pieces, text[start:]]


def split_at(blocks: Iterable[str], separator: str) -> Iterator[str]:
    """Like `str.split` on the whole text. A piece past the size limit comes at once, and its rest is skipped."""
    held: list[str] = []
    size, tail, is_cut, overlap = 0, "", False, len(separator) - 1
    for block in blocks:
        *whole, rest = _split(tail + block, separator)
        if whole:
            whole[0] = "".join([*held, whole[0]])
            yield from whole[is_cut:]
            held, size, is_cut = [], 0, False
        end = max(len(rest) - overlap, 0)
        tail = rest[end:]
        if not is_cut:
            held.append(rest[:end])
            if (size := size + end) > records.MAX_DOCUMENT_CHARACTERS:
                yield "".join(held)
                held, is_cut = [], True
    if not is_cut:
        yield "".join([*held, tail])


def nonblank_lines(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Files that were joined may each start with a byte-order mark."""
    for number, line in enumerate(split_at(blocks, "\n"), start=1):
        if (line := line.removeprefix("\ufeff")) and (
            not line.isspace() or len(line) > records.MAX_DOCUMENT_CHARACTERS
        ):
            yield number, line
