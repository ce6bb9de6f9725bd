"""The accelerators that we know by name. Figures are the makers' own: dense bf16 FLOP/s and memory, for one chip."""

import re
from dataclasses import dataclass

_GIB = 1 << 30


@dataclass(frozen=True)
class Chip:
    pattern: str
    """Matches what JAX reports as the device's kind."""
    peak_flops: float
    memory: int
    cores: int = 1
    """How many of the number in a TPU type's name make one chip."""

    def is_kind(self, device_kind: str) -> bool:
        return re.search(self.pattern, device_kind) is not None


GPUS = {
    "A100": Chip(r"\bA100\b", 312e12, 40 * _GIB),
    "A100-80G": Chip(r"\bA100.*80G", 312e12, 80 * _GIB),
    "H100": Chip(r"\bH100\b", 989e12, 80 * _GIB),
    "H200": Chip(r"\bH200\b", 989e12, 140 * _GIB),
    "B200": Chip(r"\bB200\b", 2250e12, 180 * _GIB),
    "GB200": Chip(r"\bGB200\b", 2500e12, 186 * _GIB),
    "L4": Chip(r"\bL4\b", 121e12, 22 * _GIB),
}
TPUS = {
    "v4": Chip(r"TPU v4$", 275e12, 32 * _GIB, cores=2),
    "v5litepod": Chip(r"TPU v5(e| lite)$", 197e12, 16 * _GIB),
    "v5p": Chip(r"TPU v5p?$", 459e12, 95 * _GIB, cores=2),
    "v6e": Chip(r"TPU v6(e| lite)$", 918e12, 32 * _GIB),
}


def parse_tpu(name: str) -> tuple[Chip, int] | None:
    """The chip of a type such as `v4-128`, and how many a slice has."""
    family, _, size = name.partition("-")
    chip = TPUS.get(family)
    if chip is None or not size.isdecimal() or int(size) == 0 or int(size) % chip.cores:
        return None
    return chip, int(size) // chip.cores


def chip_of_kind(device_kind: str) -> Chip | None:
    return next((chip for chip in [*GPUS.values(), *TPUS.values()] if chip.is_kind(device_kind)), None)
