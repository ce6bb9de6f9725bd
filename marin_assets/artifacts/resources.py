"""What a step asks of the machine. Resources are operational: changing them never rebuilds anything."""

import re
from dataclasses import dataclass

from marin_assets.fields import check_numbers, reject

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])i?b?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ResourceConfig:
    """Make one with `with_cpu`."""

    cpu: float | None = None
    ram: str | None = None

    def __post_init__(self) -> None:
        check_numbers(self, "cpu", optional=True)
        if self.ram is not None and not (isinstance(self.ram, str) and _SIZE.fullmatch(self.ram)):
            reject("ram", self.ram, "a size such as '512m' or '16g'")

    @classmethod
    def with_cpu(cls, *, cpu: float | None = None, ram: str | None = None) -> "ResourceConfig":
        """Run on the CPU, with `cpu` cores (by default all of them for training, else one) and `ram` set aside."""
        return cls(cpu=cpu, ram=ram)


def ram_bytes(resources: ResourceConfig) -> int:
    match = _SIZE.fullmatch(resources.ram or "")
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1)) if match else 0
