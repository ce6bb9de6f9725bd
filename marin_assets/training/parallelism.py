"""How a run is laid out on its devices. `plan` and the run both ask here. This imports no JAX."""

from collections.abc import Callable
from typing import NamedTuple

from marin_assets.accelerators import Hardware
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.training.config import MeshConfig, TrainingSettings

SAFE_SHARE = 0.8
"""An estimate up to this share of a chip's memory fits, even if it is as far off as it may be."""


class Parallelism(NamedTuple):
    mesh: MeshShape
    remat: bool


def choose_parallelism(
    settings: TrainingSettings, hardware: Hardware, memory: Callable[[Parallelism], int]
) -> Parallelism:
    """Weights are split over as few hosts or slices as can hold them. Then layers are rematerialized if they must be.

    `memory` estimates the bytes on each device.
    """

    def fits(mesh: MeshShape, remat: bool) -> bool:
        return hardware.memory is not None and memory(Parallelism(mesh, remat)) <= SAFE_SHARE * hardware.memory

    meshes = possible_meshes(settings.mesh or MeshConfig(), hardware)
    settings.microbatch_rows(hardware.platform, meshes[0].batch_shards)
    if hardware.platform == "cpu":
        return Parallelism(meshes[-1], bool(settings.remat))
    mesh = next((each for each in meshes if fits(each, settings.remat is not False)), meshes[-1])
    return Parallelism(mesh, not fits(mesh, False) if settings.remat is None else settings.remat)


def possible_meshes(config: MeshConfig, hardware: Hardware) -> list[MeshShape]:
    """From the one that keeps the weights closest together. Giving `data` or `fsdp` leaves no choice."""
    slices, data, fsdp, tensor = config.shape(hardware.devices, hardware.slices)
    given = MeshShape(slices, data, fsdp, config.expert, config.sequence, tensor)
    if config.fsdp or config.data > 1:
        return [given]
    left, outer = slices * fsdp, "slice" if slices > 1 else "data"
    meshes = (given._replace(fsdp=size, **{outer: left // size}) for size in range(1, left + 1) if left % size == 0)
    return [mesh for mesh in meshes if mesh.weight_shards % hardware.neighbours == 0]
