"""A Hugging Face Hub on loopback, for the real client, with faults on request."""

import base64
import hashlib
import json
import math
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

_API = re.compile(r"/api/(dataset|model)s/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.+))?)?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_WRITE = re.compile(r"/api/(dataset|model)s/([^/]+/[^/]+)/(preupload|commit)/main")
_LFS_BATCH = re.compile(r"/(?:datasets/)?[^/]+/[^/]+\.git/info/lfs/objects/batch")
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
        self.asked = Counter()
        """Requests for files, by method and name."""
        self.is_mirror = False
        """A mirror answers for a missing file with a bare 404."""
        self.limited_until = 0.0
        """Until this monotonic time the rate limit is used up."""
        self.limits = lambda path: True
        self.writers = {}
        """The owner under whose name each token may write. Any of them reads a private repository."""
        self.private = set()
        self.large_files = {}
        self.commits_received = 0
        self.on_upload = lambda: None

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
        if hub.limits(url.path) and (left := hub.limited_until - time.monotonic()) > 0:
            kind = "resolvers" if "/resolve/" in url.path else "api"
            policy = f'"fixed window";"{kind}";q=500;w=300'
            return self.reply(429, RateLimit=f'"{kind}";r=0;t={math.ceil(left)}', RateLimit_Policy=policy)
        if match := _API.fullmatch(url.path):
            kind, repository, action, revision, name = match.groups()
        elif match := _FILE.fullmatch(url.path):
            kind, repository, revision, name, action = *match.groups(), "file"
        else:
            return self.reply(404)
        revisions = hub.repositories.get((kind or "model", repository))
        is_private = (kind or "model", repository) in hub.private
        is_hidden = (hub.token and self.token != hub.token) or (is_private and self.token not in hub.writers)
        if revisions is None or is_hidden:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if unquote(revision or "main") not in revisions:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit, files, card = revisions[unquote(revision or "main")]
        if action == "file":
            return self.send_file(commit, files, unquote(name))
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.reply(200, json.dumps([_entry(path, files[path]) for path in asked if path in files]).encode())
        if action == "tree":
            inside = {path: files[path] for path in files if not name or path.startswith(f"{unquote(name)}/")}
            return (
                self.send_listing(url, inside, unquote(name or ""))
                if inside or not name
                else self.reply(404, X_Error_Code="EntryNotFound")
            )
        siblings = [{"rfilename": path} for path in files]
        return self.answer(id=repository, sha=commit, cardData=card, private=is_private, siblings=siblings)

    do_HEAD = do_GET

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    def answer(self, status=200, **content):
        self.reply(status, json.dumps(content).encode(), Content_Type="application/json")

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        write = _WRITE.fullmatch(path)
        if not (write or _LFS_BATCH.fullmatch(path) or path in ("/api/repos/create", "/api/validate-yaml")):
            return self.do_GET()
        hub.requests += 1
        body = self.body()
        if self.token not in hub.writers:
            return self.answer(401, error="Invalid credentials")
        if path == "/api/validate-yaml":
            return self.answer()
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if not write:
            wanted = json.loads(body)["objects"]
            links = [{"actions": {"upload": {"href": f"{hub.url}/large/{each['oid']}"}}} for each in wanted]
            return self.answer(objects=[each | link for each, link in zip(wanted, links, strict=True)])
        kind, repository, action = write.groups()
        if not repository.startswith(f"{hub.writers[self.token]}/"):
            return self.answer(403, error="No right to write here")
        if action == "commit":
            return self.receive_commit(kind, repository, map(json.loads, body.splitlines()))
        names = [file["path"] for file in json.loads(body)["files"]]
        modes = {name: "lfs" if name.endswith((".safetensors", ".parquet")) else "regular" for name in names}
        return self.answer(files=[{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names])

    def do_PUT(self):
        hub, content = self.server, self.body()
        if hub.strikes("upload"):
            return self.answer(400, error="The file was not stored")
        hub.large_files[hashlib.sha256(content).hexdigest()] = content
        hub.on_upload()
        return self.reply(200)

    def create(self, asked):
        hub, key = self.server, (asked.get("type", "model"), f"{asked['organization']}/{asked['name']}")
        url = f"{hub.url}/{'datasets/' * (key[0] == 'dataset')}{key[1]}"
        if asked["organization"] != hub.writers[self.token]:
            return self.answer(403, error="No right to create a repository here")
        if key in hub.repositories:
            return self.answer(409, error="It exists", url=url)
        hub.commit(key[1], {".gitattributes": ""}, key[0])
        if asked.get("visibility") == "private" or asked.get("private"):
            hub.private.add(key)
        return self.answer(url=url)

    def receive_commit(self, kind, repository, lines):
        hub = self.server
        head, files, _ = hub.repositories[kind, repository]["main"]
        files = dict(files)
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "header" and value.get("parentCommit", head) != head:
                return self.answer(412, error="The branch has moved")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = hub.large_files[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        hub.commits_received += 1
        commit = hub.commit(repository, files, kind, yaml.safe_load(files["README.md"].split(b"---\n")[1]))
        url = f"{hub.url}/{'datasets/' * (kind == 'dataset')}{repository}/commit/{commit}"
        return self.answer(commitUrl=url, commitOid=commit)

    def send_listing(self, url, files, folder):
        page = int(parse_qs(url.query).get("cursor", ["0"])[0])
        if page == 1 and self.server.strikes("page 2"):
            return self.reply(200, b'[{"type": "fi')
        if page == 1 and self.server.strikes("page 2 error"):
            return self.reply(500)
        entries = [_entry(name, content) for name, content in files.items()]
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
        below = sorted(path for path in folders - {"."} if path.startswith(f"{folder}/" if folder else ""))
        entries += [{"type": "directory", "path": path, "oid": "0" * 40} for path in below]
        recursive = parse_qs(url.query).get("recursive", ["false"])[0].lower()
        entries = [each for each in entries if recursive == "true" or each["path"].rpartition("/")[0] == folder]
        has_more = (page + 1) * PAGE_SIZE < len(entries)
        link = (
            {"Link": f'<{self.server.url}{url.path}?cursor={page + 1}&recursive={recursive}>; rel="next"'}
            if has_more
            else {}
        )
        return self.reply(200, json.dumps(entries[page * PAGE_SIZE :][:PAGE_SIZE]).encode(), **link)

    def send_file(self, commit, files, name):
        hub = self.server
        hub.asked[self.command, name] += 1
        if name not in files and hub.is_mirror:
            return self.reply(404)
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
