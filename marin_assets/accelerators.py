"""The accelerators that we know by name. Figures are the makers' own: dense bf16 FLOP/s and memory, for one chip."""

import re
from dataclasses import dataclass

_GIB = 1 << 30
GPU_MEMORY_SHARE = 0.9
"""What JAX is told to take of a GPU. The rest is for NCCL and the driver."""
USABLE_SHARE = {"gpu": GPU_MEMORY_SHARE - 0.02, "tpu": 0.95}
"""Of the maker's figure, which is a little more than a chip reports."""


@dataclass(frozen=True)
class Chip:
    pattern: str
    """Matches what JAX reports as the device's kind."""
    peak_flops: float
    memory: int
    capability: int = 0
    """A GPU's compute capability, such as 86 for 8.6."""
    cores: int = 1
    """How many of the number in a TPU type's name make one chip."""
    per_host: int = 8
    """The most that one machine has."""

    def is_kind(self, device_kind: str) -> bool:
        return re.search(self.pattern, device_kind) is not None


GPUS = {
    "A100": Chip(r"\bA100\b", 312e12, 40 * _GIB, 80, per_host=16),
    "A100-80G": Chip(r"\bA100.*80G", 312e12, 80 * _GIB, 80),
    "H100": Chip(r"\bH100\b", 989e12, 80 * _GIB, 90),
    "H200": Chip(r"\bH200\b", 989e12, 140 * _GIB, 90),
    "B200": Chip(r"\bB200\b", 2250e12, 180 * _GIB, 100),
    "GB200": Chip(r"\bGB200\b", 2500e12, 186 * _GIB, 100, per_host=4),
    "L4": Chip(r"\bL4\b", 121e12, 22 * _GIB, 89),
    "L40": Chip(r"\bL40\b", 181e12, 45 * _GIB, 89),
    "L40S": Chip(r"\bL40S\b", 362e12, 45 * _GIB, 89),
    "A10": Chip(r"\bA10\b", 125e12, 22 * _GIB, 86),
    "A10G": Chip(r"\bA10G\b", 70e12, 22 * _GIB, 86),
    "A30": Chip(r"\bA30\b", 165e12, 24 * _GIB, 80),
    "A40": Chip(r"\bA40\b", 150e12, 45 * _GIB, 86),
    "A5000": Chip(r"\bA5000\b", 111e12, 24 * _GIB, 86),
    "A6000": Chip(r"\bA6000\b", 155e12, 48 * _GIB, 86),
    "GH200": Chip(r"\bGH200\b", 989e12, 95 * _GIB, 90, per_host=4),
    "RTX3090": Chip(r"\bRTX 3090\b", 71e12, 24 * _GIB, 86),
    "RTX4090": Chip(r"\bRTX 4090\b", 165e12, 24 * _GIB, 89),
    "RTX5090": Chip(r"\bRTX 5090\b", 210e12, 32 * _GIB, 120),
    # These two have no bf16 units, so their figures are for f16.
    "T4": Chip(r"\bT4\b", 65e12, 15 * _GIB, 75),
    "V100": Chip(r"\bV100\b", 125e12, 16 * _GIB, 70),
}
TPUS = {
    "v4": Chip(r"TPU v4$", 275e12, 32 * _GIB, cores=2, per_host=4),
    "v5litepod": Chip(r"TPU v5(e| lite)$", 197e12, 16 * _GIB),
    "v5p": Chip(r"TPU v5p?$", 459e12, 95 * _GIB, cores=2, per_host=4),
    "v6e": Chip(r"TPU v6(e| lite)$", 918e12, 32 * _GIB),
}


_FLAT_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_SMALL_CUBOIDS = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4"}
_MOST_CHIPS = {"v4": 4096, "v5p": 6144}


@dataclass(frozen=True)
class TpuSlice:
    family: str
    chips: int
    topology: str

    @property
    def chip(self) -> Chip:
        return TPUS[self.family]

    @property
    def hosts(self) -> int:
        return 1 if self.chips <= self.chip.per_host else self.chips // 4


def parse_tpu(name: str) -> TpuSlice | None:
    """A type such as `v4-128`, if slices of that size exist."""
    family, _, size = name.partition("-")
    if family not in TPUS or not re.fullmatch(r"[1-9][0-9]{0,4}", size) or int(size) % TPUS[family].cores:
        return None
    chips = int(size) // TPUS[family].cores
    topology = _cuboid(chips, _MOST_CHIPS[family]) if family in _MOST_CHIPS else _FLAT_TOPOLOGIES.get(chips)
    return TpuSlice(family, chips, topology) if topology else None


def _cuboid(chips: int, most: int) -> str | None:
    """Large slices are made of 4x4x4 cubes. This stacks them as evenly as they go."""
    if chips % 64 or chips > most:
        return _SMALL_CUBOIDS.get(chips)
    cubes = chips // 64
    stacks = [(a, b, cubes // (a * b)) for a in range(1, 6) for b in range(a, 11) if cubes % (a * b) == 0]
    return "x".join(str(4 * side) for side in sorted(min(stacks, key=sum)))


def chip_of_kind(device_kind: str) -> Chip | None:
    """The most specific match: an A100 of 80 GB is an A100 too."""
    matches = (chip for chip in [*GPUS.values(), *TPUS.values()] if chip.is_kind(device_kind))
    return max(matches, key=lambda chip: len(chip.pattern), default=None)


def usable_memory(platform: str, chip: Chip | None) -> int | None:
    return int(USABLE_SHARE[platform] * chip.memory) if chip else None


@dataclass(frozen=True)
class Hardware:
    """What a run's layout depends on."""

    platform: str
    devices: int
    neighbours: int
    """How many devices share fast links: those of a host, or for TPUs those of a slice."""
    slices: int = 1
    chip: Chip | None = None
    memory: int | None = None
    """The bytes that JAX can use on each accelerator, if that is known."""
