"""`init_from`: the model that a run starts from, and whether it suits the run."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from marin_assets.artifacts.graph.recipe import Job
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.lm.config.models import CustomModel, ModelConfig, TransformerConfig
from marin_assets.lm.hf.config import CUSTOM_TYPE, from_hf_config
from marin_assets.lm.hf.tensors import Locate
from marin_assets.steps.sources.model import ModelFiles
from marin_assets.steps.training.train_lm import TrainLm

# These may differ from the origin's on purpose, as when a context is extended.
_ADJUSTABLE = ("rope_theta", "rope_scaling", "layer_norm_epsilon")
_TRAINING_ONLY = ("max_seq_len", "balance_rate", "balance_loss_weight")


@dataclass(frozen=True)
class Origin:
    label: str
    locate: Locate
    model: ModelConfig
    vocab_size: int
    """The origin's own, which may be padded past its tokenizer's."""


def open_origin(recipe: TrainLm, job: Job, tokenizer: Tokenizer, log: Callable[[str], None]) -> Origin:
    assert recipe.init_from is not None
    files = ModelFiles.of(recipe.init_from, job)
    label, stored = files.label, files.config()
    files.check_fits(tokenizer, "the data")
    model = recipe.model
    if model is None and stored.get("model_type") == CUSTOM_TYPE:
        raise MarinError(f"{label} is a custom model. Pass the same CustomModel as model=.")
    if not isinstance(model, CustomModel):
        theirs = from_hf_config(stored, label)
        model = model or theirs
        _compare(model, theirs, label, log)
    return Origin(label, files.locate, model, stored["vocab_size"])


def _compare(ours: TransformerConfig, theirs: TransformerConfig, label: str, log: Callable[[str], None]) -> None:
    advice = "Leave model= out to take its shape."
    if type(ours) is not type(theirs):
        raise MarinError(f"model is a {type(ours).__name__}, and {label} a {type(theirs).__name__}. {advice}")
    for name in (field.name for field in dataclasses.fields(ours) if field.name not in _TRAINING_ONLY):
        if getattr(ours, name) != getattr(theirs, name):
            difference = f"model.{name} is {getattr(ours, name)}, and {label} has {getattr(theirs, name)}"
            if name not in _ADJUSTABLE:
                raise MarinError(f"{difference}. {advice}")
            log(f"warning: {difference}")
