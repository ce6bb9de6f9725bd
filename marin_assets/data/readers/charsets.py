"""The text of a web page's bytes, with each encoding's label meaning what it means to a browser."""

import codecs
import contextlib
import re
from collections.abc import Iterator

import webencodings
from resiliparse.parse.encoding import detect_encoding
from resiliparse.parse.html import HTMLTree

from marin_assets.data.readers.decoding import bom_encoding

_HEAD_BYTES = 1 << 15
_CHARSET = re.compile(r"""charset\s*=\s*["']?([^\s"';]+)""", re.IGNORECASE)
_XML_DECLARATION = re.compile(r"""<\?xml[^>]*\sencoding\s*=\s*["']([^"']+)""")
# A label that could be read as ASCII is not in UTF-16. The HTML standard prescribes these.
_INSIDE_A_PAGE = {"utf-16le": "utf-8", "utf-16be": "utf-8", "x-user-defined": "windows-1252"}
_OTHER_NAMES = {"cp874": "windows-874", "cp932": "shift_jis", "cp936": "gbk", "cp949": "euc-kr", "cp950": "big5"}


def _lookup(label: str) -> webencodings.Encoding | None:
    """Pages that programs wrote may have a program's name for an encoding of the web, such as `euc_kr`."""
    return webencodings.lookup(_OTHER_NAMES.get(label.lower(), label)) or webencodings.lookup(label.replace("_", "-"))


def charset_of(content_type: str) -> str | None:
    """The encoding that a Content-Type names, if browsers have it."""
    found = _CHARSET.search(content_type)
    return found[1] if found and _lookup(found[1]) else None


def _labels_in(content: bytes) -> Iterator[str]:
    head = content[:_HEAD_BYTES].decode("latin-1")
    document = HTMLTree.parse(head).document
    for meta in document.query_selector_all("meta") if document else ():
        is_header = (meta.getattr("http-equiv") or "").lower() == "content-type"
        yield meta.getattr("charset") or (is_header and charset_of(meta.getattr("content") or "")) or ""
    yield from _XML_DECLARATION.findall(head, 0, 200)


def _own_label(content: bytes) -> str | None:
    encoding = next(filter(None, map(_lookup, _labels_in(content))), None)
    return _INSIDE_A_PAGE.get(encoding.name, encoding.name) if encoding else None


def _encoding(name: str) -> webencodings.Encoding:
    """The user's `encoding`, and what Resiliparse guesses, may be a name that only Python knows."""
    known = _lookup(name)
    if known and known.name == "gbk":  # Browsers decode it as its superset.
        return webencodings.lookup("gb18030")
    return known or webencodings.Encoding(name, codecs.lookup(name))


def decode_page(content: bytes, declared: str | None) -> str:
    """Pages that are valid UTF-8, and more than ASCII, nearly always are UTF-8, whatever they declare."""
    if marked := bom_encoding(content):
        return content.decode(marked, "replace").removeprefix("\ufeff")
    if may_be_utf8(content):
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode()
    name = declared or _own_label(content) or detect_encoding(content) or "utf-8"
    return webencodings.decode(content, _encoding(name))[0]


def may_be_utf8(content: bytes) -> bool:
    """ISO-2022-JP, which has escapes, and UTF-16, which has zeros, can look like ASCII."""
    return not (content.isascii() and (b"\x1b" in content or b"\0" in content))
