"""Loading tasks into the harness, and turning what it returns into plain results."""

import contextlib
import io
import json
import logging
import os
import random
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

from marin_assets import storage
from marin_assets.data.items import read_items
from marin_assets.errors import MarinError
from marin_assets.inference.harness.definitions import define, definition_hash, harness_folder
from marin_assets.inference.harness.generation_kwargs import sampling_settings
from marin_assets.inference.harness.task_data import TaskData
from marin_assets.redaction import redacted_start

if TYPE_CHECKING:
    from marin_assets.inference.language_model import LanguageModel, OnProgress

_SEED = 1234
"""The harness's own default, so that it picks the same examples."""
_BOOTSTRAP_DRAWS = 1000


@dataclass(frozen=True)
class ItemsTask:
    """A file of multiple-choice or cloze items."""

    name: str
    path: str


@dataclass(frozen=True)
class DefinedTask:
    """A task of the harness's own, or a user's YAML file, with what it read when it was observed."""

    name: str
    commits: Mapping[str, str]
    """Of its datasets on the Hub."""
    identity: str
    """For one of the harness's own, the hash of its definition."""
    location: str
    files: Mapping[str, Mapping[str, Any]]
    """A user's files below `location`. The YAML file's entry has `paths`: the files that each path in it means."""


@dataclass(frozen=True)
class Outcome:
    results: dict[str, dict[str, Any]]
    """For each task and group: its metrics, each with a `_stderr` where there is one, and its number of `items`."""
    items: dict[str, list[dict[str, Any]]]

    def rows(self) -> list[tuple[Any, ...]]:
        """Each task's metrics, as task, metric, value, standard error and number of items."""
        return [
            (task, metric, value, found.get(re.sub(r"(?=,)|$", "_stderr", metric, count=1)), found.get("items"))
            for task, found in self.results.items()
            for metric, value in found.items()
            if metric != "items" and not metric.partition(",")[0].endswith("_stderr")
        ]


@contextlib.contextmanager
def _harness(action: str) -> Iterator[None]:
    """Without its progress bars and advice, and with its errors in one line."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    os.environ["DISABLE_MULTIPROC"] = "1"  # It would fork a process in which JAX's threads are running.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # `datasets` would report even a local file's loading.
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    except MarinError:
        raise
    except Exception as error:
        raise MarinError(
            f"cannot {action}: {type(error).__name__}: {redacted_start(str(error).strip(), 1000)}"
        ) from error


def _seed() -> None:
    """Some tasks shuffle their choices as they load."""
    random.seed(0)
    np.random.seed(_SEED)


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    """A retry draws its jitter from `random`, so a rank that had to wait would shuffle the choices otherwise."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Suite:
    """Making one reads and checks every task, and needs no model."""

    def __init__(
        self,
        tasks: Sequence[ItemsTask | DefinedTask],
        window: int,
        num_fewshot: int | None,
        limit: int | None,
        data: TaskData,
        chat: bool = False,
    ) -> None:
        harness_folder()
        self._data, self._chat = data, chat
        self._num_fewshot, self._limit, self._scratch = num_fewshot, limit, tempfile.TemporaryDirectory()
        self._loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
        for task in tasks:
            with _harness(f"load the task {task.name}"):
                _seed()
                loaded = _load_items(task) if isinstance(task, ItemsTask) else self._load_defined(task)
                for name, each in loaded["tasks"].items():
                    self._prepare(name, each, window)
            for kind, known in self._loaded.items():
                known.update(loaded.get(kind, {}))

    def _prepare(self, name: str, task: Any, window: int) -> None:
        if name in self._loaded["tasks"]:
            raise MarinError(f"two of the tasks are called {name}")
        if not len(task.eval_docs):
            raise MarinError(f"the task {name} has no items")
        # As in the harness, a task that says it takes no examples never gets any.
        own, wanted = task.get_config("num_fewshot"), self._num_fewshot
        task.set_config("num_fewshot", (own or 0) if wanted is None or own == 0 else wanted)
        try:
            task.build_all_requests(limit=1)
        except (AssertionError, ValueError) as error:
            if count := task.get_config("num_fewshot"):
                raise MarinError(f"the task {name} cannot give num_fewshot={count} examples: {error}") from error
            raise
        for request in (each for each in task.instances if each.request_type == "generate_until"):
            if (count := sampling_settings(request.args[1]).max_tokens) >= window:
                raise MarinError(f"the task {name} asks for {count} new tokens, and the model sees only {window}")

    def _load_defined(self, task: DefinedTask) -> dict[str, Any]:
        from lm_eval.tasks import TaskManager
        from lm_eval.tasks._index import TaskIndex

        paths, own = {}, None
        if task.files:
            root = task.location
            if not storage.is_local(root):
                storage.copy_files(task.location, root := tempfile.mkdtemp(dir=self._scratch.name), task.files)
            name, entry = next((name, entry) for name, entry in task.files.items() if "paths" in entry)
            own = Path(root, name)
            paths = {written: [os.path.join(root, each) for each in names] for written, names in entry["paths"].items()}
        definition = define(own or task.name)
        if not own and definition_hash(definition.files) != task.identity:
            raise MarinError(
                f"this worker's harness defines {task.name} otherwise than the coordinator's. Install one version."
            )
        # Left to index whole folders, the harness could pick another file of the same name than the one observed.
        manager = TaskManager(include_defaults=False)
        for path, config in definition.entries.items():
            TaskIndex.process_cfg(config, path, manager.task_index)
        with self._pinned_datasets(task.commits, paths):
            return manager.load(
                [definition.entries[own].get("group") or definition.entries[own]["task"] if own else task.name]
            )

    @contextlib.contextmanager
    def _pinned_datasets(self, commits: Mapping[str, str], paths: Mapping[str, list[str]]) -> Iterator[None]:
        """The harness has no other way to give each task of a group the commit, or the files, that were observed."""
        import datasets

        from marin_assets.data.hub import within_rate_limit

        load = datasets.load_dataset

        def resolved(files: Any) -> Any:
            if isinstance(files, dict):
                return {split: resolved(value) for split, value in files.items()}
            return [path for each in ([files] if isinstance(files, str) else files) for path in paths.get(each, [each])]

        def load_from_hub(path: str, *arguments: Any, **options: Any) -> Any:
            def fetch(empty: str) -> Any:
                # After any error of the Hub, the library would take whichever commit it finds in its cache.
                return within_rate_limit(lambda: load(path, *arguments, **options | {"cache_dir": empty}))

            request = [path, commits[path], arguments, options]
            if options.get("streaming") or not _names_fixed_data(request, options["revision"]):
                return load(path, *arguments, **options)
            return self._data.load(request, fetch, self._scratch.name)

        def load_pinned(path: str, *arguments: Any, **options: Any) -> Any:
            if path in commits:
                with _generators_kept():
                    return load_from_hub(path, *arguments, **{"revision": commits[path], **options})
            if "data_files" in options and path not in paths:
                options["data_files"] = resolved(options["data_files"])
            # The library's own cache goes by a file's time, and would miss an edit that keeps it.
            return load(paths.get(path, [path])[0], *arguments, **{**options, "cache_dir": self._scratch.name})

        with mock.patch.object(datasets, "load_dataset", load_pinned):
            yield

    def run(self, model: "LanguageModel", on_progress: "OnProgress" = lambda done, total: None) -> Outcome:
        with _harness("run the tasks"):
            from lm_eval.evaluator import evaluate

            from marin_assets.inference.harness.model import HarnessModel

            _seed()
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(_SEED)
            options = {"limit": self._limit, "bootstrap_iters": _BOOTSTRAP_DRAWS}
            options |= {"apply_chat_template": self._chat, "fewshot_as_multiturn": self._chat}
            found = evaluate(lm=HarnessModel(model, on_progress), task_dict=self._loaded, **options)
        results = {name: _metrics(values) for name, values in found["results"].items()}
        return Outcome(results, {name: list(map(_item, samples)) for name, samples in found["samples"].items()})


