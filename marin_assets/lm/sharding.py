"""One mesh for data, fully sharded, expert, sequence and tensor parallelism. `config.mesh` has the table of axes."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from marin_assets.accelerators import Hardware
from marin_assets.lm.config.mesh import SHARDING, MeshShape, weight_axes
from marin_assets.lm.devices import first_device

KEPT = "kept"
"""Names what an accelerator or a `Runtime.lean` pass keeps for the gradient. The rest is cheap to compute again."""


def make_mesh(shape: MeshShape, devices: Sequence[Any]) -> Mesh:
    """GPUs come host by host, so the last axes stay within one. TPUs are laid out to follow their wiring."""
    if devices[0].platform != "tpu":
        return Mesh(np.array(devices).reshape(shape), shape._fields)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), shape._fields)
    # Weights that do not fit one slice are split over several.
    across = MeshShape(slice=shape.slice, fsdp=slices // shape.slice)
    within = shape._replace(slice=1, fsdp=shape.fsdp // across.fsdp)
    arranged = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(arranged, shape._fields)


@dataclass(frozen=True)
class Runtime:
    """Where and how a model computes. By default: on one device, in f32, with plain attention."""

    mesh: Mesh = field(default_factory=lambda: make_mesh(MeshShape(), [first_device()]))
    platform: str = field(default_factory=jax.default_backend)
    precision: str = "f32"
    attention: str = "xla"
    experts: str = "xla"
    """The kernel for the experts' grouped products."""
    interprets: bool = False
    """Whether the devices are CPUs that stand in for the `platform`, with its kernels in Pallas's interpreter."""
    hardware: Hardware | None = None
    remat: bool = False
    lean: bool = False
    """Whether the backward pass is the one tuned for deep models on a CPU, which keeps little and transposes less.

    It rounds otherwise, so pretraining, whose results are released, does without it.
    """
    kernels: bool = False
    """Whether products, attention and the head use our kernels for CPUs. Only `lm.cpu.build.with_kernels` sets it."""
    skips_targets: bool = False
    """Whether the head leaves out the positions whose target is negative. Their log-probabilities are 0."""

    @property
    def dtype(self) -> Any:
        return jnp.float32 if self.precision == "f32" else jnp.bfloat16

    def shards(self, axis: str) -> int:
        return math.prod(self.mesh.shape[name] for name in SHARDING[axis])

    def spec(self, shape: Sequence[int], *axes: str | None) -> PartitionSpec:
        """`axes` name the last dimensions. One that its devices do not divide stays whole."""
        names = [*[None] * (len(shape) - len(axes)), *axes]
        is_split = [name is not None and size % self.shards(name) == 0 for name, size in zip(names, shape, strict=True)]
        return PartitionSpec(
            *(SHARDING[name] if name and split else None for name, split in zip(names, is_split, strict=True))
        )

    def sharding(self, shape: Sequence[int] = (), *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(shape, *axes))

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(x.shape, *axes))

    def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Run `function` on each device's own part of its arguments."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def sum_over(self, axis: str, x: Any) -> Any:
        """Inside `per_device`: the sum over the devices that share out a logical axis."""
        return x if self.shards(axis) == 1 else jax.lax.psum(x, SHARDING[axis])

    def weight_shardings(self, model: Any, *, by_name: bool) -> Any:
        """A model of the user's own has other names, so each of its matrices is split along its longest dimension."""

        def of_weight(path: tuple[Any, ...], weight: Any) -> NamedSharding:
            if by_name:
                return self.sharding(weight.shape, *weight_axes(jax.tree_util.keystr(path, simple=True, separator=".")))
            sizes = [size if size % self.shards("width") == 0 else 0 for size in weight.shape]
            longest = int(np.argmax(sizes)) if weight.ndim > 1 else None
            return self.sharding(weight.shape, *("width" if axis == longest else None for axis in range(weight.ndim)))

        return jax.tree.map_with_path(of_weight, model)

    def lower(self, jitted: Any, *arguments: Any) -> jax.stages.Lowered:
        """For the runtime's platform. The arguments may be shapes, and the devices absent."""
        platform = "cpu" if self.interprets else self.platform.replace("gpu", "cuda")
        # Pallas asks the surrounding mesh which chip it is lowering for.
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh) if platform != "cpu" else contextlib.nullcontext():
            return jitted.trace(*arguments).lower(lowering_platforms=(platform,))

    def compile(self, lowered: jax.stages.Lowered, options: Mapping[str, Any] | None = None) -> jax.stages.Compiled:
        """Without a GPU to time kernels on, the compiler takes its first choice of each."""
        is_absent = self.platform == "gpu" and jax.default_backend() == "cpu" and not self.interprets
        untimed: dict[str, Any] = {"xla_gpu_autotune_level": 0} if is_absent else {}
        return lowered.compile({**(options or {}), **untimed} or None)

    def by_rows(self, shape: Sequence[int]) -> NamedSharding:
        return self.sharding(shape, "batch", *[None] * (len(shape) - 1))

    def own_rows(self, count: int) -> list[int]:
        """Those of a batch of `count` rows that this process's devices hold."""
        indices, every_row = self.by_rows((count,)).addressable_devices_indices_map((count,)).values(), range(count)
        return sorted({row for index in indices if index for row in every_row[index[0]]})

    def place_rows(self, count: int, read: Callable[[list[int]], Any]) -> Any:
        """A tree of arrays with `count` rows, split by batch. `read` is asked only for this process's rows."""
        rows, every_row = self.own_rows(count), range(count)

        def place(local: np.ndarray) -> jax.Array:
            def part(index: Any) -> np.ndarray:
                return local[np.searchsorted(rows, every_row[index[0]])]

            shape = (count, *local.shape[1:])
            return jax.make_array_from_callback(shape, self.by_rows(shape), part)

        return jax.tree.map(place, read(rows))


def full_precision(runtime: Runtime) -> contextlib.AbstractContextManager[Any]:
    """Left alone, GPUs and TPUs round the operands of an f32 product."""
    is_needed = runtime.precision == "f32" and runtime.platform != "cpu"
    return jax.default_matmul_precision("highest") if is_needed else contextlib.nullcontext()
