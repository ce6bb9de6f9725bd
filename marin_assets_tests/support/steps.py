"""Small steps for tests of the store."""

import os
import signal
import time
from pathlib import Path

from marin_assets import step


@step
def write(output, *, text="hello", note=""):
    Path(output, "data.txt").write_text(text)


@step
def shout(output, *, source):
    path = Path(source)
    Path(output, "data.txt").write_text((path / "data.txt" if path.is_dir() else path).read_text().upper())


@step
def fail_while(output, *, flag, text="done"):
    Path(output, f"try-{os.getpid()}.txt").write_text(text)
    if os.path.exists(flag):
        raise ValueError("the flag is up")


@step(resume=True)
def count_tries(output, *, flag, note="", spoil=None, remove=None):
    with Path(output, "tries.txt").open("a") as file:
        file.write("x")
    if os.path.exists(flag):
        if spoil:
            Path(spoil).write_text("spoiled")
        if remove:
            os.remove(remove)
        raise ValueError("the flag is up")


@step
def meet(output, *, me, other, timeout=60.0, source=None):
    """Leave a file, and wait for another."""
    Path(me).write_text(str(os.getpid()))
    deadline = time.monotonic() + timeout
    while not os.path.exists(other) and time.monotonic() < deadline:
        time.sleep(0.02)
    Path(output, "data.txt").write_text("met" if os.path.exists(other) else "alone")


@step
def execute(output, *, code):
    exec(code, {"output": output, "os": os, "Path": Path})


@step
def execute_on(output, *, source, code, once):
    """Read all of a source twice. In between, run code, unless the file `once` is there from an earlier attempt."""

    def read():
        files = sorted(Path(source).rglob("*")) if os.path.isdir(source) else [Path(source)]
        ours = [
            file for file in files if file.is_file() and ".marin" not in file.parts and file.name != "artifact.json"
        ]
        return "+".join(file.read_text() for file in ours)

    names, texts = {"source": source, "os": os, "Path": Path}, [read()]
    is_first = not (once and os.path.exists(once))
    for part in code if is_first else ["", ""]:
        exec(part, names)
        texts.append(read() if len(texts) == 1 else "")
    if once:
        Path(once).touch()
    Path(output, "data.txt").write_text(" ".join(texts).strip())


@step(resume=True)
def die_at_first(output, *, times):
    with Path(output, "tries.txt").open("a") as file:
        file.write("x")
    if len(Path(output, "tries.txt").read_text()) <= times:
        os.kill(os.getpid(), signal.SIGKILL)
