"""How a run is laid out on its devices. `plan` and the run both ask here. This imports no JAX."""

import math
from collections.abc import Callable
from typing import NamedTuple

from marin_assets.accelerators import Hardware
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.lm.config.models import TransformerConfig
from marin_assets.training.config import MeshConfig, TrainerConfig

SAFE_SHARE = 0.8
"""An estimate up to this share of a chip's memory fits, even if it is as far off as it may be."""


class Parallelism(NamedTuple):
    mesh: MeshShape
    remat: bool


def choose_parallelism(config: TrainerConfig, hardware: Hardware, memory: Callable[[Parallelism], int]) -> Parallelism:
    """Weights are split over as few hosts or slices as can hold them. Then layers are rematerialized if they must be.

    `memory` estimates the bytes on each device.
    """

    def fits(mesh: MeshShape, remat: bool) -> bool:
        return hardware.memory is not None and memory(Parallelism(mesh, remat)) <= SAFE_SHARE * hardware.memory

    # A CPU's results depend on its mesh, so it keeps the one that it was released with.
    model, is_cpu = config.model, hardware.platform == "cpu"
    width = model.hidden_dim if isinstance(model, TransformerConfig) and not is_cpu else None
    meshes = possible_meshes(config.mesh or MeshConfig(), hardware, width)
    config.microbatch_rows(hardware.platform, meshes[0].batch_shards)
    if is_cpu:
        return Parallelism(meshes[-1], bool(config.remat))
    mesh = next((each for each in meshes if fits(each, config.remat is not False)), meshes[-1])
    if config.remat is None and isinstance(model, TransformerConfig):  # We cannot rematerialize a user's model.
        return Parallelism(mesh, not fits(mesh, False))
    return Parallelism(mesh, bool(config.remat))


def possible_meshes(config: MeshConfig, hardware: Hardware, width: int | None) -> list[MeshShape]:
    """From the one that keeps the weights closest together. Giving `data` or `fsdp` leaves no choice.

    Weights are split only over a number of devices that divides the model's `width`.
    """
    slices, data, fsdp, tensor = config.shape(hardware.devices, hardware.slices)
    given = MeshShape(slices, data, fsdp, config.expert, config.sequence, tensor)
    if config.fsdp or config.data > 1:
        return [given]

    def with_fsdp(size: int) -> MeshShape:
        in_slice = math.gcd(size, fsdp)
        return given._replace(slice=slices * in_slice // size, data=fsdp // in_slice, fsdp=size)

    most, others = slices * fsdp, config.expert * config.sequence
    most = math.gcd(most, width // others) if width and width % others == 0 else most
    meshes = [with_fsdp(size) for size in range(1, most + 1) if most % size == 0]
    neighbours = math.gcd(hardware.neighbours, meshes[-1].weight_shards)
    return [mesh for mesh in meshes if mesh.weight_shards % neighbours == 0]
