"""A Hugging Face Hub on loopback, for the real client, with faults on request."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/(dataset|model)s/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.+))?)?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
PAGE_SIZE = 2


class LoopbackHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.repositories = {}
        self.token = None
        self.ignores_ranges = False
        self.faults = Counter()
        """How many more times each of `page 2`, `cut NAME`, `short NAME`, `stuck NAME` and `garbled NAME` happens."""
        self.bytes_sent = Counter()
        self.requests = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up once they have what they need."""

    def commit(self, repository, files, kind="dataset", card=None, also_as="main"):
        """Make `files` the head of the main branch, and return the commit."""
        files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
        commit = hashlib.sha1(b"".join(name.encode() + content for name, content in files.items())).hexdigest()
        commit = also_as if len(also_as) == len(commit) else commit
        revisions = self.repositories.setdefault((kind, repository), {})
        revisions["main"] = revisions[also_as] = revisions[commit] = commit, files, card
        return commit

    def commit_folder(self, repository, folder, kind="dataset", also_as="main"):
        paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return self.commit(
            repository, {str(path.relative_to(folder)): path.read_bytes() for path in paths}, kind, also_as=also_as
        )

    def strikes(self, fault):
        self.faults[fault] -= 1
        return self.faults[fault] >= 0


def _entry(name, content):
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest(), "lfs": large}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests += 1
        if match := _API.fullmatch(url.path):
            kind, repository, action, revision, name = match.groups()
        elif match := _FILE.fullmatch(url.path):
            kind, repository, revision, name, action = *match.groups(), "file"
        else:
            return self.reply(404)
        revisions = hub.repositories.get((kind or "model", repository))
        if revisions is None or (hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}"):
            return self.reply(401, X_Error_Code="RepoNotFound")
        if unquote(revision or "main") not in revisions:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit, files, card = revisions[unquote(revision or "main")]
        if action == "file":
            return self.send_file(commit, files, unquote(name))
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.reply(200, json.dumps([_entry(path, files[path]) for path in asked if path in files]).encode())
        if action == "tree" and name:
            return self.reply(404, X_Error_Code="EntryNotFound")
        if action == "tree":
            return self.send_listing(url, files)
        return self.reply(200, json.dumps({"id": repository, "sha": commit, "cardData": card}).encode())

    do_HEAD = do_POST = do_GET

    def send_listing(self, url, files):
        page = int(parse_qs(url.query).get("cursor", ["0"])[0])
        if page == 1 and self.server.strikes("page 2"):
            return self.reply(200, b'[{"type": "fi')
        if page == 1 and self.server.strikes("page 2 error"):
            return self.reply(500)
        entries = [_entry(name, content) for name, content in files.items()]
        has_more = (page + 1) * PAGE_SIZE < len(entries)
        link = {"Link": f'<{self.server.url}{url.path}?cursor={page + 1}>; rel="next"'} if has_more else {}
        return self.reply(200, json.dumps(entries[page * PAGE_SIZE :][:PAGE_SIZE]).encode(), **link)

    def send_file(self, commit, files, name):
        hub = self.server
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        content, status, start = files[name], 200, 0
        headers = {"X_Repo_Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))) and not hub.ignores_ranges:
            start, end = int(span[1]), int(span[2] or len(content) - 1)
            status, headers["Content_Range"] = 206, f"bytes {start}-{end}/{len(content)}"
            content = content[start : end + 1]
        length = len(content)
        if self.command == "GET":
            if hub.strikes(f"stuck {name}"):
                if start:
                    return self.reply(403)
                content = content[: length // 2]
            elif hub.strikes(f"cut {name}"):
                content = content[: length // 2]
            elif hub.strikes(f"short {name}"):
                content, length = content[: length // 2], length // 2
            elif hub.strikes(f"garbled {name}"):
                content = content[::-1]
            hub.bytes_sent[name] += len(content)
        return self.reply(status, content, length, **headers)
