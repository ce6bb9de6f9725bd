"""The names under which a recipe stores one of our own public functions or classes, when it is given as an argument.

Fingerprints hash these names, so they must not follow the code when it moves to another module.
"""

import importlib
from typing import Any

# Where release 0.1 had each. Later ones are stored as `marin_assets.<name>`.
_FIRST_MODULES = {
    "artifacts.automation": ["automate"],
    "artifacts.handle": ["ArtifactStep"],
    "artifacts.resources": ["ResourceConfig"],
    "data.token_cache": ["TokenizedCache"],
    "errors": ["MarinError"],
    "lm.config.models": [
        "CustomModel",
        "DeepSeekConfig",
        "GrugConfig",
        "Llama3RopeScaling",
        "LlamaConfig",
        "Qwen2Config",
        "Qwen3Config",
    ],
    "lm.config.optimizers": ["AdamConfig", "CustomOptimizer", "MuonConfig"],
    "lm.config.training": ["MeshConfig"],
    "orchestration.launcher": ["TpuVmRunLauncher"],
    "orchestration.runner": ["StepRunner", "lower"],
    "steps.adopt": ["adopt"],
    "steps.curation.classifier": ["score_documents", "train_classifier"],
    "steps.curation.filters": ["filter_language", "filter_quality"],
    "steps.curation.functions": ["filter_documents", "map_documents"],
    "steps.curation.labels": ["label_documents"],
    "steps.curation.overlap": ["decontaminate", "deduplicate"],
    "steps.curation.selection": ["keep_top", "split_documents"],
    "steps.curation.text": ["extract_text", "mask_pii", "normalize_text"],
    "steps.custom": ["step"],
    "steps.download": ["hf_download"],
    "steps.evaluate": ["evaluate"],
    "steps.generate": ["generate"],
    "steps.perplexity": ["perplexity"],
    "steps.pretokenized": ["pretokenized"],
    "steps.speech.encode": ["encode_audio"],
    "steps.speech.transcribe": ["transcribe"],
    "steps.speedrun": ["leaderboard", "speedrun"],
    "steps.sweep": ["sweep"],
    "steps.tasks.config": ["EvalConfig"],
    "steps.tokenized": ["tokenized"],
    "steps.tokenizer": ["train_tokenizer"],
    "steps.train": ["Checkpoint", "train_lm"],
}
_PREFIXES = {name: f"{module}." for module, names in _FIRST_MODULES.items() for name in names}


def stored_name(code: Any) -> str:
    """The dotted name of a function or class that has no hash."""
    name, is_ours = code.__qualname__, code.__module__.partition(".")[0] == "marin_assets"
    if is_ours and getattr(importlib.import_module("marin_assets"), name, None) is code:
        return f"marin_assets.{_PREFIXES.get(name, '')}{name}"
    return f"{code.__module__}.{name}"


def from_stored_name(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    if dotted == f"marin_assets.{_PREFIXES.get(name)}{name}":
        module = "marin_assets"
    return getattr(importlib.import_module(module), name)
