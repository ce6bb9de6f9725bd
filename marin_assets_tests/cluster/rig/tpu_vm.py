"""A fake TPU VM: a metadata server of its own, and the start-up script as a process."""

import contextlib
import http.server
import os
import subprocess
import sys
from pathlib import Path

import psutil

from marin_assets_tests.cluster.rig.servers import reply, serving
from marin_assets_tests.support.project import CHECKOUT

WORKER_TOKEN = "made-up-worker-token"

# How to reach the package index, and how not to reach anything else. The test's other variables stay out.
_KEPT = ("UV_", "PIP_", "SSL_", "REQUESTS_CA", "HTTPS_PROXY", "NO_PROXY", "NO_GCE", "GCSFS_", "AWS_EC2", "TPU_")
_COMPILER = ("JAX_", "XLA_", "OMP_")


class Vm:
    def __init__(self, folder, cache, metadata, slice_id, worker):
        self.guest_attributes, self._stack = {}, contextlib.ExitStack()
        values = {f"attributes/{key}": value for key, value in metadata.items()} | {
            "attributes/agent-worker-number": str(worker),
            "attributes/tpu-env": f"WORKER_ID: '{worker}'\n"
            + f"MEGASCALE_SLICE_ID: '{slice_id}'\n" * (slice_id is not None),
            "network-interfaces/0/ip": "127.0.0.1",
            "service-accounts/default/token": {"access_token": WORKER_TOKEN},
        }
        folder.mkdir(parents=True)
        script = folder / "startup-script"
        script.write_text(metadata["startup-script"])
        script.chmod(0o755)
        programs = [CHECKOUT / ".uv" / "bin", Path(sys.executable).resolve().parent, *os.get_exec_path()]
        kept = {name: value for name, value in os.environ.items() if name.upper().startswith(_KEPT + _COMPILER)}
        environment = kept | {
            "GCE_METADATA_HOST": self._stack.enter_context(serving(self._metadata_server(values))),
            "PATH": os.pathsep.join(map(str, programs)),
            "PYTHONPATH": str(Path(__file__).with_name("vm_site")),
            "HOME": str(Path.home()),
            "TMPDIR": str(folder),
            "MARIN_RESERVATIONS": str(folder / "reservations"),
            "UV_CACHE_DIR": os.environ.get("UV_CACHE_DIR") or str(Path.home() / ".cache" / "uv"),
            "XDG_CACHE_HOME": str(cache),
            "WANDB_MODE": "disabled",
        }
        with (folder / "serial.log").open("w") as log:
            command = ["bash", "-c", script]
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def _metadata_server(self, values):
        attributes = self.guest_attributes

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                path = self.path.removeprefix("/computeMetadata/v1/instance/")
                if self.headers["Metadata-Flavor"] != "Google":
                    return reply(self, 403, "Missing Metadata-Flavor")
                if self.command == "PUT" and path.startswith("guest-attributes/"):
                    value = self.rfile.read(int(self.headers["Content-Length"])).decode()
                    attributes[path.removeprefix("guest-attributes/")] = value
                    return reply(self, 200, "")
                return reply(self, 200, values[path]) if path in values else reply(self, 404, "Not Found")

            do_PUT = do_GET

            def log_message(self, *_):
                pass

        return Handler

    def power_off(self):
        if self.process.poll() is None:
            own = psutil.Process(self.process.pid)
            for process in [*own.children(recursive=True), own]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self._stack.close()
