"""`evaluate`: a model's scores on tasks of the lm-evaluation-harness."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import RESULTS_FILE, Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source
from marin_assets.errors import shorten_list
from marin_assets.steps.evaluation.recipe import UsesModel, model_fields
from marin_assets.steps.sources.eval_config import EvalConfig, label_of
from marin_assets.steps.sources.model import ModelName

Task = str | os.PathLike[str] | Pointer


@dataclass(frozen=True, kw_only=True)
class Evaluate(UsesModel):
    kind = "evaluation"

    suite: EvalConfig

    @property
    def extras(self) -> tuple[str, ...]:
        return ("eval",)

    def describe(self) -> str:
        return f"The scores of {self.model} on {shorten_list(list(map(label_of, self.suite.tasks)))}."

    def sources(self) -> list[Source]:
        return [*self.suite.sources(), *super().sources()]

    def use(self, job: Job) -> dict[str, Any]:
        self.files(job).tokenizer()
        suite = self.suite.load(job, window := self.scoring_window(job))
        outcome = suite.run(self.load(job, window), lambda done, total: job.report(Progress(done, total, "requests")))
        if job.rank.index == 0:
            storage.write_json(storage.join(job.output, RESULTS_FILE), outcome.results)
            for task, items in outcome.items.items():
                name = re.sub(r"^\.|[^\w.-]", lambda found: f"%{ord(found[0]):02X}", task)
                storage.write_json_lines(storage.join(job.output, "items", f"{name}.jsonl"), items)
        rows = outcome.rows()
        scores = {f"{task}/{metric}": value for task, metric, value, _, _ in rows if value is not None}
        return {"results": visuals.table(["task", "metric", "value", "stderr", "items"], rows), **scores}


def evaluate(
    name: str,
    model: ModelName,
    tasks: Task | Sequence[Task],
    version: str,
    num_fewshot: int | None = None,
    limit: int | None = None,
    *,
    seq_len: int | None = None,
    precision: str = "f32",
    resources: ResourceConfig | None = None,
) -> ArtifactStep[Any]:
    """`results.json` has each task's metrics with their standard errors, and `items/` what happened to each item.

    A task is a harness name, a harness YAML file, or a JSONL file of multiple-choice or cloze items. `limit` keeps the
    first so many items of each. `model` is a checkpoint's handle, a Hub id or a folder.
    """
    suite = EvalConfig(tasks, num_fewshot=num_fewshot, limit=limit)
    return make_handle(
        name, version, Evaluate(**model_fields(model, seq_len), suite=suite, precision=precision), resources
    )
