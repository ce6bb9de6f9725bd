"""Which tasks to run, and how."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from marin_assets.artifacts.graph.pointers import Pointer, as_path
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.sources import FileSource, Source, SourceState
from marin_assets.data.formats import is_data_file, split_compression
from marin_assets.errors import ConfigError, MarinError
from marin_assets.fields import check_flags, check_integers, normalize, reject, suggests_keywords
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.harness_task import TaskSource, commits_of, is_task_file

if TYPE_CHECKING:
    from marin_assets.inference.harness.suite import DefinedTask, Suite

_TASKS = "harness names, harness .yaml files or .jsonl files of items"


@suggests_keywords
@dataclass(frozen=True)
class EvalConfig:
    """Tasks to run while a model trains, for `train_lm(evals=...)`.

    Args:
        tasks: Harness names such as `"piqa"`, harness YAML files, or JSONL files of multiple-choice or cloze items.
        num_fewshot: The solved examples in front of each item. By default each task's own number.
        limit: Keeps only the first so many items of each task.
        every: The steps between runs of the tasks. By default the run's `eval_every`.
        chat: Whether prompts go through the model's chat template, with each solved example as a turn of its own.

    Example:
        EvalConfig(["piqa", "./mine.jsonl"], every=500, limit=200)
    """

    tasks: Any
    _: KW_ONLY
    num_fewshot: int | None = None
    limit: int | None = None
    every: int | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        given = self.tasks if isinstance(self.tasks, list | tuple) else [self.tasks]
        tasks = [os.fspath(task) if isinstance(task, os.PathLike) else task for task in given]
        if not tasks or not all(map(_is_task, tasks)):
            reject("tasks", self.tasks, f"a non-empty list of {_TASKS}")
        labels = [label_of(task) for task in tasks if not (isinstance(task, str) and is_task_file(task))]
        if len(set(labels)) < len(labels) or len(set(map(str, tasks))) < len(tasks):
            raise ConfigError(f"tasks: two of {', '.join(map(str, tasks))} have the same name")
        normalize(self, "tasks", tuple(sorted(tasks, key=str)))
        check_integers(self, "num_fewshot", minimum=0, optional=True)
        check_integers(self, "limit", "every", optional=True)
        check_flags(self, "chat")

    def sources(self) -> list[Source]:
        return [source_of(task) for task in self.tasks if isinstance(task, str)]

    def prefetch(self, sources: Mapping[str, SourceState], cache: str) -> None:
        from marin_assets.inference.harness.prefetch import prefetch_tasks

        defined = [_defined_task(task, sources) for task in self.tasks if not is_items(task)]
        if on_hub := [task for task in defined if task.commits]:
            prefetch_tasks(on_hub, cache)

    def load(self, job: Job, window: int) -> "Suite":
        from marin_assets.inference.harness.suite import ItemsTask, Suite
        from marin_assets.inference.harness.task_data import TaskData

        def locate(task: str | Pointer) -> "ItemsTask | DefinedTask":
            if not is_items(task):
                return _defined_task(str(task), job.sources)
            paths = job.source(source_of(task)).paths() if isinstance(task, str) else corpus.resolve_files([task], job)
            if len(paths) > 1:
                raise MarinError(f"the task {task} matches {len(paths)} files. Name one for each task.")
            return ItemsTask(label_of(task), next(iter(paths)))

        data = TaskData(job.cache, fetches=job.rank.index == 0)
        return Suite(list(map(locate, self.tasks)), window, self.num_fewshot, self.limit, data, self.chat)


def _defined_task(name: str, sources: Mapping[str, SourceState]) -> "DefinedTask":
    from marin_assets.inference.harness.suite import DefinedTask

    state = sources[source_of(name).label]
    return DefinedTask(name, commits_of(state), state.identity.split()[0], state.location, state.files)


def _is_task(task: object) -> bool:
    if isinstance(task, Pointer):
        return not is_task_file(as_path(task).relative)
    return isinstance(task, str) and bool(is_task_file(task) or is_items(task) or re.fullmatch(r"[^/\s]+", task))


def is_items(task: str | Pointer) -> bool:
    return not isinstance(task, str) or is_data_file(task)


def source_of(task: str) -> Source:
    return FileSource(task) if is_items(task) else TaskSource(task)


def label_of(task: str | Pointer) -> str:
    """A file of items goes by its name without extensions."""
    if not is_items(task):
        return str(task)
    path = task if isinstance(task, str) else as_path(task).relative or as_path(task).artifact.name + ".jsonl"
    return posixpath.splitext(posixpath.basename(split_compression(path)[0]))[0]
