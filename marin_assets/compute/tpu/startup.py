#!/usr/bin/env python3
"""The start-up script of a TPU VM: install, run the host, and delete the slice if nobody else does.

It runs as root on the VM's own Python, which may be 3.10, and so uses nothing but the standard library.
"""

import base64
import contextlib
import fcntl
import hashlib
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from typing import Any

_TRIES = 6
_REPORTED_CHARACTERS = 2000  # of each end of a long error
_EVICTED_STATUS, _ORPHANED_STATUS = 75, 76


def _fetch(url: str, headers: dict[str, str], method: str = "GET", body: bytes | None = None) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    number = 0
    while True:
        number += 1
        try:
            with opener.open(urllib.request.Request(url, body, headers, method=method), timeout=30) as response:
                return response.read().decode()
        except OSError as error:
            is_final = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
            if is_final or number == _TRIES:
                raise
            time.sleep(2**number)


def _metadata(path: str, value: str | None = None) -> str:
    url = f"http://{os.environ.get('GCE_METADATA_HOST', 'metadata.google.internal')}/computeMetadata/v1/instance/{path}"
    headers = {"Metadata-Flavor": "Google"}
    return _fetch(url, headers) if value is None else _fetch(url, headers, "PUT", value.encode())


def _call(url: str, method: str = "GET") -> Any:
    token = json.loads(_metadata("service-accounts/default/token"))["access_token"]
    return json.loads(_fetch(url, {"Authorization": f"Bearer {token}"}, method))


def _read_secret(url: str) -> dict[str, str]:
    try:
        return json.loads(base64.b64decode(_call(url)["payload"]["data"]))
    except OSError as error:
        raise OSError(f"its service account cannot read its secret from Secret Manager ({error})") from None


def _run(command: list[str], environment: dict[str, str], what: str) -> int:
    ended = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if ended.returncode not in (0, _EVICTED_STATUS, _ORPHANED_STATUS):
        raise OSError(f"{what} ended with status {ended.returncode}:\n{ended.stderr.decode(errors='replace').strip()}")
    return ended.returncode


def _install(job: dict[str, Any], environment: dict[str, str]) -> str:
    """Returns the Python of an environment with marin-assets' dependencies. A VM that restarts finds it there."""
    home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "/var/cache", "marin-assets")
    key = hashlib.sha256(json.dumps([job["python"], job["requirements"], job["constraints"]]).encode()).hexdigest()
    folder, pins = home / f"env-{key[:12]}", home / "constraints.txt"
    python = str(folder / "bin" / "python")
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            uv = shutil.which("uv") or str(home / "uv" / "bin" / "uv")
            if not os.path.exists(uv):
                _run(
                    [sys.executable, "-m", "pip", "install", "-q", "--target", str(home / "uv"), "uv"],
                    environment,
                    "pip",
                )
            pins.write_text("\n".join(job["constraints"]))
            _run(
                [uv, "venv", "-q", "--clear", "--no-project", "--python", job["python"], str(folder)], environment, "uv"
            )
            options = ["-q", "--compile-bytecode", "--python", python, "--constraints", str(pins)]
            _run([uv, "pip", "install", *options, *job["requirements"]], environment, "uv")
            (folder / "ready").touch()
    return python


def _place(job: dict[str, Any]) -> dict[str, str]:
    found = re.search(r"^MEGASCALE_SLICE_ID: *\'?(\d+)", _metadata("attributes/tpu-env"), re.MULTILINE)
    rank = (int(found[1]) if found else 0) * job["hosts"] + int(_metadata("attributes/agent-worker-number"))
    return {"MARIN_FIRST_RANK": str(rank), "MARIN_HOST_IP": _metadata("network-interfaces/0/ip"), "MARIN_WATCHDOG": "1"}


def _report(error: Exception, secrets: dict[str, str]) -> None:
    # This script runs before the package is installed, so it hides broadly: any user or query of a URL.
    text = re.sub(r"(?<=://)\S{1,2000}@", "[hidden]@", str(error))
    text = re.sub(r"([?&][\w.%-]{1,100}=)[^&\s]+", r"\1[hidden]", text)
    for value in sorted((value for value in secrets.values() if len(value) >= 8), key=len, reverse=True):
        text = text.replace(value, "[hidden]")
    print(text, file=sys.stderr)
    # uv names the package first and the cause last, with a build's whole log between them.
    if len(text) > 2 * _REPORTED_CHARACTERS:
        text = f"{text[:_REPORTED_CHARACTERS]}\n[...]\n{text[-_REPORTED_CHARACTERS:]}"
    with contextlib.suppress(OSError):
        _metadata("guest-attributes/marin/error", text)


def main() -> None:
    job = json.loads(_metadata("attributes/marin-job"))
    secrets: dict[str, str] = {}
    try:
        secrets = _read_secret(job["secret"])
        environment = {"HOME": os.path.expanduser("~"), **os.environ, **secrets, **_place(job)}
        if _run([_install(job, environment), *job["arguments"]], environment, "the worker's host") == _EVICTED_STATUS:
            return  # The VM is going down.
    except Exception as error:
        _report(error, secrets)
        time.sleep(job["linger"])  # A coordinator that is alive reads the report, and deletes the slice itself.
    # The host ends only once its coordinator is gone or done with it. Until all VMs are up, a delete is refused.
    while True:
        try:
            _call(job["resource"] + "?force=true", "DELETE")
            return
        except OSError as error:
            print(f"cannot delete this slice yet: {error}", file=sys.stderr)
            time.sleep(job["linger"] / 10)


if __name__ == "__main__":
    main()
