"""What a process inside a Slurm job knows of its allocation."""

import contextlib
import ipaddress
import math
import os
import socket
import time

import psutil

from marin_assets.compute.job_request import STOP_GRACE_SECONDS
from marin_assets.compute.slurm_keys import parse_seconds

_TIME_LEFT = "MARIN_TIME_LEFT"
_CLEAN_UP_SECONDS = 60


def script_start(minutes: int | None) -> str:
    """A batch script's first lines. Only `squeue` knows of a time limit that the partition or the QOS has set."""
    return (
        "#!/bin/sh\n"
        "job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}\n"
        f'export {_TIME_LEFT}="$(squeue --noheader --jobs=$job --format=%L || echo {minutes or ""})"'
    )


def stop_time() -> float:
    """The `time.monotonic()` at which to start saving: six minutes before the limit, or a quarter of a short one.

    Slurm's own `--signal` comes up to a minute early, and reaches processes of a step that are not ready for it.
    """
    if (left := parse_seconds(os.environ.get(_TIME_LEFT, "").strip())) is None:
        return math.inf
    started = time.monotonic() - max(time.time() - psutil.Process().create_time(), 0)
    return started + left - min(STOP_GRACE_SECONDS + _CLEAN_UP_SECONDS, left / 4)


def node_address() -> str:
    """Where other nodes reach this one. Debian resolves a machine's own name to a loopback address."""
    named = []
    with contextlib.suppress(OSError):
        named = socket.gethostbyname_ex(socket.gethostname())[2]
    is_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    own = [each for name, addresses in psutil.net_if_addrs().items() if name in is_up for each in addresses]
    own_v4 = [each.address for each in own if each.family == socket.AF_INET]
    candidates = [*(address for address in named if address in own_v4), *own_v4]
    return next((address for address in candidates if not ipaddress.ip_address(address).is_loopback), "127.0.0.1")
