"""Reproducible language-model pipelines as versioned Dagster assets.

This is the whole public API. Names load on first use, so making handles imports neither JAX nor Dagster.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marin_assets.artifacts.handle import ArtifactStep as ArtifactStep
    from marin_assets.artifacts.resources import ResourceConfig as ResourceConfig
    from marin_assets.data.token_cache import TokenizedCache as TokenizedCache
    from marin_assets.errors import MarinError as MarinError
    from marin_assets.lm.config import AdamConfig as AdamConfig
    from marin_assets.lm.config import LlamaConfig as LlamaConfig
    from marin_assets.lm.config import llama_30m as llama_30m
    from marin_assets.lm.config import llama_nano as llama_nano
    from marin_assets.orchestration.runner import StepRunner as StepRunner
    from marin_assets.orchestration.runner import lower as lower
    from marin_assets.steps.adopt import adopt as adopt
    from marin_assets.steps.custom import step as step
    from marin_assets.steps.download import hf_download as hf_download
    from marin_assets.steps.tokenized import marin_tokenizer as marin_tokenizer
    from marin_assets.steps.tokenized import tokenized as tokenized
    from marin_assets.steps.tokenizer import train_tokenizer as train_tokenizer
    from marin_assets.steps.train import Checkpoint as Checkpoint
    from marin_assets.steps.train import LevanterCheckpoint as LevanterCheckpoint
    from marin_assets.steps.train import train_lm as train_lm

_EXPORTS = {
    "artifacts.handle": ["ArtifactStep"],
    "artifacts.resources": ["ResourceConfig"],
    "data.token_cache": ["TokenizedCache"],
    "errors": ["MarinError"],
    "lm.config": ["AdamConfig", "LlamaConfig", "llama_30m", "llama_nano"],
    "orchestration.runner": ["StepRunner", "lower"],
    "steps.adopt": ["adopt"],
    "steps.custom": ["step"],
    "steps.download": ["hf_download"],
    "steps.tokenized": ["marin_tokenizer", "tokenized"],
    "steps.tokenizer": ["train_tokenizer"],
    "steps.train": ["Checkpoint", "LevanterCheckpoint", "train_lm"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
