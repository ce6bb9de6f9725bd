"""HTML pages, alone or in WARC archives, and their main text."""

import re
from collections import Counter
from typing import IO, Any

from fastwarc.warc import ArchiveIterator, WarcRecordType
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

from marin_assets.data.readers import records
from marin_assets.data.readers.charsets import charset_of, decode_page
from marin_assets.data.readers.decoding import decompressed, is_binary
from marin_assets.data.readers.records import RecordError, Records, Unreadable
from marin_assets.data.readers.responses import parse_response
from marin_assets.data.reading import Reading
from marin_assets.errors import MarinError, ReadFailed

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


def _as_record(content: bytes, declared: str | None, fields: dict[str, Any], key: str) -> dict[str, Any] | Unreadable:
    if len(content) > records.MAX_DOCUMENT_CHARACTERS:
        return Unreadable(records.too_long_message(), content.decode(errors="surrogateescape"))
    if is_binary(text := decode_page(content, declared)):
        return Unreadable("it is binary, not a page.", content.decode(errors="surrogateescape"))
    return {**fields, key: text.replace("\r\n", "\n")}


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
    except ReadFailed:
        raise
    except (OSError, ValueError) as error:
        raise MarinError(f"{path}, after record {number}: the file is damaged or cut short ({error})") from error
    finally:
        content.close()


def _warc_record(record: Any, reading: Reading) -> dict[str, Any] | Unreadable | None:
    length = record.content_length
    if length > records.MAX_DOCUMENT_CHARACTERS:
        return Unreadable(records.too_long_message(), record.headers.get("WARC-Target-URI") or "")
    if len(block := record.reader.read()) < length:
        raise OSError(f"{len(block):,} of a record's {length:,} bytes are there")
    response = parse_response(block) if record.is_http else None
    kind = (response.content_type or HTML) if response else record.headers.get("Content-Type") or ""
    content_type = _CONTENT_TYPES.get(kind.partition(";")[0].strip().lower())
    if content_type is None or (response and response.status != "200"):
        return None
    try:
        content = response.read_body() if response else block
    except RecordError as error:
        return Unreadable(str(error), block.decode(errors="surrogateescape"))
    fields = {
        "id": record.record_id,
        "url": (record.headers.get("WARC-Target-URI") or "").strip("<>"),
        "date": record.headers.get("WARC-Date"),
        "content_type": content_type,
    }
    return _as_record(content, charset_of(kind) or reading.encoding, fields, reading.text_key)
