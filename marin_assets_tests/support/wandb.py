"""Reading back what the real W&B client wrote, and a loopback server that lets it go online."""

import gzip
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_FILE_HEADER, _BLOCK = 7, 32_768


def read_offline_run(path):
    """The records of a `.wandb` file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pending, records = path.read_bytes(), _FILE_HEADER, b"", []
    while position + 7 <= len(content):
        if -position % _BLOCK in range(1, 7):
            position += -position % _BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            records.append(Record.FromString(pending))
            pending = b""
    return records


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class LoopbackWandb(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = []
        self.is_answering = threading.Event()
        self.is_answering.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has given up hangs up."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        self.server.is_answering.wait()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        request, data = json.loads(body) if self.command == "POST" and body.startswith(b"{") else {}, {}
        self.server.history += map(
            json.loads, request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        )
        if "upsertBucket" in request.get("query", ""):
            project = {"id": "p", "name": "marin", "entity": {"id": "e", "name": "team"}}
            bucket = {"id": "b", "name": request["variables"].get("name"), "project": project}
            data = {"upsertBucket": {"bucket": bucket, "inserted": True}}
        elif "createRunFiles" in request.get("query", ""):
            files = [{"name": name, "uploadUrl": f"{self.server.url}/upload"} for name in request["variables"]["files"]]
            data = {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        elif "viewer" in request.get("query", ""):
            data = {"viewer": {"id": "v", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}}
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST
