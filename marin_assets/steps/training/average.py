"""`average_checkpoints`: the mean of several checkpoints' weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source, SourceState
from marin_assets.errors import ConfigError, shorten_list
from marin_assets.fields import as_number, normalize, reject, suggests_keywords
from marin_assets.inference.model_files import HF_FOLDER
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.lm.hf.config import from_hf_config, to_hf_config
from marin_assets.steps.sources.model import ModelName, checked_model, model_sources, open_model
from marin_assets.steps.sources.prefetch import prefetch_models
from marin_assets.steps.training.derived import DerivedCheckpoint, fixed_loading_of
from marin_assets.steps.training.recipe import training_of
from marin_assets.steps.training.train_lm import Checkpoint


@dataclass(frozen=True, kw_only=True)
class AverageCheckpoints(DerivedCheckpoint):
    checkpoints: tuple[str | Pointer, ...]
    weights: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.checkpoints, list | tuple) or not self.checkpoints:
            reject("checkpoints", self.checkpoints, "a non-empty list of checkpoints' handles, Hub ids or folders")
        checked = (checked_model(f"checkpoints[{index}]", each) for index, each in enumerate(self.checkpoints))
        normalize(self, "checkpoints", tuple(checked))
        if self.weights is not None:
            given = self.weights.tolist() if hasattr(self.weights, "tolist") else self.weights
            if not isinstance(given, list | tuple | range) or len(given) != len(self.checkpoints):
                reject("weights", given, f"a list with a number for each of the {len(self.checkpoints)} checkpoints")
            weights = tuple(as_number(f"weights[{index}]", each, zero=True) for index, each in enumerate(given))
            if not 0 < sum(weights) < math.inf:
                reject("weights", given, "numbers with a positive sum")
            normalize(self, "weights", weights if len(set(weights)) > 1 else None)

    @property
    def shares(self) -> list[float]:
        weights = self.weights or (1.0,) * len(self.checkpoints)
        return [weight / sum(weights) for weight in weights]

    def sources(self) -> list[Source]:
        return [source for model in dict.fromkeys(self.checkpoints) for source in model_sources(model)]

    def prefetch(self, sources: Mapping[str, SourceState], cache: str) -> None:
        prefetch_models(self.checkpoints, sources, cache)

    def describe(self) -> str:
        return f"The {'weighted ' if self.weights else ''}mean of {shorten_list(list(map(str, self.checkpoints)))}."

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.inference.averaging import average_models

        models = [open_model(model, job) for model in self.checkpoints]
        folder = storage.join(job.output, HF_FOLDER)
        parameters = average_models(models, self.shares, folder, report=job.reporter("tensors"))
        averaged = visuals.table(["checkpoint", "share"], zip(map(str, self.checkpoints), self.shares, strict=True))
        return {"parameters": parameters, "averaged": averaged}


def _check_same_models(checkpoints: Sequence[str | Pointer]) -> None:
    """What the handles alone can tell, before anything is trained. The files tell the rest."""
    known: dict[str, ModelConfig] = {}
    for each in checkpoints:
        model = training.model if (training := training_of(each)) else fixed_loading_of(each, "checkpoints")["model"]
        if model is not None:
            # An export drops the fields that only training reads.
            exported = from_hf_config(to_hf_config(model), str(each)) if isinstance(model, TransformerConfig) else None
            known[str(each)] = exported or model
    first = next(iter(known), "")
    if other := next((name for name, model in known.items() if model != known[first]), None):
        raise ConfigError(
            f"checkpoints: models with different configs cannot be averaged. {first} is a {known[first]}, "
            f"and {other} a {known[other]}."
        )


@suggests_keywords
def average_checkpoints(
    name: str,
    checkpoints: Sequence[ModelName],
    version: str,
    *,
    weights: Sequence[float] | None = None,
    resources: ResourceConfig | None = None,
) -> ArtifactStep[Checkpoint]:
    """Average the weights of several checkpoints, such as the last steps of a run or several fine-tunes of one model.

    They must have the same config, shapes and vocabulary. The result is in f32, with the first one's tokenizer and chat
    template. Models that began from different random weights have no useful mean.

    Args:
        name: The artifact's name in the store, such as `"checkpoints/soup"`.
        checkpoints: Handles of checkpoints, Hub ids or folders. An adapter counts as its merged model.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        weights: A number of at least 0 for each checkpoint. They are divided by their sum. By default all are equal.
        resources: What to run on, by default one core. It reads one tensor at a time, and needs no accelerator.

    Returns:
        A handle to a checkpoint. Its folder has `hf/`, and no metrics or training state.

    Example:
        tuned = train_lm(
            "checkpoints/tuned", "dev", init_from=checkpoint, datasets={notes: 1}, batch_size=4, seq_len=128,
            num_train_steps=30,
        )
        blend = average_checkpoints("checkpoints/blend", [tuned, checkpoint], "dev", weights=[3, 1])
    """
    unchecked: dict[str, Any] = {"checkpoints": checkpoints, "weights": weights}
    checked = AverageCheckpoints(**unchecked).checkpoints
    _check_same_models(checked)
    loadings = [fixed_loading_of(each, "checkpoints") for each in checked]
    model = next((each["model"] for each in loadings if each["model"]), None)
    lengths = [each["seq_len"] for each in loadings if each["seq_len"]]
    seq_len = min(lengths) if model or len(lengths) == len(loadings) else None
    return make_handle(name, version, AverageCheckpoints(**unchecked, model=model, seq_len=seq_len), resources)
