"""Evaluations while a run trains. Each is part of its step's line, so no saved step can lack one."""

import dataclasses
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.pointers import as_path
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.data.held_out import HeldOutText
from marin_assets.inference.harness.suite import Suite
from marin_assets.inference.language_model import LanguageModel
from marin_assets.inference.text_loss import TextLoss, measure, total
from marin_assets.steps.evaluation.evaluate import result_rows
from marin_assets.steps.training.train_lm import TrainLm

TASK_PREFIX = "eval/"


class Validation:
    def __init__(self, recipe: TrainLm, job: Job, steps: int, window: int) -> None:
        self._recipe, self._steps = recipe, steps
        self._suite = Suite(recipe.evals, job, window) if recipe.evals else None
        self._texts: dict[str, HeldOutText] = {}
        budget = recipe.max_eval_batches and recipe.max_eval_batches * recipe.batch_size * recipe.seq_len
        for cache in recipe.caches if recipe.validation is None else recipe.validation:
            text = HeldOutText(job.path(cache), budget)
            if text.split == "validation" or recipe.validation is not None:
                self._texts[storage.join(as_path(cache).artifact.name, as_path(cache).relative)] = text

    def figures(self, step: int, model: LanguageModel) -> dict[str, Any]:
        """Those that are due at a step. All are at the last."""
        recipe = self._recipe
        figures: dict[str, Any] = {}
        if self._texts and (step % recipe.eval_every == 0 or step == self._steps):
            as_trained = dataclasses.replace(model, window=recipe.seq_len)
            losses = {label: measure(as_trained, text) for label, text in self._texts.items()}
            figures |= _loss_figures("", total(losses.values()))
            for label, loss in losses.items() if len(losses) > 1 else ():
                figures |= _loss_figures(f"/{label}", loss)
        if (
            self._suite
            and recipe.evals
            and (step % (recipe.evals.every or recipe.eval_every) == 0 or step == self._steps)
        ):
            for task, metric, value, error, _ in result_rows(self._suite.run(model).results):
                figures |= {f"{TASK_PREFIX}{task}/{metric}": value, f"{TASK_PREFIX}{task}/{metric}_stderr": error}
        return {name: value for name, value in figures.items() if value is not None}


def _loss_figures(suffix: str, loss: TextLoss) -> dict[str, float]:
    return {f"validation_loss{suffix}": loss.loss, f"bits_per_byte{suffix}": loss.bits_per_byte}
