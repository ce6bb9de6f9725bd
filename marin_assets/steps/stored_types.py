"""The built-in classes that a stored config may name. Their names are part of the format."""

import importlib
from collections import UserDict
from typing import get_args

from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.lm.config.models import CustomModel
from marin_assets.lm.config.rope_scaling import RopeScaling
from marin_assets.lm.families import FAMILIES
from marin_assets.lm.lora_config import LoraConfig

# What the recipes import is loaded before the user's folder is on the path, where a `statistics.py` would hide it.
for _library in ("csv", "msgspec", "netrc", "shlex", "statistics", "unicodedata", "yaml"):
    importlib.import_module(_library)

_CONFIGS: tuple[type, ...] = (ResourceConfig, *FAMILIES, *get_args(RopeScaling), CustomModel, LoraConfig)
_BY_MODULE = {
    "steps.curation.classifier": ["TrainClassifier", "ScoreDocuments"],
    "steps.curation.cleaning": ["ExtractText", "NormalizeText", "MaskPii"],
    "steps.curation.deduplication": ["Deduplicate", "Decontaminate"],
    "steps.curation.filters": ["FilterLanguage", "FilterQuality", "SplitDocuments", "KeepTop"],
    "steps.curation.labels": ["LabelByEndpoint", "LabelByModel"],
    "steps.curation.user_functions": ["MapDocuments", "FilterDocuments"],
    "steps.custom": ["CustomStep"],
    "steps.evaluation.evaluate": ["Evaluate"],
    "steps.evaluation.generate": ["Generate"],
    "steps.evaluation.perplexity": ["Perplexity"],
    "steps.evaluation.speedrun": ["Leaderboard", "SpeedrunEntry"],
    "steps.sources.adopt": ["Adopt"],
    "steps.sources.corpus": ["HubSplit"],
    "steps.sources.eval_config": ["EvalConfig"],
    "steps.sources.hub": ["HubDownload", "HubSplits"],
    "steps.speech.encode": ["EncodeAudio"],
    "steps.speech.transcribe": ["Transcribe"],
    "steps.tokens.chats": ["TokenizeChats", "TokenizePreferences"],
    "steps.tokens.tokenized": ["Tokenize", "Pretokenized"],
    "steps.tokens.train_tokenizer": ["TrainTokenizer"],
    "steps.training.average": ["AverageCheckpoints"],
    "steps.training.best": ["BestCheckpoint"],
    "steps.training.branch_point": ["BranchPoint"],
    "steps.training.comparison": ["Comparison"],
    "steps.training.frozen_model": ["FrozenModel"],
    "steps.training.next_token": ["TrainLm"],
    "steps.training.scaling_fit": ["ScalingFit"],
    "steps.training.train_dpo": ["TrainDpo"],
    "steps.training.train_grpo": ["TrainGrpo"],
    "steps.trial": ["Trial"],
    "training.config": ["CustomObjective", "MeshConfig"],
    "training.data_settings": ["Stage"],
    "training.optimizer_config": ["AdamConfig", "MuonConfig", "CustomOptimizer"],
    "training.stages": ["BatchStage"],
}


class _ImportedOnUse(UserDict):
    """Holds a class, or the name of its module. A worker needs one recipe, and all of them double its start-up."""

    def __getitem__(self, name: str) -> type:
        held = self.data[name]
        return getattr(importlib.import_module(f"marin_assets.{held}"), name) if isinstance(held, str) else held


STORED_TYPES = _ImportedOnUse(
    {type_.__name__: type_ for type_ in _CONFIGS}
    | {name: module for module, names in _BY_MODULE.items() for name in names}
)
