"""The options of `sbatch` that ask for a step's resources."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from marin_assets.accelerators import GPUS
from marin_assets.artifacts.graph.resources import ResourceConfig, size_bytes
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.slurm.commands import run_command
from marin_assets.compute.slurm_keys import parse_seconds
from marin_assets.errors import MarinError

_DEFAULT_MEGABYTES = 4096
_GPU_STEPS_SHARE = 0.75
"""Of the cores and memory that go with its GPUs. Sites keep some of a node for the system."""
_ASKS_FOR_GPUS = re.compile(r"--gpus\b|--gres=.*gpu")
_CONCERNS_GPUS = re.compile(r"--[a-z-]*gpu|--gres=.*gpu")
_SETS_CORES = re.compile(r"--cpus-per-")
_SETS_MEMORY = re.compile(r"--mem(=|-per-)")


@dataclass(frozen=True)
class NodeKind:
    partition: str
    seconds: int | None
    """The partition's time limit."""
    cores: int
    megabytes: int
    gpus: dict[str, int]
    """By the site's name for their type, which may be empty."""


def node_kinds(partitions: str | None) -> list[NodeKind]:
    """Those of some partitions, or else of the default one."""
    kinds = []
    for line in run_command("sinfo", "--noheader", "--all", "--exact", "--format=%P|%l|%c|%m|%G").splitlines():
        partition, limit, cores, megabytes, gres = line.split("|")
        if partition.removesuffix("*") in partitions.split(",") if partitions else partition.endswith("*"):
            found = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?([0-9]+)(?=$|[,(])", gres)
            gpus = {name: int(count) for name, count in found}
            sizes = int(cores.rstrip("+")), int(megabytes.rstrip("+"))
            kinds.append(NodeKind(partition.removesuffix("*"), parse_seconds(limit), *sizes, gpus))
    return kinds


def check_time_limit(whose: str, minutes: int | None, nodes: Sequence[NodeKind]) -> None:
    """Slurm takes a job that asks for too long, and leaves it pending for ever."""
    if nodes and all(node.seconds and node.seconds < 60 * (minutes or 0) for node in nodes):
        longest = max(node.seconds or 0 for node in nodes) // 60
        raise MarinError(f"the {whose}'s `time_limit` is over its partition's, which is {longest} minutes. Lower it.")


def place_options(cluster: Cluster, partition: str | None, minutes: int | None) -> list[str]:
    values = {"partition": partition, "account": cluster.account, "time": minutes}
    return [f"--{name}={value}" for name, value in values.items() if value]


def size_options(resources: ResourceConfig, given: Sequence[str], nodes: Sequence[NodeKind]) -> list[str]:
    """For each task. What the resources name wins over the cluster's `options`, and those over our defaults."""
    options, cores = list(given), 1
    megabytes = _DEFAULT_MEGABYTES if any(node.megabytes > _DEFAULT_MEGABYTES for node in nodes) else 0
    if resources.platform != "gpu":
        options = _without(_CONCERNS_GPUS, options)
    else:
        kind = ""
        if not any(map(_ASKS_FOR_GPUS.match, options)):
            kind = _gpu_type(resources, nodes)
            options.append(f"--gpus-per-node={kind}{':' * bool(kind)}{resources.count}")
        counts = [(node, sum(node.gpus.values())) for node in nodes if not kind or kind in node.gpus]
        shares = [
            (node, _GPU_STEPS_SHARE * resources.count / count) for node, count in counts if count >= resources.count
        ]
        cores = max(1, min((int(node.cores * share) for node, share in shares), default=1))
        megabytes = min((int(node.megabytes * share) for node, share in shares), default=megabytes)
    if resources.cpu or not any(map(_SETS_CORES.match, options)):
        options = [*_without(_SETS_CORES, options), f"--cpus-per-task={math.ceil(resources.cpu or cores)}"]
    if resources.ram or (megabytes and not any(map(_SETS_MEMORY.match, options))):
        options = [
            *_without(_SETS_MEMORY, options),
            f"--mem={math.ceil(size_bytes(resources.ram) / 2**20) or megabytes}M",
        ]
    return options


def _without(pattern: re.Pattern[str], options: Sequence[str]) -> list[str]:
    return [option for option in options if not pattern.match(option)]


def _gpu_type(resources: ResourceConfig, nodes: Sequence[NodeKind]) -> str:
    """Each site names its types, such as `h100` or `nvidia_h100_80gb_hbm3`, or leaves them unnamed."""
    names = sorted({name for node in nodes for name in node.gpus})
    if nodes and not names:
        raise MarinError(
            f"it asks for a GPU, and the partition {nodes[0].partition} has none. "
            "Add one that has to the cluster's `partition`, as in `partition: cpu,gpu`."
        )
    if resources.variant == "auto":
        return ""
    chip = GPUS[resources.variant]
    if fitting := [name for name in names if chip.is_kind(_as_device_kind(name))]:
        return max(fitting, key=lambda name: max(node.gpus.get(name, 0) for node in nodes) >= resources.count)
    if names and all(any(each.is_kind(_as_device_kind(name)) for each in GPUS.values()) for name in names):
        raise MarinError(
            f"it asks for {resources.variant} GPUs, and Slurm lists only {', '.join(names)}. "
            f"If one of those is right, add --gpus-per-node=TYPE:{resources.count} to the cluster's `options`."
        )
    return ""  # The names say nothing, so it is the worker that checks what it got.


def _as_device_kind(name: str) -> str:
    return re.sub(r"[_-]|(?<=RTX)(?=[0-9A])", " ", name.upper())
