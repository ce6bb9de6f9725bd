"""Evaluations while a run trains. Each is part of its step's line, so no saved step can lack one."""

import dataclasses
import hashlib
from dataclasses import dataclass

import numpy as np

from marin_assets import storage
from marin_assets.data.held_out import HeldOutText
from marin_assets.inference.harness.suite import Suite
from marin_assets.inference.language_model import LanguageModel
from marin_assets.inference.text_loss import TextLoss, measure, total
from marin_assets.training.config import TrainerConfig
from marin_assets.training.metrics import TASK_PREFIX, TEXT_PREFIXES, Row


@dataclass(frozen=True)
class Validation:
    texts: dict[str, HeldOutText]
    texts_every: int
    tasks: Suite | None
    tasks_every: int
    tasks_identity: str
    """It changes whenever the tasks do."""
    has_other_text_than_0_1: bool = False
    """Whether release 0.1 began the run, and with other settings for the text."""
    doubts: int = 0
    """Scores that were saved under another number are not trusted, as their text may have changed meanwhile."""

    def scored(self) -> dict[str, str]:
        """For each prefix of its metrics, a hash of what they are scored on."""
        texts = storage.hash_json({label: _text_hash(text) for label, text in self.texts.items()})
        hashes = dict.fromkeys(TEXT_PREFIXES, texts) | {TASK_PREFIX: self.tasks_identity}
        return {prefix: f"{each}/{self.doubts}" for prefix, each in hashes.items()} if self.doubts else hashes

    def is_due(self, step: int, config: TrainerConfig) -> bool:
        return step % self.texts_every == 0 or step == config.last_step

    def has_tasks_due(self, step: int, config: TrainerConfig) -> bool:
        return bool(self.tasks) and (step % self.tasks_every == 0 or step == config.last_step)

    def metrics(self, step: int, model: LanguageModel, config: TrainerConfig) -> Row:
        """Those that are due at a step. All are at the last."""
        metrics: Row = {}
        if self.texts and self.is_due(step, config):
            as_trained = dataclasses.replace(model, window=config.seq_len)
            losses = {label: measure(as_trained, text) for label, text in self.texts.items()}
            metrics |= _loss_metrics("", total(losses.values()))
            for label, loss in losses.items() if len(losses) > 1 else ():
                metrics |= _loss_metrics(f"/{label}", loss)
        if self.tasks and self.has_tasks_due(step, config):
            for task, metric, value, error, _ in self.tasks.run(model).rows():
                metrics |= {f"{TASK_PREFIX}{task}/{metric}": value, f"{TASK_PREFIX}{task}/{metric}_stderr": error}
        return {name: value for name, value in metrics.items() if value is not None}


def _text_hash(text: HeldOutText) -> str:
    digest = hashlib.sha256(f"{text.bytes} bytes".encode())
    for documents, masks in zip(text.groups(), text.mask_groups(), strict=True):
        for document, mask in zip(documents, masks, strict=True):
            digest.update(np.array([len(document), *document], "<u4").tobytes())
            digest.update(b"" if mask is None else mask.tobytes())
    return digest.hexdigest()


def _loss_metrics(suffix: str, loss: TextLoss) -> Row:
    return {f"validation_loss{suffix}": loss.loss, f"bits_per_byte{suffix}": loss.bits_per_byte}
