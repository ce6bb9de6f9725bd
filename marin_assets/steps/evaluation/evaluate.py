"""`evaluate`: a model's scores on tasks of the lm-evaluation-harness."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import RESULTS_FILE, Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source, SourceState
from marin_assets.errors import shorten_list
from marin_assets.fields import suggests_keywords
from marin_assets.steps.evaluation.recipe import UsesModel, model_fields
from marin_assets.steps.sources.eval_config import EvalConfig, label_of
from marin_assets.steps.sources.model import ModelName
from marin_assets.steps.sources.model_corrections import WRITTEN_TEXT

Task = str | os.PathLike[str] | Pointer


@dataclass(frozen=True, kw_only=True)
class Evaluate(UsesModel):
    kind = "evaluation"
    corrections = (*UsesModel.corrections, *WRITTEN_TEXT)

    suite: EvalConfig

    @property
    def extras(self) -> tuple[str, ...]:
        return ("eval",)

    def describe(self) -> str:
        return f"The scores of {self.model} on {shorten_list(list(map(label_of, self.suite.tasks)))}."

    def sources(self) -> list[Source]:
        return [*self.suite.sources(), *super().sources()]

    def prefetch(self, sources: Mapping[str, SourceState], cache: str) -> None:
        self.suite.prefetch(sources, cache)
        super().prefetch(sources, cache)

    def use(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.chat import chat_template

        tokenizer = self.files(job).tokenizer()
        if self.suite.chat:
            chat_template(tokenizer)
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


@suggests_keywords
def evaluate(
    name: str,
    model: ModelName,
    tasks: Task | Sequence[Task],
    version: str,
    num_fewshot: int | None = None,
    limit: int | None = None,
    *,
    chat: bool = False,
    seq_len: int | None = None,
    precision: str = "f32",
    resources: ResourceConfig | None = None,
) -> ArtifactStep[Any]:
    """Score a model on tasks of the lm-evaluation-harness. It needs the `eval` extra.

    Args:
        name: The artifact's name in the store, such as `"evals/tasks"`.
        model: A checkpoint's handle, a Hub id or a folder. A `CustomModel` must be named by its handle.
        tasks: Harness names such as `"piqa"`, harness YAML files, or JSONL files of multiple-choice or cloze items.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        num_fewshot: The solved examples in front of each item. By default each task's own number.
        limit: Keeps only the first so many items of each task.
        chat: Whether prompts go through the model's chat template, with each solved example as a turn of its own.
        seq_len: A longer context loses its start. By default the model's longest, up to 8,192.
        precision: `"f32"`, or `"bf16"` for the computation.
        resources: What to run on, by default the CPU. Weights and batches are split over all its devices.

    Returns:
        A handle. Its `results.json` has each task's metrics and standard errors, and `items/` each item's result.

    Example:
        scores = evaluate("evals/tasks", checkpoint, ["piqa", "arc_easy"], "dev", limit=500)
    """
    suite = EvalConfig(tasks, num_fewshot=num_fewshot, limit=limit, chat=chat)
    return make_handle(
        name, version, Evaluate(**model_fields(model, seq_len), suite=suite, precision=precision), resources
    )
