"""MinIO, Postgres, a Cloud Storage emulator, and a proxy that misbehaves."""

import contextlib
import functools
import http.client
import http.server
import io
import itertools
import json
import os
import re
import socket
import subprocess
import threading
import urllib.parse
import urllib.request

from marin_assets_tests.cluster.rig.programs import program
from marin_assets_tests.support.project import free_port, wait_until

MINIO_KEYS = {"AWS_ACCESS_KEY_ID": "made-up-id", "AWS_SECRET_ACCESS_KEY": "made-up-minio-secret"}


@contextlib.contextmanager
def running(command, log, **options):
    with open(log, "ab") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait()


@contextlib.contextmanager
def serving(handler, kind=http.server.ThreadingHTTPServer):
    """Gives the address of a server on loopback."""
    with type("Server", (kind,), {"request_queue_size": 256})(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True


@contextlib.contextmanager
def minio(folder, host="127.0.0.1"):
    """Gives the variables with which a client finds it. It has a bucket `store`."""
    address = f"{host}:{free_port()}"
    (folder / "data" / "store").mkdir(parents=True)
    user, password = MINIO_KEYS.values()
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    settings |= {"MINIO_SITE_REGION": "us-central1", "MINIO_CI_CD": "on", "HOME": str(folder)}
    with running([program("minio"), "server", "--address", address, folder / "data"], folder / "log", env=settings):
        wait_until(lambda: answers(f"http://{address}/minio/health/cluster"))
        yield {**MINIO_KEYS, "AWS_ENDPOINT_URL": f"http://{address}", "AWS_DEFAULT_REGION": "us-central1"}


@contextlib.contextmanager
def postgres(folder, host, password):
    """It has a user and a database `dagster`. It will not run as root, so it gets a user namespace."""
    as_other = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]
    (folder / "password").write_text(password)
    options = ["--username=dagster", "--pwfile", folder / "password", "--auth=scram-sha-256", "--no-sync"]
    options += ["--set=scram_iterations=1"]  # Dagster connects anew for nearly every query.
    subprocess.run([*as_other, program("initdb"), *options, folder / "data"], check=True, capture_output=True)
    with (folder / "data" / "pg_hba.conf").open("a") as rules:
        rules.write("host all all 0.0.0.0/0 scram-sha-256\n")
    command = [*as_other, program("postgres"), "-D", folder / "data", "-h", host, "-k", "", "-F"]
    with running(command, folder / "log"):
        create = [program("createdb"), "-h", host, "-U", "dagster", "dagster"]
        environment = {**os.environ, "PGPASSWORD": password}
        wait_until(lambda: subprocess.run(create, env=environment, capture_output=True).returncode == 0)
        yield


@contextlib.contextmanager
def gcs_emulator(*, enforces_conditions):
    """Gives the variables with which a client finds it. It has a bucket `store`.

    The emulator ignores `ifGenerationMatch`, so that is checked in front of it. It serves one request at a time.
    """
    from gcp_storage_emulator.exceptions import NotFound
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    class Handler(RequestHandler):
        def do_POST(self):
            query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
            if enforces_conditions and "ifGenerationMatch" in query:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.rfile = io.BytesIO(body)
                name = query.get("name") or json.loads(re.search(rb"\{.*\}", body)[0])["name"]
                try:
                    generation = objects.get_file_obj("store", name)["generation"]
                except NotFound:
                    generation = "0"
                if generation != query["ifGenerationMatch"]:
                    return reply(self, 412, {"error": {"code": 412, "message": "Precondition Failed"}})
            return super().do_POST()

    objects = Storage(use_memory_fs=True)
    create_bucket("store", objects)
    with serving(functools.partial(Handler, objects), http.server.HTTPServer) as address:
        yield {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "FSSPEC_GCS": json.dumps({"token": "anon", "project": "made-up"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }


def reply(handler, status, content):
    body = content.encode() if isinstance(content, str) else json.dumps(content).encode()
    handler.send_response(status)
    handler.send_header("Content-Type", "text/plain" if isinstance(content, str) else "application/json")
    handler.send_header("Content-Length", str(len(body)))
    handler.end_headers()
    handler.wfile.write(body)


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    """A subclass has `forward`, which takes every request."""

    protocol_version = "HTTP/1.1"
    own_headers = ()

    def answer(self, status, headers, content):
        self.send_response_only(status)
        headers = {"content-length": len(content)} | {name.lower(): value for name, value in headers}
        for name, value in (headers | dict(self.own_headers)).items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def do_GET(self):
        self.forward()

    do_PUT = do_POST = do_HEAD = do_DELETE = do_GET


@contextlib.contextmanager
def flaky_proxy(url):
    """Gives its address and a count of its faults. It refuses some requests, and loses the answers to others."""
    numbers, faults = itertools.count(1), {"refused": 0, "lost": 0}

    class Handler(ProxyHandler):
        own_headers = (("connection", "close"),)

        def forward(self):
            body, number = self.rfile.read(int(self.headers.get("Content-Length", 0))), next(numbers)
            self.close_connection = True
            if number % 11 == 0:
                faults["refused"] += 1
                return self.answer(503, [], b"<Error><Code>SlowDown</Code></Error>")
            with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                content = response.read()
            if number % 7 == 0:
                faults["lost"] += 1
                return self.connection.shutdown(socket.SHUT_RDWR)
            return self.answer(response.status, response.getheaders(), content)

    with serving(Handler) as address:
        yield f"http://{address}", faults
