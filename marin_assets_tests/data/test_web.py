import gzip

import pytest

from marin_assets import MarinError
from marin_assets.data.readers import scan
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
