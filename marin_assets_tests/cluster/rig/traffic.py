"""A proxy in front of MinIO that counts what reaches it, and can hold a request back or refuse it."""

import contextlib
import http.client
import re
import threading
import urllib.parse
from dataclasses import dataclass, field

from marin_assets import storage
from marin_assets_tests.cluster.rig.servers import ProxyHandler, serving


@dataclass
class Request:
    operation: str
    key: str
    bytes: int = 0
    """Uploaded, downloaded or copied within the store."""


@dataclass
class Traffic:
    requests: list[Request] = field(default_factory=list)
    """Those that succeeded."""
    intercept: object = lambda request: None
    """Called before a request is forwarded. It may block, and it refuses the request by returning True."""

    def bytes(self, *operations, under=""):
        return sum(each.bytes for each in self.requests if each.operation in operations and under in each.key)

    def hold(self, is_wanted, *, then_refuse=False):
        """Keeps the first such request waiting. Gives an event that tells of it, and one that lets it go on."""
        held, release, first = threading.Event(), threading.Event(), threading.Lock()

        def intercept(request):
            if is_wanted(request) and first.acquire(blocking=False):
                held.set()
                release.wait(300)
                return then_refuse
            return False

        self.intercept = intercept
        return held, release


def _operation(method, query, headers):
    if method == "PUT":
        return "copy" if "x-amz-copy-source" in headers else "upload"
    if method == "POST":
        return "start" if "uploads" in query else "complete"
    if method == "DELETE":
        return "abort" if "uploadId" in query else "delete"
    return "head" if method == "HEAD" else "list" if query.keys() & {"list-type", "uploadId", "uploads"} else "download"


def _copied_bytes(headers):
    if part := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("x-amz-copy-source-range", "")):
        return int(part[2]) + 1 - int(part[1])
    with contextlib.suppress(FileNotFoundError):
        return storage.size("s3://" + urllib.parse.unquote(headers["x-amz-copy-source"]).lstrip("/"))
    return 0


@contextlib.contextmanager
def counting_proxy(url):
    """Gives its address and its `Traffic`."""
    traffic = Traffic()

    class Handler(ProxyHandler):
        disable_nagle_algorithm = True

        def setup(self):
            super().setup()
            self.upstream = http.client.HTTPConnection(url.removeprefix("http://"))

        def handle(self):
            with contextlib.closing(self.upstream), contextlib.suppress(ConnectionError):  # A client may be killed.
                super().handle()

        def forward(self):
            body, address = (
                self.rfile.read(int(self.headers.get("Content-Length", 0))),
                urllib.parse.urlsplit(self.path),
            )
            query = urllib.parse.parse_qs(address.query, keep_blank_values=True)
            request = Request(_operation(self.command, query, self.headers), urllib.parse.unquote(address.path))
            if traffic.intercept(request):
                return self.answer(403, [], b"<Error><Code>AccessDenied</Code><Message>refused</Message></Error>")
            copied = _copied_bytes(self.headers) if request.operation == "copy" else 0
            self.upstream.request(self.command, self.path, body, dict(self.headers))
            response = self.upstream.getresponse()
            content = response.read()
            if response.status < 300:
                request.bytes = {"upload": len(body), "download": len(content)}.get(request.operation, copied)
                traffic.requests.append(request)
            return self.answer(response.status, response.getheaders(), content)

    with serving(Handler) as address:
        yield f"http://{address}", traffic
