"""Telling whether this machine already sees what another has written to a shared disk.

NFS caches attributes, listings and missing files, by default for up to a minute. One side takes a snapshot, and the
other waits until it sees as much, or else until every cache has expired. All times in it are the file server's.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator

from marin_assets.artifacts.store.folder import PRIVATE

Snapshot = dict[str, list[int]] | None
"""The change time and size of each file and folder. None if there are too many to compare."""

_MOST_PATHS = 2000


def take_snapshot(places: Iterable[str]) -> Snapshot:
    """`places` are files or folders. Drafts and an artifact's private folder are left out."""
    paths = list(itertools.islice((path for place in places for path in _walk(place)), _MOST_PATHS + 1))
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found[path] = [status.st_ctime_ns, status.st_size]
    return found if len(paths) <= _MOST_PATHS else None


def _walk(place: str) -> Iterator[str]:
    yield place
    for folder, folders, files in os.walk(place):
        folders[:] = [name for name in folders if name != PRIVATE]
        yield from (os.path.join(folder, name) for name in (*folders, *files) if not name.endswith(".partial"))


def is_visible(snapshot: Snapshot) -> bool:
    """Whether this machine sees each path as the snapshot has it, or in a later state."""
    if snapshot is None:
        return False
    # Opening a folder also makes NFS ask the server about it, which ends most waits at once.
    listings = {folder: _names(folder) for folder in sorted({os.path.dirname(path) for path in snapshot})}
    return all(_is_current(path, snapshot, listings) for path in snapshot)


def _names(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def _is_current(path: str, snapshot: dict[str, list[int]], listings: dict[str, set[str]]) -> bool:
    folder, name = os.path.split(path)
    if name not in listings[folder] and folder in snapshot:
        # It was deleted since, if its folder has changed or is deleted too. That folder is checked in its own turn.
        return _change_time(folder) != snapshot[folder][0]
    try:
        status = os.stat(path)
    except OSError:
        return False
    changed, size = snapshot[path]
    return status.st_ctime_ns > changed or (status.st_ctime_ns, status.st_size) == (changed, size)


def _change_time(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None
