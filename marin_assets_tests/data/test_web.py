import gzip
import random
import tracemalloc
import zlib

import brotli
import pytest
import zstandard

from marin_assets import MarinError
from marin_assets.data.readers import records, scan
from marin_assets.data.reading import Reading

BODY = "Das Café öffnet um acht, und es schließt erst, wenn der letzte Gast gegangen ist."
PAGE = f"""<html><head><meta charset="{{}}"><title> A &amp; B </title><script>track()</script></head><body>
<nav><a href="/">Home</a></nav><main><p>{BODY}</p></main><footer>Imprint</footer></body></html>"""


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    return list(scan(str(tmp_path / name), Reading(**options)))


def record(number, block, kind="response", content_type="application/http; msgtype=response"):
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Record-ID: <urn:test:{number}>\r\nWARC-Date: 2026-01-01\r\n"
        f"WARC-Target-URI: http://site.test/{number}\r\nContent-Type: {content_type}\r\nContent-Length: {len(block)}"
    )
    return head.encode() + b"\r\n\r\n" + block + b"\r\n\r\n"


def response(body, *headers, status="200 OK"):
    return "\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode() + body


def crawl():
    page, zipped = PAGE.format("utf-8").encode(), gzip.compress(PAGE.format("utf-8").encode())
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(zipped), zipped)
    return [
        record(0, b"software: test", "warcinfo", "application/warc-fields"),
        record(1, b"GET / HTTP/1.1\r\n\r\n", "request", "application/http; msgtype=request"),
        record(2, response(page, "Content-Type: text/html")),
        record(3, response(page, "Content-Type: text/html", status="404 Not Found")),
        record(4, response(b"\x89PNG", "Content-Type: image/png")),
        record(5, response(PAGE.format("").encode("latin-1"), "Content-Type: TEXT/HTML; charset=ISO-8859-1")),
        record(6, response(chunked, "Content-Type: text/html", "Content-Encoding: gzip", "Transfer-Encoding: chunked")),
        record(7, BODY.encode(), "conversion", "text/plain"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_a_page_gives_its_main_text_and_title(tmp_path, encoding):
    assert read(tmp_path, "a.HTM", PAGE.format(encoding).encode(encoding)) == [(BODY, {"title": "A & B"})]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_archive_gives_its_pages_and_nothing_else(tmp_path, pack):
    found = read(tmp_path, "a.warc", b"".join(map(pack, crawl())))
    assert [(text, fields["url"]) for text, fields in found] == [(BODY, f"http://site.test/{n}") for n in (2, 5, 6, 7)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("lost", [20, 150, 250])
def test_an_archive_that_was_cut_short_fails(tmp_path, pack, lost):
    with pytest.raises(MarinError, match=r"a\.warc.*damaged or cut short"):
        read(tmp_path, "a.warc", pack(b"".join(crawl()))[:-lost])


@pytest.mark.parametrize("tags", [b"<div>", b"<DIV/>", b"</b><div>"])
def test_a_page_that_nests_without_end_is_a_bad_record(tmp_path, tags):
    with pytest.raises(MarinError, match="more elements open than the limit"):
        read(tmp_path, "a.html", tags * 100_000)


def page_of(text, head=""):
    return f"<html><head>{head}</head><body><p>{text}</p></body></html>"


def in_chunks(body):
    pieces = [body[start : start + 50] for start in range(0, len(body), 50)]
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n\r\n"


def texts_of(tmp_path, body, *headers, **options):
    return [found[0] for found in read(tmp_path, "a.warc", record(1, response(body, *headers)), **options)]


COMPRESSIONS = [
    ("gzip", gzip.compress),
    ("X-GZIP", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda body: zlib.compress(body, wbits=-15)),
    ("br", lambda body: brotli.compress(body, quality=1)),
    ("zstd", zstandard.compress),
]


@pytest.mark.parametrize(("name", "compress"), [*COMPRESSIONS, ("identity", bytes), ("UTF-8", bytes)])
def test_a_response_is_read_whether_or_not_the_crawler_undid_its_encodings(tmp_path, name, compress):
    page, headers = page_of(BODY).encode(), [f"Content-Encoding: {name}", "Transfer-Encoding: Chunked"]
    for body in (page, compress(page)):
        assert texts_of(tmp_path, body, headers[0]) == [BODY]
        assert texts_of(tmp_path, body, *headers) == [BODY]
        assert texts_of(tmp_path, in_chunks(body), *headers) == [BODY]


@pytest.mark.parametrize(("name", "compress"), COMPRESSIONS[2:])
def test_a_response_that_expands_without_bound_is_refused_in_little_memory(tmp_path, monkeypatch, name, compress):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 1 << 20)
    bomb = compress(bytes(range(256)) * (1 << 17))
    body, headers = (
        b"%x\r\n%s\r\n0\r\n\r\n" % (len(bomb), bomb),
        [f"Content-Encoding: {name}", "Transfer-Encoding: chunked"],
    )
    tracemalloc.start()
    try:
        with pytest.raises(MarinError, match="longer than the limit"):
            texts_of(tmp_path, body, *headers)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_a_response_in_several_codings_or_gzip_members_is_read_whole(tmp_path):
    page = page_of(BODY).encode()
    assert texts_of(tmp_path, brotli.compress(gzip.compress(page)), "Content-Encoding: gzip, br") == [BODY]
    assert texts_of(tmp_path, in_chunks(gzip.compress(page)), "Transfer-Encoding: gzip, chunked") == [BODY]
    members = gzip.compress(page[:40]) + gzip.compress(page[40:]) + b"\r\n"
    assert texts_of(tmp_path, members, "Content-Encoding: gzip") == [BODY]


@pytest.mark.parametrize("frame", [bytes, in_chunks])
def test_a_response_that_is_damaged_past_its_start_is_a_bad_record(tmp_path, frame):
    body = gzip.compress(page_of(random.Random(0).randbytes(40_000).hex()).encode())
    body = frame(body[:30_000] + b"\xff" * 50 + body[30_050:])
    with pytest.raises(MarinError, match="record 1: its HTTP response cannot be decoded"):
        texts_of(tmp_path, body, "Content-Encoding: gzip", "Transfer-Encoding: chunked")


def test_a_response_that_cannot_be_decompressed_is_a_bad_record(tmp_path):
    body = gzip.compress(page_of(BODY).encode())
    with pytest.raises(MarinError, match="record 1: it is binary"):
        texts_of(tmp_path, body[:12] + body[20:], "Content-Encoding: gzip", "Content-Type: text/html; charset=utf-8")


@pytest.mark.parametrize(
    ("text", "codec", "label"),
    [
        ("똠얌", "cp949", "euc-kr"),
        ("똠얌", "cp949", "KS_C_5601-1987"),
        ("똠얌", "cp949", "euc_kr"),
        ("똠얌", "cp949", "CP949"),
        ("佢嘅", "big5hkscs", "big5"),
        ("繁體", "gbk", "gb2312"),
        ("繁體𠀀", "gb18030", "gbk"),
        ("①髙橋", "cp932", "Shift_JIS"),
        ("日本語", "iso2022_jp", "iso-2022-jp"),
        ("“€5”", "cp1252", "iso-8859-1"),
        ("“€5”", "cp1252", "us-ascii"),
        ("“ğ”", "cp1254", "iso-8859-9"),
        ("ไทย…", "cp874", "tis-620"),
        ("Привет", "mac_cyrillic", "x-mac-cyrillic"),
        ("größer", "utf-8", "iso-8859-1"),
    ],
)
def test_a_label_means_what_it_means_to_a_browser(tmp_path, text, codec, label):
    for head in (
        f'<meta charset="{label}">',
        f"<!-- <meta charset=koi8-r> --><META HTTP-EQUIV='Content-Type' CONTENT='text/html; charset={label}'>",
        f'<script>{" " * 2000}</script><meta charset="none"><meta charset={label}>',
    ):
        page = page_of(text, head).encode(codec)
        assert read(tmp_path, "a.html", page) == [(text, {})]
        assert texts_of(tmp_path, page, "Content-Type: text/html; charset=none") == [text]
    declared = f'<?xml version="1.0" encoding="{label}"?>{page_of(text)}'.encode(codec)
    assert read(tmp_path, "a.xhtml", declared) == [(text, {})]
    page = page_of(text, '<meta charset="koi8-r">').encode(codec)
    assert texts_of(tmp_path, page, f'Content-Type: text/html; Charset="{label}"') == [text]
    assert read(tmp_path, "a.html", page, encoding=codec) == [(text, {})]


def test_only_a_header_can_declare_utf_16(tmp_path):
    assert texts_of(tmp_path, page_of("Да").encode("utf-16-le"), "Content-Type: text/html; charset=utf-16") == ["Да"]
    assert read(tmp_path, "a.html", page_of("a\xff", '<meta charset="utf-16">').encode("latin-1")) == [("a\ufffd", {})]
