"""The `overrides` of a Kubernetes cluster: what is added to the Jobs of one platform or device."""

import re
from collections.abc import Mapping
from typing import Any

from marin_assets.accelerators import GPUS, TPUS, parse_tpu
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.errors import ConfigError
from marin_assets.fields import reject

_METADATA_KEYS = ("labels", "annotations")
_KEYS = (*_METADATA_KEYS, "pod", "container")


def check_overrides(overrides: Mapping[str, Any]) -> None:
    for device, sections in overrides.items():
        word, place = device.lower(), f"overrides.{device}"
        is_gpu = re.sub(r"x[1-9]\d*$", "", word).upper() in GPUS
        if not (is_gpu or word in ("cpu", "gpu", "tpu", *TPUS) or parse_tpu(word)):
            reject("each of overrides", device, "cpu, gpu, tpu, or a device such as H100, H100x8, v6e or v6e-16")
        # No value is quoted: a container's `env` may hold a secret.
        if not isinstance(sections, Mapping) or not set(sections) <= set(_KEYS):
            raise ConfigError(f"{place} must be a section with any of {', '.join(_KEYS)}")
        for key, section in sections.items():
            if not isinstance(section, Mapping):
                raise ConfigError(f"{place}.{key} must be a section of keys and values")
            if key in _METADATA_KEYS and not all(isinstance(value, str) for value in section.values()):
                raise ConfigError(f"the values of {place}.{key} must be text. Put them in quotes.")


def overrides_for(overrides: Mapping[str, Any], resources: ResourceConfig, key: str) -> list[Mapping[str, Any]]:
    """The sections under `key` that apply to a step, from the widest to the narrowest."""
    names = [resources.platform]
    if tpu := parse_tpu(resources.variant):
        names += [tpu.family, resources.variant]
    elif resources.platform == "gpu":
        names += [resources.variant.lower(), f"{resources.variant.lower()}x{resources.count}"]
    return [each.get(key, {}) for name in names for device, each in overrides.items() if device.lower() == name]
