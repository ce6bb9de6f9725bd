"""What a step asks of the machine. Resources are operational: changing them never rebuilds anything."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from marin_assets.accelerators import GPUS, TPUS, Chip, Hardware, parse_tpu, usable_memory
from marin_assets.fields import (
    check_choice,
    check_integers,
    check_numbers,
    check_text_list,
    check_texts,
    normalize,
    reject,
    suggests_keywords,
)

REGION = re.compile(r"[a-z][a-z0-9-]{0,62}")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])i?b?", re.IGNORECASE)
_TPU_TYPES = f"a TPU type that exists, such as 'v6e-4' or 'v4-128', of the families {', '.join(TPUS)}"


class Placement(TypedDict, total=False):
    """What any kind of resources may add. `cpu`, `ram` and `disk` are for each process."""

    cpu: float | None
    ram: str | None
    disk: str | None
    regions: str | Sequence[str] | None
    spot: bool


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class ResourceConfig:
    """The hardware that a step runs on. It is not part of the recipe, so changing it rebuilds nothing.

    Make one with `with_cpu`, `with_gpu`, `with_tpu` or `with_device`, and pass it as a step's `resources`.

    Args:
        platform: "cpu", "gpu" or "tpu".
        variant: The kind of GPU, such as "H100", or "auto" for any. For TPUs, the type of a slice, such as "v6e-4".
        count: The number of GPUs for each process.
        replicas: The number of processes or pods, on CPUs and GPUs.
        slice_count: The number of TPU slices.
        cpu: The cores for each process. On this machine, it only decides which steps run side by side.
        ram: The memory for each process, such as "16g". A pod is limited to it. On this machine it is like `cpu`.
        disk: The scratch disk for each process on a cluster, such as "100g".
        regions: The cluster's regions that the step may run in. By default the region of the store.
        spot: Use cheaper machines that may be preempted. The step then restarts from its last saved state.

    Example:
        resources = ResourceConfig.with_gpu("H100", 8, ram="256g")
    """

    platform: str = "cpu"
    variant: str = "auto"
    count: int = 1
    replicas: int = 1
    slice_count: int = 1
    cpu: float | None = None
    ram: str | None = None
    disk: str | None = None
    regions: Any = ()
    spot: bool = False

    def __post_init__(self) -> None:
        check_choice(self, "platform", ("cpu", "gpu", "tpu"))
        check_texts(self, "variant")
        check_integers(self, "count", "replicas", "slice_count")
        check_numbers(self, "cpu", optional=True)
        check_choice(self, "spot", (False, True))
        check_size("ram", self.ram)
        check_size("disk", self.disk)
        check_text_list(self, "regions")
        if not all(map(REGION.fullmatch, self.regions)):
            reject("regions", self.regions, "names of regions, such as 'us-central1'")
        if self.platform == "gpu" and self.variant != "auto":
            normalize(self, "variant", self.variant.upper())
            if self.variant not in GPUS:
                reject("variant", self.variant, f"one of {', '.join(GPUS)}, or 'auto' for any other GPU")
        if self.platform == "tpu" and parse_tpu(self.variant) is None:
            reject("variant", self.variant, _TPU_TYPES)

    @classmethod
    def with_cpu(cls, *, replicas: int = 1, **placement: Unpack[Placement]) -> "ResourceConfig":
        """Run on the CPU, even where there is a GPU.

        Args:
            replicas: The number of processes or pods. Training, downloading, curation and tokenizing use them all,
                and so does a `@step` that takes a `StepContext`.
            **placement: Any of `cpu=4`, `ram="16g"` and `disk="100g"` for each process, `regions=["us-east5"]` of a
                cluster, and `spot=True` for cheaper machines that may be preempted.

        Example:
            resources = ResourceConfig.with_cpu(cpu=4, ram="16g")
        """
        return cls(replicas=replicas, **placement)

    @classmethod
    def with_gpu(
        cls, variant: str = "auto", count: int = 1, *, replicas: int = 1, **placement: Unpack[Placement]
    ) -> "ResourceConfig":
        """Run on GPUs. Where there are none, the step fails: it never falls back to the CPU.

        Args:
            variant: A kind such as "A100", "A100-80G", "H100", "B200", "L40S", "A6000" or "RTX4090", or "auto" for any.
            count: The number of GPUs for each process.
            replicas: The number of processes or pods that train together.
            **placement: Any of `cpu=4`, `ram="16g"` and `disk="100g"` for each process, `regions=["us-east5"]` of a
                cluster, and `spot=True` for cheaper machines that may be preempted.

        Example:
            sixteen_gpus = ResourceConfig.with_gpu("H100", 8, replicas=2)
        """
        return cls(platform="gpu", variant=variant, count=count, replicas=replicas, **placement)

    @classmethod
    def with_tpu(cls, variant: str, *, slice_count: int = 1, **placement: Unpack[Placement]) -> "ResourceConfig":
        """Run on TPUs. A type with several hosts, or more than one slice, needs a cluster.

        Args:
            variant: The type of a slice: "v4-N", "v5litepod-N", "v5p-N" or "v6e-N".
            slice_count: The number of slices that train together.
            **placement: Any of `cpu=4`, `ram="16g"` and `disk="100g"` for each process, `regions=["us-east5"]` of a
                cluster, and `spot=True` for cheaper machines that may be preempted.

        Example:
            resources = ResourceConfig.with_tpu("v6e-4", spot=True)
        """
        return cls(platform="tpu", variant=variant, slice_count=slice_count, **placement)

    @classmethod
    def with_device(cls, name: str, **placement: Unpack[Placement]) -> "ResourceConfig":
        """Run on the hardware that one word names, such as the value of a flag or an environment variable.

        Args:
            name: "cpu", a kind and number of GPUs such as "h100x8", or a TPU type such as "v6e-4".
            **placement: Any of `cpu=4`, `ram="16g"` and `disk="100g"` for each process, `regions=["us-east5"]` of a
                cluster, and `spot=True` for cheaper machines that may be preempted.

        Example:
            resources = ResourceConfig.with_device("h100x8", ram="256g")
        """
        word = str(name).lower()
        variant, _, count = word.upper().rpartition("X")
        if variant in GPUS and count.isdecimal():
            return cls.with_gpu(variant, int(count), **placement)
        if word != "cpu" and parse_tpu(word) is None:
            reject("device", name, f"'cpu', GPUs such as 'h100x8' (of {', '.join(GPUS).lower()}), or {_TPU_TYPES}")
        return cls.with_cpu(**placement) if word == "cpu" else cls.with_tpu(word, **placement)


def check_size(name: str, size: object) -> None:
    if size is not None and not (isinstance(size, str) and size_bytes(size)):
        reject(name, size, "a size such as '512m' or '16g'")


def size_bytes(size: str | None) -> int:
    match = _SIZE.fullmatch(size or "")
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1)) if match else 0


def requested_devices(resources: ResourceConfig) -> tuple[Chip | None, int]:
    """The kind of chip, if it is a known one, and the number of devices over all processes."""
    if tpu := parse_tpu(resources.variant):
        return tpu.chip, tpu.chips * resources.slice_count
    return GPUS.get(resources.variant), resources.count * resources.replicas


def requested_hardware(resources: ResourceConfig) -> Hardware:
    (chip, devices), platform = requested_devices(resources), resources.platform
    neighbours = devices // resources.slice_count if platform == "tpu" else resources.count
    return Hardware(platform, devices, neighbours, resources.slice_count, chip, usable_memory(platform, chip))


def machine_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_processes(resources: ResourceConfig) -> int:
    tpu = parse_tpu(resources.variant)
    return tpu.hosts * resources.slice_count if tpu else resources.replicas
