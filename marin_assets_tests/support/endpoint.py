"""An OpenAI-compatible endpoint on loopback."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class LoopbackEndpoint(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.answer, self.key = f"http://127.0.0.1:{self.server_port}/v1", answer, None
        self.faults = []
        """Statuses for the next requests."""
        self.late_errors = []
        """Bodies that come with status 200, as OpenRouter's errors do once generation has begun."""
        self.is_flagged = lambda question: False
        self.credit, self.no_credit = float("inf"), 429
        self.paid = Counter()
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reply_to(self, path, authorization, body):
        if path != "/v1/chat/completions" or not body.get("model"):
            return 404, {}
        if self.key and authorization != f"Bearer {self.key}":
            return 401, {"error": {"code": "invalid_api_key"}}
        if self.faults:
            return self.faults.pop(), {}
        if self.paid.total() >= self.credit:
            return self.no_credit, {"error": {"code": "insufficient_quota"}}
        question = body["messages"][-1]["content"]
        if self.is_flagged(question):
            metadata = {"reasons": ["violence"], "flagged_input": question[:100], "provider_name": "a"}
            return 403, {"error": {"code": 403, "message": "Your input was flagged", "metadata": metadata}}
        if self.late_errors:
            return 200, self.late_errors.pop()
        self.paid[question] += 1
        return 200, {"choices": [{"message": {"role": "assistant", "content": self.answer(question)}}]}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            status, reply = self.server.reply_to(self.path, self.headers.get("Authorization"), body)
        self.send_response(status)
        self.send_header("Content-Length", len(content := json.dumps(reply).encode()))
        self.end_headers()
        self.wfile.write(content)
