"""The axes along which devices are laid out. Devices that differ only in the last ones are closest on the network."""

from typing import NamedTuple


class MeshShape(NamedTuple):
    slice: int = 1
    data: int = 1
    fsdp: int = 1
    expert: int = 1
    sequence: int = 1
    tensor: int = 1

    @property
    def batch_shards(self) -> int:
        return self.slice * self.data * self.fsdp * self.expert

    @property
    def weight_shards(self) -> int:
        """The devices that hold one copy of the weights between them."""
        return self.fsdp * self.expert * self.sequence * self.tensor

    def describe(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in self._asdict().items() if size > 1)
