"""What a step asks of the machine. Resources are operational: changing them never rebuilds anything."""

import re
from dataclasses import dataclass

from marin_assets.accelerators import GPUS, TPUS, Chip, parse_tpu
from marin_assets.fields import check_choice, check_integers, check_numbers, check_texts, normalize, reject

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])i?b?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ResourceConfig:
    """Make one with `with_cpu`, `with_gpu` or `with_tpu`."""

    platform: str = "cpu"
    variant: str = "auto"
    count: int = 1
    replicas: int = 1
    slice_count: int = 1
    cpu: float | None = None
    ram: str | None = None

    def __post_init__(self) -> None:
        check_choice(self, "platform", ("cpu", "gpu", "tpu"))
        check_texts(self, "variant")
        check_integers(self, "count", "replicas", "slice_count")
        check_numbers(self, "cpu", optional=True)
        if self.ram is not None and not (isinstance(self.ram, str) and _SIZE.fullmatch(self.ram)):
            reject("ram", self.ram, "a size such as '512m' or '16g'")
        if self.platform == "gpu" and self.variant != "auto":
            normalize(self, "variant", self.variant.upper())
            check_choice(self, "variant", ("auto", *GPUS))
        if self.platform == "tpu" and parse_tpu(self.variant) is None:
            reject("variant", self.variant, f"a TPU type such as 'v6e-4', of the families {', '.join(TPUS)}")

    @classmethod
    def with_cpu(cls, *, cpu: float | None = None, ram: str | None = None, replicas: int = 1) -> "ResourceConfig":
        """Run on the CPU, with `cpu` cores (by default all of them for training, else one) and `ram` set aside.

        Training runs in `replicas` processes, each with these resources.
        """
        return cls(cpu=cpu, ram=ram, replicas=replicas)

    @classmethod
    def with_gpu(
        cls,
        variant: str = "auto",
        count: int = 1,
        *,
        cpu: float | None = None,
        ram: str | None = None,
        replicas: int = 1,
    ) -> "ResourceConfig":
        """Run on `count` GPUs in each process: of a kind such as `"H100"`, or of any."""
        return cls(platform="gpu", variant=variant, count=count, cpu=cpu, ram=ram, replicas=replicas)

    @classmethod
    def with_tpu(
        cls, variant: str, *, slice_count: int = 1, cpu: float | None = None, ram: str | None = None
    ) -> "ResourceConfig":
        """Run on `slice_count` slices of a type such as `"v6e-4"`."""
        return cls(platform="tpu", variant=variant, slice_count=slice_count, cpu=cpu, ram=ram)


def ram_bytes(resources: ResourceConfig) -> int:
    match = _SIZE.fullmatch(resources.ram or "")
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1)) if match else 0


def requested_devices(resources: ResourceConfig) -> tuple[Chip | None, int]:
    """The kind of chip, if it is a known one, and the number of devices over all processes."""
    if resources.platform == "tpu" and (tpu := parse_tpu(resources.variant)):
        return tpu[0], tpu[1] * resources.slice_count
    return GPUS.get(resources.variant), resources.count * resources.replicas
