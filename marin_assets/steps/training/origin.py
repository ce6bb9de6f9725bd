"""`init_from`: the model that a run starts from, and whether it suits the run."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.recipe import Job
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.lm.config.models import CustomModel, ModelConfig, TransformerConfig
from marin_assets.lm.hf.config import CUSTOM_TYPE, from_hf_config
from marin_assets.lm.hf.tensors import Locate
from marin_assets.steps.train import HF_FOLDER, TrainLm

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
    label, locate = str(recipe.init_from), _locator(recipe, job)
    stored = _read_config(locate, label)
    if locate("tokenizer.json") and not tokenizer.shares_ids_with(Tokenizer.load(locate, label)):
        raise MarinError(f"the data was not tokenized with the tokenizer of {label}. Pass that one to `tokenized`.")
    if stored["vocab_size"] < tokenizer.vocab_size:
        raise MarinError(
            f"{label} knows {stored['vocab_size']:,} tokens, and the data's tokenizer {tokenizer.vocab_size:,}"
        )
    model = recipe.model
    if model is None and stored.get("model_type") == CUSTOM_TYPE:
        raise MarinError(f"{label} is a custom model. Pass the same CustomModel as model=.")
    if not isinstance(model, CustomModel):
        theirs = from_hf_config(stored, label)
        model = model or theirs
        _compare(model, theirs, label, log)
    return Origin(label, locate, model, stored["vocab_size"])


def _locator(recipe: TrainLm, job: Job) -> Locate:
    assert recipe.init_from is not None
    if not isinstance(recipe.init_from, str):
        folder = job.path(recipe.init_from)
    elif (state := job.source(recipe.sources()[0])).files:
        folder = state.location
    else:
        from marin_assets.data.hub import Repository

        return Repository(recipe.init_from, "model", state.identity).cached_file
    return partial(storage.locate, storage.locate(folder, HF_FOLDER) or folder)


def _read_config(locate: Locate, label: str) -> dict[str, Any]:
    try:
        stored = storage.read_json(path) if (path := locate("config.json")) else None
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or not isinstance(stored.get("vocab_size"), int):
        raise MarinError(f"{label} has no config.json of a language model")
    return stored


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
