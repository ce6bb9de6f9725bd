"""A server that fails in the middle of a file."""

import gzip
import http.server
import io
import re
import threading

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from marin_assets.data.readers import read_documents
from marin_assets.errors import Unreachable
from marin_assets.retries import retrying
from marin_assets_tests.support.text import jsonl

TEXTS = [f"{number} {number**40:x}" * 20 for number in range(1, 3000)]
BLOCK = 1 << 15


def _parquet():
    table, content = pyarrow.table({"text": TEXTS}), io.BytesIO()
    pyarrow.parquet.write_table(table, content, row_group_size=300, compression="none")
    return content.getvalue()


def _warc():
    head = "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Type: text/plain\r\nContent-Length: {}\r\n\r\n{}\r\n\r\n"
    return "".join(head.format(len(text), text) for text in TEXTS).encode()


FILES = {
    "a.jsonl": lambda: jsonl(TEXTS).encode(),
    "a.jsonl.gz": lambda: gzip.compress(jsonl(TEXTS).encode(), 0),
    "a.parquet": _parquet,
    "a.warc": _warc,
}


class _Handler(http.server.BaseHTTPRequestHandler):
    """It cuts the first transfer that passes the middle of the file, and then answers `outage` requests with 503."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        if server.was_cut and server.outage:
            server.outage -= 1
            return self.send_error(503)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.has_ranges else None
        start, end = (int(span[1]), int(span[2]) + 1) if span else (0, len(server.content))
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", len(body := server.content[start:end]))
        self.send_header("Accept-Ranges", "bytes" if server.has_ranges else "none")
        self.end_headers()
        if self.command == "GET" and not server.was_cut and start <= len(server.content) // 2 < end:
            server.was_cut, body = True, body[: len(body) // 2]
            server.content = server.prepended + server.content
        return self.command == "GET" and self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"block_size": BLOCK})
    monkeypatch.setattr(
        "marin_assets.storage.remote_calls.retrying",
        lambda is_retryable, **_: retrying(is_retryable, attempts=5, sleep=lambda seconds: None),
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.was_cut, server.has_ranges, server.prepended = False, True, b""
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("name", "has_ranges"), [*((name, True) for name in FILES), ("a.jsonl.gz", False)])
def test_reading_goes_on_where_an_outage_stopped_it(server, name, has_ranges):
    server.content, server.has_ranges, server.outage = FILES[name](), has_ranges, 4
    assert list(read_documents(f"{server.url}/{name}")) == TEXTS
    assert (server.was_cut, server.outage) == (True, 0)


@pytest.mark.parametrize("name", FILES)
def test_an_outage_that_lasts_is_named_and_the_file_is_not_blamed(server, name):
    server.content, server.outage = FILES[name](), 1000
    with pytest.raises(Unreachable, match=rf"^reading stopped at byte [\d,]+ of {server.url}/{name}: 503") as caught:
        list(read_documents(f"{server.url}/{name}?signature=secret"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_two_versions_of_a_file_are_not_joined(server, has_ranges):
    server.content, server.outage, server.prepended, server.has_ranges = FILES["a.jsonl"](), 0, b"\n", has_ranges
    with pytest.raises(Unreachable, match="replaced while it was read"):
        list(read_documents(f"{server.url}/a.jsonl"))


def test_a_server_without_ranges_is_not_taken_for_an_outage(server):
    server.content, server.outage, server.was_cut, server.has_ranges = _parquet(), 0, True, False
    with pytest.raises(Unreachable, match="sends only whole files"):
        list(read_documents(f"{server.url}/a.parquet"))
