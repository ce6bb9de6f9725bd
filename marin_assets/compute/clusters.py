"""Named clusters, as `.marin.yaml` describes them. docs/clusters.md explains each key."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from marin_assets import storage
from marin_assets.accelerators import GPUS, TPUS, parse_tpu
from marin_assets.artifacts.graph.resources import REGION, ResourceConfig, check_size
from marin_assets.compute.overrides import check_overrides
from marin_assets.compute.slurm_keys import limit_minutes, sbatch_options
from marin_assets.errors import ConfigError, MarinError
from marin_assets.fields import (
    check_choice,
    check_integers,
    check_numbers,
    check_text_list,
    check_texts,
    normalize,
    reject,
)

BACKENDS = ("local", "kubernetes", "tpu-vm", "slurm")


@dataclass(frozen=True, kw_only=True)
class Region:
    prefix: str | None = None
    context: str | None = None
    dagster: str | None = None
    devices: Any = None
    """None if they are not listed, which allows any."""
    zones: Any = ()

    def __post_init__(self) -> None:
        check_texts(self, "prefix", "context", "dagster", optional=True)
        check_text_list(self, "zones")
        if self.devices is not None:
            check_text_list(self, "devices")
            normalize(self, "devices", tuple(name.upper() if name.upper() in GPUS else name for name in self.devices))
        for name in self.devices or ():
            if name not in GPUS and name not in TPUS and parse_tpu(name) is None:
                reject("each of devices", name, f"a TPU type or one of {', '.join([*GPUS, *TPUS])}")

    def has(self, resources: ResourceConfig) -> bool:
        if self.devices is None or resources.platform == "cpu":
            return True
        if resources.platform == "tpu":
            return not {resources.variant, resources.variant.partition("-")[0]}.isdisjoint(self.devices)
        return any(name in GPUS and resources.variant in (name, "auto") for name in self.devices)


@dataclass(frozen=True, kw_only=True)
class CoordinatorSize:
    cpu: float | None = None
    memory: str | None = None
    partition: str | None = None
    time_limit: Any = None

    def __post_init__(self) -> None:
        check_texts(self, "partition", optional=True)
        normalize(self, "time_limit", limit_minutes(self.time_limit))
        check_numbers(self, "cpu", optional=True)
        check_size("memory", self.memory)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str
    backend: str
    prefix: str | None = None
    regions: Mapping[str, Region] = field(default_factory=dict)
    coordinator: CoordinatorSize = CoordinatorSize()
    dagster: str | None = None
    env: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    wait_minutes: float = 60
    max_restarts: int = 100
    max_steps_at_once: int = 8

    context: str | None = None
    namespace: str | None = None
    image: str | None = None
    cloud: str = "gke"
    selectors: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    pod: Mapping[str, Any] = field(default_factory=dict)
    container: Mapping[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)

    project: str | None = None
    service_account: str | None = None
    network: Mapping[str, Any] = field(default_factory=dict)
    endpoints: Mapping[str, str] = field(default_factory=dict)

    partition: str | None = None
    account: str | None = None
    time_limit: Any = None
    options: Any = ()

    def __post_init__(self) -> None:
        check_choice(self, "backend", BACKENDS)
        check_choice(self, "cloud", ("gke", "eks", "aks", "other"))
        check_texts(self, "prefix", "context", "namespace", "image", "project", "service_account", optional=True)
        check_texts(self, "partition", "account", optional=True)
        normalize(self, "time_limit", limit_minutes(self.time_limit))
        normalize(self, "options", sbatch_options(self.options))
        check_numbers(self, "wait_minutes")
        check_integers(self, "max_restarts", minimum=0)
        check_integers(self, "max_steps_at_once")
        if self.dagster is not None and not re.match(r"https?://[^/\s]", str(self.dagster)):
            reject("dagster", self.dagster, "an address such as http://127.0.0.1:3000")
        for name in ("selectors", "pod", "container", "overrides", "network", "endpoints"):
            if not isinstance(getattr(self, name), Mapping):
                reject(name, getattr(self, name), "a section of keys and values")
        for device, labels in self.selectors.items():
            if not isinstance(labels, Mapping) or not all(isinstance(value, str) for value in labels.values()):
                reject(f"selectors.{device}", labels, "a section of node labels, with their values in quotes")
        check_overrides(self.overrides)
        for name in self.regions:
            if not REGION.fullmatch(name):
                reject("each of regions", name, "a name such as us-central1")
        for key in _REQUIRED_KEYS[self.backend]:
            if not getattr(self, key):
                raise ConfigError(f"a {self.backend} cluster needs `{key}`")

    def region(self, name: str | None) -> str | None:
        """The region that a command works in: the named one, or else the first."""
        if name and name not in self.regions:
            known = ", ".join(self.regions) or "none"
            raise MarinError(f"the cluster {self.name} has no region {name}. Its regions: {known}.")
        return name or next(iter(self.regions), None)

    def prefix_in(self, region: str | None) -> str | None:
        prefix = (self.regions[region].prefix if region else None) or self.prefix
        return prefix and storage.absolute(prefix)

    def regions_for(self, resources: ResourceConfig, home: str | None) -> list[str]:
        """Where a step may run, best first. Unless it names regions itself, it stays beside the store."""
        if not self.regions:
            return list(resources.regions)
        wanted = sorted(resources.regions or filter(None, [home]), key=lambda name: name != home)
        known = [name for name in wanted if name in self.regions]
        if not known:
            raise MarinError(
                f"it asks for the region {' or '.join(wanted)}, and the cluster {self.name} has only "
                f"{', '.join(self.regions)}"
            )
        if usable := [name for name in known if self.regions[name].has(resources)]:
            return usable
        others = [name for name, region in self.regions.items() if region.has(resources)]
        device = "GPU" if resources.variant == "auto" else resources.variant
        advice = f"It is in {', '.join(others)}: pick one with --region." if others else "Nor is it in another region."
        raise MarinError(f"the cluster {self.name} has no {device} in {' or '.join(known)}. {advice}")


_REQUIRED_KEYS = {"local": (), "kubernetes": ("image",), "tpu-vm": ("project", "regions"), "slurm": ()}
_OWN_KEYS = {
    "kubernetes": {"context", "namespace", "image", "cloud", "selectors", "pod", "container", "overrides"},
    "tpu-vm": {"project", "service_account", "network", "endpoints", "zones"},
    "slurm": {"partition", "account", "time_limit", "options"},
}


def keys_of(kind: type, backend: object) -> list[str]:
    """The keys that a section of the file may have."""
    foreign = {"name"}.union(*(keys for owner, keys in _OWN_KEYS.items() if owner != backend and backend in BACKENDS))
    return [each.name for each in dataclasses.fields(kind) if each.name not in foreign]
