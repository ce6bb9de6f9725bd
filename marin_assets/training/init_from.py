"""`init_from`: the model that a run starts from, and whether it suits the run."""

import dataclasses
from collections.abc import Callable

from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError
from marin_assets.inference.model_files import ModelFiles
from marin_assets.lm.config.models import CustomModel, ModelConfig, TransformerConfig
from marin_assets.lm.hf.config import CUSTOM_TYPE, exported_as, from_hf_config, to_hf_config


def model_to_train(
    files: ModelFiles, model: ModelConfig | None, tokenizer: Tokenizer, log: Callable[[str], None]
) -> ModelConfig:
    """The user's `model` if it suits the weights in `files`, or without one the model that those describe."""
    label, stored = files.label, files.config()
    files.check_fits(tokenizer, "the data")
    if isinstance(model, CustomModel):
        return model
    if model is None and stored.get("model_type") == CUSTOM_TYPE:
        raise MarinError(f"{label} is a custom model. Pass the same CustomModel as model=.")
    theirs = from_hf_config(stored, label)
    _compare(model or theirs, theirs, label, log)
    return model or theirs


def _compare(ours: TransformerConfig, theirs: TransformerConfig, label: str, log: Callable[[str], None]) -> None:
    advice = "Leave model= out to take its shape."
    if type(exported_as(ours)) is not type(theirs):
        raise MarinError(f"model is a {type(ours).__name__}, and {label} a {type(theirs).__name__}. {advice}")
    ours = from_hf_config(to_hf_config(ours), "model")  # Without the fields that only training reads.
    for name in (field.name for field in dataclasses.fields(ours) if field.name != "max_seq_len"):
        if getattr(ours, name) != getattr(theirs, name):
            difference = f"model.{name} is {getattr(ours, name)}, and {label} has {getattr(theirs, name)}"
            if name not in ours.adjustable:
                raise MarinError(f"{difference}. {advice}")
            log(f"warning: {difference}")
