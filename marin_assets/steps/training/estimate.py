"""What a training run would take, for `plan`. This imports no JAX, and uses the network only for `--compile`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from marin_assets import storage
from marin_assets.accelerators import USABLE_SHARE, Hardware
from marin_assets.artifacts.graph.pointers import Pointer, as_path
from marin_assets.artifacts.graph.recipe import Estimate
from marin_assets.artifacts.graph.resources import ResourceConfig, requested_hardware, size_bytes
from marin_assets.data.step_draws import StepDraws
from marin_assets.errors import MarinError
from marin_assets.inference.model_files import HF_FOLDER
from marin_assets.lm.config.models import TransformerConfig
from marin_assets.lm.estimates import count_parameters
from marin_assets.steps.sources.hub import means_hub
from marin_assets.steps.sources.model import open_on_hub
from marin_assets.steps.training.branch_point import BranchPoint
from marin_assets.training.config import TrainerConfig, TrainingSettings
from marin_assets.training.data_settings import DataSettings
from marin_assets.training.memory import Memory, estimate_memory
from marin_assets.training.parallelism import SAFE_SHARE, Parallelism, choose_parallelism
from marin_assets.training.stages import start_step

if TYPE_CHECKING:
    from marin_assets.training.token_data import TokenData

ASSUMED_VOCAB_SIZE = 128_256
ASSUMED_GPU = "H100"
WILL_NOT_FIT = "it will not fit"


class NotBuilt(MarinError):
    """What is asked for depends on an input that is still to be built."""


@dataclass(frozen=True)
class Inputs:
    """What a plan can know of a run's inputs."""

    built: Mapping[str, str]
    """The paths of those that are built, by name."""
    asks_hub: bool = False

    def find(self, pointer: Pointer) -> str | None:
        root = self.built.get(as_path(pointer).artifact.name)
        return root and storage.join(root, as_path(pointer).relative)

    def path(self, pointer: Pointer) -> str:
        if not (path := self.find(pointer)):
            raise NotBuilt(f"its code reads {pointer}, which is not built yet")
        return path

    def manifest(self, cache: Pointer) -> dict[str, Any]:
        from marin_assets.data.token_cache import read_manifest

        with contextlib.suppress(MarinError):
            return read_manifest(path) if (path := self.find(cache)) else {}
        return {}

    def model_config(self, model: str | Pointer) -> dict[str, Any]:
        """The config.json of a model, if that is at hand."""
        if isinstance(model, str) and means_hub(model):
            return _config_on_hub(model) if self.asks_hub else {}
        folder = storage.absolute(model) if isinstance(model, str) else self.find(model)
        file = folder and (storage.locate(folder, "config.json") or storage.locate(folder, f"{HF_FOLDER}/config.json"))
        with contextlib.suppress(ValueError):
            return storage.read_json(file) if file else {}
        return {}


@functools.cache
def _config_on_hub(model: str) -> dict[str, Any]:
    return open_on_hub(model).config()


class PlannedRun(NamedTuple):
    config: TrainerConfig
    assumption: str
    """Words to add if the size of the vocabulary is not known."""


def estimate_run(
    data: DataSettings,
    settings: TrainingSettings,
    branch: BranchPoint | None,
    open_data: Callable[[Callable[[Pointer], str]], "TokenData"],
    plan_run: Callable[[Inputs], PlannedRun | None],
    resources: ResourceConfig,
    inputs: Inputs,
) -> Estimate:
    """The tokens and FLOPs of a branch are those of its own steps."""
    values: dict[str, Any] = {}
    lines: list[str] = []
    warnings = list(settings.optimizer.warnings)
    manifests = [inputs.manifest(cache) for cache in data.caches]
    steps, first = data.num_train_steps or 0, branch.step if branch else 0
    stop = first if branch and branch.stops else None
    later = ((start_step(stage.start, steps), stage.batch_size) for stage in settings.batch_stages)
    draws = StepDraws(((0, settings.batch_size), *later))
    try:
        if all(manifests):
            _, schedule, _, of_data = open_data(inputs.path)
            steps, draws, values["epochs"] = schedule.steps, schedule.draws, schedule.epochs(stop)
            lines += [f"{epochs:,.2f} epochs of {name}" for name, epochs in values["epochs"].items()]
            warnings += [*of_data, *schedule.warnings(stop)]
        else:
            lines.append("epochs: known once its token caches are built")
        if (planned := plan_run(inputs)) and isinstance(model := planned.config.model, TransformerConfig):
            vocab_size = planned.config.vocab_size
            values["parameters"] = count_parameters(model, vocab_size)
            size = f"{values['parameters']:,} parameters"
            if steps and stop is None:
                values["tokens"] = (draws.rows_before(steps) - draws.rows_before(first)) * settings.seq_len
                values["flops"] = float(values["tokens"] * settings.flops_per_token(model, vocab_size))
                size += f", {values['tokens']:,} tokens, {values['flops']:.3g} FLOPs"
                size += f" after step {first:,}" if branch else ""
            lines.insert(0, size + planned.assumption)
            values["memory_per_device"], line, too_much = describe_memory(planned.config, resources)
            lines.insert(1, line)
            warnings += too_much
    except MarinError as error:
        warnings.append(str(error))
    return Estimate(values, tuple(lines), tuple(warnings))