def _names_fixed_data(request: Any, revision: object) -> bool:
    """A task may name a branch or a URL of its own. A stored copy of that would go stale."""
    try:
        text = json.dumps(request, sort_keys=True)
    except TypeError:
        return False
    return "://" not in text and re.fullmatch("[0-9a-f]{40}", str(revision)) is not None


def _load_items(task: ItemsTask) -> dict[str, Any]:
    import datasets
    from lm_eval.api.task import ConfigurableTask

    items = read_items(task.path)
    # Functions and not templates, which would take an item's "1" for a number and its "[a]" for a list.
    config: dict[str, Any] = {
        "output_type": "multiple_choice",
        "doc_to_text": lambda item: item["query"].rstrip(" "),
        "doc_to_choice": lambda item: [choice.lstrip(" ") for choice in item["choices"]],
        "doc_to_target": lambda item: item["gold"],
    }
    if "context" in items[0]:
        config = {
            "output_type": "loglikelihood",
            "target_delimiter": "",
            "doc_to_text": lambda item: item["context"],
            "doc_to_target": lambda item: (
                " " * _needs_space(item["context"], item["continuation"]) + item["continuation"]
            ),
        }
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(items))
    config |= {
        "task": task.name,
        "test_split": "test",
        "fewshot_split": "test",
        "custom_dataset": lambda **_: splits,
    }
    return {"tasks": {task.name: ConfigurableTask(config=config)}}


def _needs_space(context: str, continuation: str) -> bool:
    return bool(context) and not context[-1].isspace() and not continuation[0].isspace()


def _plain(value: Any) -> Any:
    """As JSON holds it. What is not a finite number becomes null."""

    def convert(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.generic | np.ndarray) else str(item)

    return json.loads(json.dumps(value, default=convert), parse_constant=lambda _: None)


def _metrics(values: Mapping[str, Any]) -> dict[str, Any]:
    metrics = {key.removesuffix(",none"): value for key, value in _plain(values).items() if "," in key}
    kept = {key: value if isinstance(value, int | float) else None for key, value in metrics.items()}
    return kept | ({"items": values["sample_len"]} if "sample_len" in values else {})


def _item(sample: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"id": "doc_id", "item": "doc", "target": "target", "requests": "arguments", "responses": "filtered_resps"}
    item = {name: sample[key] for name, key in fields.items()} | {name: sample[name] for name in sample["metrics"]}
    return _plain(item | ({} if sample["filter"] == "none" else {"filter": sample["filter"], "raw": sample["resps"]}))
