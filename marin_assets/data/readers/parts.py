"""Parts of a file that can be read apart: Parquet's row groups, and byte ranges where each line is a record."""

import codecs
import io
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import IO

from marin_assets import storage
from marin_assets.data.formats import split_compression
from marin_assets.data.readers.decoding import bom_encoding, compression_of, is_binary, nonblank_lines
from marin_assets.data.readers.json_files import is_json_lines, json_lines
from marin_assets.data.readers.records import Record, Records
from marin_assets.data.readers.rows import has_numbered_rows
from marin_assets.data.reading import Reading

_BLOCK = 1 << 16


@dataclass
class FilePart:
    start: int
    """A row group, or a byte. A line belongs to the part in which it starts."""
    end: int | None = None
    lines_before: int = 0
    """Or rows. Its records are numbered on from there."""
    records_before: int = 0
    lines: int = 0
    """How many lines or rows of it have been read."""

    def records(self, path: str, kind: str | None, reading: Reading, only_text: bool) -> Generator[Record]:
        with storage.open_file(path) as file:
            if kind == "parquet":
                found = self._rows(file, path, reading.text_key if only_text else None)
            elif kind == "json":
                found = json_lines(self._blocks(file))
            else:
                found = ((number, {reading.text_key: text}) for number, text in nonblank_lines(self._blocks(file)))
            for number, record in found:
                yield self.lines_before + number, record

    def _rows(self, file: IO[bytes], path: str, only: str | None) -> Records:
        from marin_assets.data.readers.columnar import read_parquet

        for number, row in read_parquet(file, path, only, slice(self.start, self.end)):
            self.lines = number
            yield number, row

    def _blocks(self, file: IO[bytes]) -> Iterator[str]:
        """As `read_blocks` gives them."""
        self.lines = 0
        decoder = codecs.getincrementaldecoder("utf-8" if self.start else "utf-8-sig")("surrogateescape")
        text = io.IncrementalNewlineDecoder(decoder, translate=True)
        for content in self._bytes(file):
            self.lines += (block := text.decode(content)).count("\n")
            yield block
        yield text.decode(b"", final=True)

    def _bytes(self, file: IO[bytes]) -> Iterator[bytes]:
        position = file.seek(max(self.start - 1, 0))
        is_inside = not self.start
        while (is_inside or self.end is None or position < self.end) and (content := file.read(_BLOCK)):
            first = 0 if is_inside else content.find(b"\n") + 1
            last = 0 if self.end is None else content.find(b"\n", max(self.end - 1 - position, 0)) + 1
            if is_inside := is_inside or bool(first):
                yield content[first : last or None]
            if last:
                return
            position += len(content)


def cut_file(path: str, size: int, kind: str | None, reading: Reading, part_bytes: int) -> list[FilePart]:
    """Parts of about `part_bytes`, or none if the file can only be read from its start."""
    if reading.sample_count or split_compression(path)[1]:
        return []
    head = storage.read_bytes(path, 0, _BLOCK)
    if kind == "parquet" and head.startswith(b"PAR1"):
        starts = _first_row_groups(path, part_bytes)
    elif kind in ("json", "text") and has_numbered_rows(path, kind, reading) and _has_lines(head, path, kind, reading):
        starts = list(range(0, size, part_bytes))
    else:
        return []
    return [FilePart(*ends) for ends in zip(starts, [*starts[1:], None], strict=True)] if len(starts) > 1 else []


def _first_row_groups(path: str, part_bytes: int) -> list[int]:
    from marin_assets.data.readers.columnar import open_parquet

    starts, held = [], part_bytes
    with storage.open_file(path) as file, open_parquet(file, path) as parquet:
        for number in range(parquet.num_row_groups):
            if held >= part_bytes:
                starts.append(number)
                held = 0
            held += parquet.metadata.row_group(number).total_byte_size
    return starts


def _has_lines(head: bytes, path: str, kind: str, reading: Reading) -> bool:
    """Whether it is plain UTF-8, in which the byte of a line feed always ends a record."""
    if compression_of(head) or codecs.lookup(bom_encoding(head) or reading.encoding or "utf-8").name != "utf-8":
        return False
    start = io.TextIOWrapper(io.BytesIO(head), "utf-8-sig", "surrogateescape").read()
    return not is_binary(start) and (kind == "text" or (len(start.strip()) > 1 and is_json_lines(start, path)))
