"""Fetching a file once for a whole store. Each download notes where it keeps its copy, for others to copy it from.

Notes are only hints: a copy is checked against its hash, and fetched again if it is gone or damaged. Artifacts share
no bytes on disk, so deleting or damaging one leaves the others whole.
"""

import contextlib
import posixpath
import time
from collections.abc import Callable

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.store.folder import PRIVATE, Folder
from marin_assets.artifacts.store.lease import hold_lease
from marin_assets.data.download import UNCHECKED

_POLL_SECONDS = 0.2


def fetch_once(job: Job, key: str, name: str, fetch: Callable[[], str]) -> None:
    """Put the file `name` into the job's output. `fetch` does that from outside the store, and returns its SHA-256."""
    prefix, notes = posixpath.dirname(job.cache), storage.join(job.cache, "downloads", key)
    lock = storage.join(prefix, ".locks", ".downloads", f"{key}.lock")
    with hold_lease(Folder(name, job.version, notes, lock), lambda: time.sleep(_POLL_SECONDS)):
        sha256 = _copy_from_others(prefix, notes, storage.join(job.output, name)) or fetch()
        # The file moves from the attempt's folder to the artifact's when that is committed.
        folders = [job.output, job.output.rpartition(f"/{PRIVATE}/")[0] or job.output]
        paths = [storage.join(folder, name).removeprefix(prefix + "/") for folder in folders]
        note = storage.join(notes, f"{storage.hash_json(paths[-1])[:16]}.json")
        storage.write_json(note, {"sha256": sha256, "paths": paths})


def _copy_from_others(prefix: str, notes: str, target: str) -> str | None:
    for name in storage.children(notes):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            note = storage.read_json(storage.join(notes, name))
            if any(_copy(storage.join(prefix, path), target, note["sha256"]) for path in note["paths"]):
                return note["sha256"]
    storage.remove_file(target + UNCHECKED)
    return None


def _copy(source: str, target: str, sha256: str) -> bool:
    try:
        if storage.copy_if_it_has(source, target, sha256):
            return True
        storage.copy_file(source, unchecked := target + UNCHECKED)
    except FileNotFoundError:
        return False
    if is_intact := storage.hash_once(unchecked) == sha256:
        storage.move(unchecked, target)
    return is_intact