def recipe_of(pointer: object) -> Any:
    return getattr(as_path(pointer).artifact, "recipe", None) if isinstance(pointer, Pointer) else None


def planned_vocab_size(cache: Pointer) -> int | None:
    """Of a cache that is not built yet: from its tokenizer's recipe or folder."""
    tokenizer = getattr(recipe_of(cache), "tokenizer", None)
    if not isinstance(tokenizer, str) or means_hub(tokenizer):
        return getattr(recipe_of(tokenizer), "vocab_size", None)
    from marin_assets.data.tokenizer import Tokenizer

    with contextlib.suppress(MarinError):
        return Tokenizer.from_folder(storage.absolute(tokenizer)).vocab_size
    return None


def with_known_chip(resources: ResourceConfig) -> ResourceConfig:
    is_open = resources.platform == "gpu" and resources.variant == "auto"
    return dataclasses.replace(resources, variant=ASSUMED_GPU) if is_open else resources


def _planned_memory(config: TrainerConfig, hardware: Hardware) -> tuple[Parallelism, Memory]:
    choice = choose_parallelism(config, hardware, lambda choice: estimate_memory(config, hardware, choice).total)
    return choice, estimate_memory(config, hardware, choice)


def describe_memory(config: TrainerConfig, resources: ResourceConfig) -> tuple[int, str, list[str]]:
    """The bytes on each device, a line that says so, and warnings, as when they do not fit."""
    hardware = requested_hardware(with_known_chip(resources))
    choice, memory = _planned_memory(config, hardware)
    limit = hardware.memory
    line = f"about {gibibytes(memory.total)} on each of {hardware.devices} {resources.platform.upper()} device(s)"
    if layout := ", ".join(filter(None, [choice.mesh.describe(), "rematerialized" * choice.remat])):
        line += f" ({layout})"
    warnings, shards = [], choice.mesh.shards("width")
    if resources.platform != "cpu" and isinstance(config.model, TransformerConfig) and config.model.hidden_dim % shards:
        warnings.append(
            f"its weights are not split over the {shards} devices of fsdp, expert and sequence, "
            f"since {shards} does not divide hidden_dim={config.model.hidden_dim}"
        )
    if resources.platform == "cpu":
        limit = size_bytes(resources.ram) or psutil.virtual_memory().total // hardware.devices
    if resources != with_known_chip(resources):
        least = _planned_memory(config, requested_hardware(resources))[1].total
        enough = math.ceil(least / SAFE_SHARE / USABLE_SHARE["gpu"] / 2**30)
        line += f" if that is an {ASSUMED_GPU}; its kind of GPU is left open, and one with {enough} GiB or more will do"
    elif limit is not None and memory.total > limit:
        warnings.append(too_large(limit, memory.state, choice.remat))
    return memory.total, line, warnings


def too_large(limit: int, state: int, remat: bool) -> str:
    cure = "lower microbatch_size" + (", or use MeshConfig(sequence=...)" if remat else ", or set remat=True")
    cure = "use more devices" if state > SAFE_SHARE * limit else cure
    return f"{WILL_NOT_FIT} into the {limit / 2**30:,.0f} GiB that it can use of a device: {cure}"


def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
