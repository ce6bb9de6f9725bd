"""HTML pages, alone or in WARC archives, and their main text."""

import contextlib
import re
from collections import Counter
from typing import IO, Any

from fastwarc.warc import ArchiveIterator, WarcRecordType
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding
from resiliparse.parse.html import HTMLTree

from marin_assets.data.readers import records
from marin_assets.data.readers.decoding import bom_encoding, decompressed
from marin_assets.data.readers.records import RecordError, Records, Unreadable
from marin_assets.data.reading import Reading
from marin_assets.errors import MarinError

HTML, PLAIN = "text/html", "text/plain"
MAX_DEPTH = 5000
"""Parsing takes time quadratic in how deeply elements nest. Browsers give up at 512."""

_CONTENT_TYPES = {HTML: HTML, "application/xhtml+xml": HTML, PLAIN: PLAIN}
_NESTING = re.compile(
    r"<(/?)(div|span|[oud]l|table|blockquote|section|article|nav|main|aside|header|footer|center|fieldset|figure|pre"
    r"|font|em|strong|small|big|code|[bisu])[\s>/]",
    re.IGNORECASE,
)


def _check_depth(html: str) -> None:
    tags, still_open, depth = _NESTING.findall(html), Counter[str](), 0
    for closes, name in tags if len(tags) > MAX_DEPTH else ():
        change = -min(still_open[name.lower()], 1) if closes else 1
        still_open[name.lower()] += change
        if (depth := depth + change) > MAX_DEPTH:
            raise RecordError(f"it leaves more elements open than the limit of {MAX_DEPTH:,}.")


def to_main_text(html: str, fields: dict[str, Any]) -> str:
    """A page's text without menus, footers and the like. Its title goes into `fields`."""
    if fields.pop("content_type", HTML) == PLAIN:
        return html
    _check_depth(html)
    tree = HTMLTree.parse(html)
    if title := " ".join((tree.title or "").split()):
        fields.setdefault("title", title)
    return extract_plain_text(tree, main_content=True, alt_texts=False).strip()


def _decode(content: bytes, declared: str | None) -> str:
    """Pages that are valid UTF-8 nearly always are UTF-8, whatever they declare."""
    if not (marked := bom_encoding(content)):
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode()
    encoding = marked or declared or detect_encoding(content, from_html_meta=True) or "utf-8"
    return bytes_to_str(content, encoding, errors="replace")


def _as_record(content: bytes, declared: str | None, fields: dict[str, Any], key: str) -> dict[str, Any] | Unreadable:
    if len(content) > records.MAX_DOCUMENT_CHARACTERS:
        return Unreadable(records.too_long_message(), content.decode(errors="surrogateescape"))
    if b"\0" in content[:100] and not bom_encoding(content) and not declared:
        return Unreadable("it is binary, not a page.", content.decode(errors="surrogateescape"))
    return {**fields, key: _decode(content, declared).replace("\r\n", "\n")}


def read_html(file: IO[bytes], path: str, reading: Reading) -> Records:
    with decompressed(file, path) as page:
        content = page.read(records.MAX_DOCUMENT_CHARACTERS + 1)
    if content.strip():
        yield 1, _as_record(content, reading.encoding, {"content_type": HTML}, reading.text_key)


def read_warc(file: IO[bytes], path: str, reading: Reading) -> Records:
    """Pages and plain texts. Requests, redirects, error pages and pictures are no documents."""
    number, content = 0, decompressed(file, path)
    try:
        archive = ArchiveIterator(content, parse_http=False, stream_detect=False)
        for number, record in enumerate(archive, start=1):
            if "Content-Length" not in record.headers:
                raise OSError("a record has no Content-Length")
            if record.record_type in (WarcRecordType.response, WarcRecordType.resource, WarcRecordType.conversion):
                found = _warc_record(record, reading)
                yield from [] if found is None else [(number, found)]
    except (OSError, ValueError) as error:
        raise MarinError(f"{path}, after record {number}: the file is damaged or cut short ({error})") from error
    finally:
        content.close()


def _warc_record(record: Any, reading: Reading) -> dict[str, Any] | Unreadable | None:
    length = record.content_length
    if length > records.MAX_DOCUMENT_CHARACTERS:
        return Unreadable(records.too_long_message(), record.headers.get("WARC-Target-URI") or "")
    record.freeze()
    if len(block := record.reader.read()) < length:
        raise OSError(f"{len(block):,} of a record's {length:,} bytes are there")
    record.reader.seek(0)
    kind, charset, content = record.headers.get("Content-Type"), None, block
    if record.is_http:
        try:
            record.parse_http(auto_decode="all")
            kind, charset = record.http_content_type or HTML, record.http_charset
            if record.http_headers.status_code != 200 or kind.strip().lower() not in _CONTENT_TYPES:
                return None
            content = record.reader.read(records.MAX_DOCUMENT_CHARACTERS + 1)
        except (OSError, ValueError) as error:
            return Unreadable(f"its HTTP response cannot be decoded ({error}).", block.decode(errors="surrogateescape"))
    if (content_type := _CONTENT_TYPES.get((kind or "").partition(";")[0].strip().lower())) is None:
        return None
    fields = {
        "id": record.record_id,
        "url": (record.headers.get("WARC-Target-URI") or "").strip("<>"),
        "date": record.headers.get("WARC-Date"),
        "content_type": content_type,
    }
    return _as_record(content, charset or reading.encoding, fields, reading.text_key)
