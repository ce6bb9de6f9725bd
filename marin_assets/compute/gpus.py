"""A machine's GPUs, by the names that `CUDA_VISIBLE_DEVICES` takes. Finding them loads no driver."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
ALL_ACCELERATORS = "all"
"""The one unit that stands for a TPU host, or for GPUs that cannot be counted."""

_WSL_DEVICE = "dxg"


@dataclass(frozen=True)
class Gpus:
    installed: int
    usable: tuple[str, ...]
    """The indexes or UUIDs of those that this process may give out."""

    @classmethod
    def from_device_files(cls, paths: Sequence[str]) -> "Gpus":
        if any(os.path.basename(path) == _WSL_DEVICE for path in paths):
            return cls(1, (ALL_ACCELERATORS,))
        indexes = tuple(map(str, range(len(paths))))
        if not paths or VISIBLE_GPUS not in os.environ:
            return cls(len(paths), indexes)
        # CUDA stops at the first entry that names no GPU, such as -1.
        listed = map(str.strip, os.environ[VISIBLE_GPUS].split(","))
        valid = itertools.takewhile(lambda name: name in indexes or name.startswith(("GPU-", "MIG-")), listed)
        usable = tuple(dict.fromkeys(valid))
        return cls(max(len(paths), len(usable)), usable)


def may_be_same(one: str, other: str) -> bool:
    """Only the driver knows which UUID an index has. A UUID may be cut short."""
    if ALL_ACCELERATORS in (one, other) or one.isdecimal() != other.isdecimal():
        return True
    return one == other if one.isdecimal() else one.startswith(other) or other.startswith(one)
