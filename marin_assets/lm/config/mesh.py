"""The axes along which devices are laid out. Devices that differ only in the last ones are closest on the network."""

import math
from collections.abc import Mapping
from typing import NamedTuple

# Logical axis to mesh axes. Nothing but the batch is split over `slice` and `data`, so only gradients travel on them.
SHARDING = {
    "batch": ("slice", "data", "fsdp", "expert"),
    "seq": ("sequence",),
    "tokens": ("slice", "data", "fsdp", "expert", "sequence"),
    "copies": ("slice", "data"),
    "width": ("fsdp", "expert", "sequence"),
    "experts": ("expert",),
    "expert_width": ("fsdp", "sequence"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

# The logical axes of each weight's last two dimensions. Layers, norms and biases are not split.
WEIGHT_AXES: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(["embedding", "head"], ("vocab", "width")),
    **dict.fromkeys(["query", "key", "value", "query_up", "latent_up"], ("width", "heads")),
    **dict.fromkeys(["query_down", "latent_down", "router"], ("width", None)),
    **dict.fromkeys(["gate", "up"], ("width", "mlp")),
    "position_embedding": (None, "width"),
    "output": ("heads", "width"),
    "down": ("mlp", "width"),
}
_ROUTED_AXES: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(["gate", "up"], ("experts", "expert_width", "mlp")),
    "down": ("experts", "mlp", "expert_width"),
}


def weight_axes(path: str) -> tuple[str | None, ...]:
    """The logical axes of the last dimensions of a weight such as `dense.mlp.up`."""
    *parents, name = path.split(".")
    return (_ROUTED_AXES if "routed" in parents else WEIGHT_AXES).get(name, ())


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

    def shards(self, axis: str) -> int:
        return math.prod(getattr(self, name) for name in SHARDING[axis])

    def entries_held(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """By each device, of weights by path. A dimension that its devices do not divide stays whole."""

        def parts(path: str) -> int:
            named = zip(reversed(shapes[path]), reversed(weight_axes(path)), strict=False)
            return math.prod(self.shards(axis) for size, axis in named if axis and size % self.shards(axis) == 0)

        return sum(math.prod(shape) // parts(path) for path, shape in shapes.items())

    def describe(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in self._asdict().items() if size > 1)
