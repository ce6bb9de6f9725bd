"""A lease's state on a disk, with a compare-and-swap that NFS and Lustre keep atomic whatever `flock` does there.

The state is the name of the only file in a folder. Renaming that fails unless it still has the name that the caller
saw, and the file server decides. So a late listing can make a swap fail, but never makes two succeed.
"""

import contextlib
import errno
import hashlib
import json
import os
import pathlib
import re
import socket
import uuid

import psutil

from marin_assets import storage
from marin_assets.storage.buckets import Versioned

_NAME = re.compile(r"([0-9a-f-]*)_([0-9]+)_([0-9a-f]+)_[0-9a-f-]*")
"""The holder, the seconds that it allows, the heartbeat, and its machine, unless it works on several."""
_BOOT_ID = pathlib.Path("/proc/sys/kernel/random/boot_id")


def _folder(lock: str) -> str:
    return lock.removesuffix(".lock") + ".lease"


def read_versioned(lock: str) -> Versioned:
    with contextlib.suppress(FileNotFoundError):
        for match in filter(None, map(_NAME.fullmatch, os.listdir(_folder(lock)))):
            state = {"holder": match[1] or None, "seconds": int(match[2]), "beat": match[3]}
            return Versioned(match[0], json.dumps(state).encode())
    return Versioned()


def swap(lock: str, version: str | None, content: bytes) -> str | None:
    """Returns the new version, or None if the old one is no longer there."""
    folder, state = _folder(lock), json.loads(content)
    machine = "" if state.get("has_remote_workers") else "-".join(_machine_marks(lock))
    name = f"{state['holder'] or ''}_{state['seconds']}_{state['beat']}_{machine}"
    try:
        if version is None:
            _create(folder, name)
        else:
            os.rename(os.path.join(folder, version), os.path.join(folder, name))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE, errno.ENOTEMPTY, errno.EEXIST):
            raise
        # NFS reports a failure for a rename that it had to send twice.
        return name if os.path.lexists(os.path.join(folder, name)) else None
    return name


def _create(folder: str, name: str) -> None:
    """A folder can take the place of none, or of an empty one."""
    draft = pathlib.Path(f"{folder}.{uuid.uuid4().hex[:8]}")
    try:
        draft.mkdir()
        (draft / name).touch()
        with contextlib.suppress(FileNotFoundError):
            for junk in (each for each in os.listdir(folder) if not _NAME.fullmatch(each)):
                storage.remove(os.path.join(folder, junk))
        os.rename(draft, folder)
    finally:
        storage.remove(str(draft))


def new_holder() -> str:
    """It names this process, so that on this machine its death need not be waited out."""
    return "-".join([uuid.uuid4().hex[:16], str(os.getpid()), _process_mark(os.getpid())])


def has_died_here(lock: str, version: str) -> bool:
    """For a caller that has the file lock, which a holder on this machine would still have."""
    _, pid, process = version.partition("_")[0].split("-")
    return _is_from_here(lock, version) and _process_mark(int(pid)) != process


def has_settled(lock: str, version: str) -> bool:
    """Whether this machine is sure to see all that the last holder wrote. Both times are the file server's."""
    if _is_from_here(lock, version):
        return True
    os.utime(lock)
    try:
        age = os.stat(lock).st_ctime - os.stat(os.path.join(_folder(lock), version)).st_ctime
    except FileNotFoundError:
        return False
    return not 0 <= age < int(version.split("_")[1])


def _is_from_here(lock: str, version: str) -> bool:
    return not set(version.rpartition("_")[2].split("-")).isdisjoint(_machine_marks(lock))


def _machine_marks(lock: str) -> list[str]:
    """The host name outlives a reboot, and the boot's id a container. Each mount of a disk may have its own locks."""
    host = socket.gethostname()
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else host
    return [_mark(each, os.stat(lock).st_dev) for each in (host, boot)]


def _process_mark(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return _mark(process.create_time())
    return ""


def _mark(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]
