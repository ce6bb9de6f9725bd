"""The built-in classes that a stored config may name. Their names are part of the format."""

from marin_assets.artifacts.resources import ResourceConfig
from marin_assets.lm.config import models, optimizers
from marin_assets.lm.config.training import MeshConfig
from marin_assets.steps.adopt import Adopt
from marin_assets.steps.corpus import HubSplit
from marin_assets.steps.curation import classifier, filters, functions, labels, overlap, selection, text
from marin_assets.steps.custom import CustomStep
from marin_assets.steps.download import HubDownload, HubSplits
from marin_assets.steps.evaluate import Evaluate
from marin_assets.steps.generate import Generate
from marin_assets.steps.perplexity import Perplexity
from marin_assets.steps.pretokenized import Pretokenized
from marin_assets.steps.speech.encode import EncodeAudio
from marin_assets.steps.speech.transcribe import Transcribe
from marin_assets.steps.speedrun import Leaderboard, SpeedrunEntry
from marin_assets.steps.sweep import Comparison
from marin_assets.steps.tasks.config import EvalConfig
from marin_assets.steps.tokenized import Tokenize
from marin_assets.steps.tokenizer import TrainTokenizer
from marin_assets.steps.train import Stage, TrainLm

_RECIPES = (
    *(Adopt, Comparison, CustomStep, HubDownload, HubSplits, Tokenize, TrainLm, TrainTokenizer),
    *(Evaluate, Generate, Leaderboard, Perplexity, SpeedrunEntry, Pretokenized, EncodeAudio, Transcribe),
    *(text.ExtractText, text.NormalizeText, text.MaskPii, functions.MapDocuments, functions.FilterDocuments),
    *(filters.FilterLanguage, filters.FilterQuality, overlap.Deduplicate, overlap.Decontaminate),
    *(selection.SplitDocuments, selection.KeepTop, classifier.TrainClassifier, classifier.ScoreDocuments),
    *(labels.LabelByEndpoint, labels.LabelByModel),
)
_CONFIGS = (
    *(EvalConfig, HubSplit, MeshConfig, ResourceConfig, Stage),
    *(models.LlamaConfig, models.Qwen2Config, models.Qwen3Config, models.GrugConfig, models.DeepSeekConfig),
    *(models.Llama3RopeScaling, models.CustomModel),
    *(optimizers.AdamConfig, optimizers.MuonConfig, optimizers.CustomOptimizer),
)

STORED_TYPES: dict[str, type] = {type_.__name__: type_ for type_ in (*_RECIPES, *_CONFIGS)}
