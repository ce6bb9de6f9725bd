"""Workers that have the coordinator's disk and no internet, and workers that must spare the Hub's rate limit."""

import functools
import http.server
import io
import json
import random
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import marin_assets as ma
from marin_assets import storage
from marin_assets.data.hub import Repository
from marin_assets.errors import ReadFailed, Unreachable
from marin_assets.inference.harness.suite import Suite
from marin_assets.inference.harness.task_data import TaskData
from marin_assets.steps.sources.adapter import files_in_artifact, files_of
from marin_assets_tests.evals.conftest import CHOICES, lines, model, results  # noqa: F401
from marin_assets_tests.support.hub import LoopbackHub
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences

QUERY = "model.layers.0.self_attn.q_proj.weight"


def observe(handle):
    return {source.label: source.observe(None, False) for source in handle.sources}


def prefetch(handle, cache):
    handle.recipe.prefetch(sources := observe(handle), cache)
    return sources


def publish_piqa(hub):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist([{"goal": "Count", "sol1": "a", "sol2": "b", "label": 0}] * 2)
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    hub.commit("baber/piqa", {f"{split}.parquet": content.getvalue() for split in ("train", "validation")})


@pytest.fixture
def models(project, hub, hub_in_process, model, tmp_path, monkeypatch):  # noqa: F811
    """`org/base`, in two shards, and `org/adapter`, which is also the folder `adapter`."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    base = shutil.copytree(model, tmp_path / "base")
    tensors = safetensors.numpy.load_file(base / "model.safetensors")
    (base / "model.safetensors").unlink()
    shards = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file({name: tensors[name] for name in tensors if shards[name] == shard}, base / shard)
    (base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (base / "pytorch_model.bin").write_text("never read")
    commit = hub.commit_folder("org/base", base, "model")
    config = {"base_model_name_or_path": "org/base", "revision": commit, "peft_type": "LORA", "r": 2}
    project.write("adapter/adapter_config.json", json.dumps(config | {"target_modules": ["q_proj"]}))
    factors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{side}.weight": np.full(shape, 0.1, "f4")
        for layer in range(2)
        for side, shape in [("A", (2, 32)), ("B", (32, 2))]
    }
    safetensors.numpy.save_file(factors, "adapter/adapter_model.safetensors")
    hub.commit_folder("org/adapter", Path("adapter"), "model")


@pytest.fixture
def web(project):
    """Serves the working directory, and counts requests."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.requests += 1

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=project.root)
    ) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", 0
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield server
        server.shutdown()


def fine_tuning():
    tokens = ma.tokenized("tokenized/a", "train.jsonl", "org/base", VERSION)
    settings = {"batch_size": 2, "seq_len": 32, "num_train_steps": 2, "evals": ["piqa"]}
    return tokens, ma.train_lm("checkpoints/a", VERSION, init_from="org/adapter", datasets={tokens: 1}, **settings)


_COORDINATOR = f"""
import sys
from {__name__} import fine_tuning, prefetch
for handle in fine_tuning():
    prefetch(handle, sys.argv[1])
assert "jax" not in sys.modules and "lm_eval" not in sys.modules
"""


@pytest.mark.slow
def test_after_a_prefetch_workers_send_the_hub_no_request(project, hub, models, monkeypatch):
    publish_piqa(hub)
    project.write("train.jsonl", jsonl(sentences(50)))
    project.command(sys.executable, "-c", _COORDINATOR, project.store.cache)
    assert "pytorch_model.bin" not in hub.bytes_sent
    with LoopbackHub() as workers_hub:
        monkeypatch.setenv("HF_ENDPOINT", workers_hub.url)
        project.build(run := fine_tuning()[1])
    assert workers_hub.requests == 0
    assert "eval/piqa/acc" in project.folder(run).record().summary


def _with_pairs(**arguments):
    pairs = ma.tokenized_preferences("pairs", "pairs.jsonl", "org/base", VERSION)
    return ma.train_dpo("a", VERSION, preferences=pairs, batch_size=2, num_train_steps=4, **arguments)


def _distilling(teacher):
    objective = ma.CustomObjective(_loss, {"teacher": ma.FrozenModel(teacher)})
    settings = {
        "model": ma.LlamaConfig(32, 32, 64, 4, 2, 2),
        "batch_size": 2,
        "num_train_steps": 2,
        "objective": objective,
    }
    return ma.train_lm("a", VERSION, datasets={fine_tuning()[0]: 1}, **settings)


def _loss(model, batch, *, teacher):  # noqa: F811
    return teacher.log_probs(batch) - model.log_probs(batch)


@pytest.mark.parametrize(
    ("named", "make"),
    [
        ("org/adapter", lambda name: ma.generate("a", name, "prompts.txt", VERSION)),
        ("./adapter", lambda name: ma.perplexity("a", name, {"a": fine_tuning()[0]}, VERSION)),
        ("org/base", lambda name: ma.label_documents("a", "prompts.txt", "Rate it.", name, VERSION)),
        ("org/base", lambda name: ma.average_checkpoints("a", [name], VERSION)),
        ("org/base", lambda name: ma.encode_audio("a", "prompts.txt", VERSION, model=name)),
        ("org/base", lambda name: _with_pairs(init_from=fine_tuning()[1], reference=name)),
        ("org/base", lambda name: ma.branch("b", _with_pairs(init_from=name), 2, VERSION)),
        ("org/base", _distilling),
    ],
)
def test_each_kind_of_step_prefetches_its_models_from_a_mirror_too(project, hub, models, named, make):
    project.write("prompts.txt", "The cat")
    hub.is_mirror = True
    state = prefetch(make(named), project.store.cache)[named]
    requests, files = hub.requests, files_of(state, named)
    assert (files.tokenizer().vocab_size, files.stores_other_head()) == (320, False)
    assert files.locate("model.safetensors") is files.locate("chat_template.jinja") is None
    assert all(files.locate(f"model-{number}.safetensors") for number in range(2))
    assert hub.requests == requests


def test_the_base_of_an_adopted_adapter_is_prefetched(project, hub, models):
    project.write("prompts.txt", "The cat")
    prefetch(ma.generate("a", ma.adopt("raw/a", "adapter", VERSION), "prompts.txt", VERSION), project.store.cache)
    requests = hub.requests
    assert files_in_artifact("adapter", "a").adapter.tensors.shapes[QUERY] == (32, 32)
    assert hub.requests == requests > 0


def test_steps_that_fetch_or_call_a_service_need_the_internet():
    url = "https://127.0.0.1:1/a.jsonl"
    from_hub = ma.tokenized("a", "org/data", "org/base", VERSION)
    online = [
        *from_hub.inputs,
        ma.hf_download("a", "org/data", version=VERSION),
        ma.label_documents("a", "a.jsonl", "Rate it.", "big", VERSION, endpoint="http://127.0.0.1:1/v1"),
        ma.tokenized("a", "a.jsonl", "org/base", VERSION, validation=url),
        ma.tokenized("a", ma.adopt("b", url, VERSION), "org/base", VERSION),
        ma.filter_language("a", "a.jsonl", VERSION, model=url),
    ]
    offline = [from_hub, *fine_tuning(), ma.generate("a", "org/base", url, VERSION)]
    assert [each.recipe.needs_internet for each in online + offline] == [True] * 6 + [False] * 4


@pytest.mark.slow
def test_of_two_ranks_one_fetches_a_task_and_both_read_the_copy_of_a_url(project, hub, model, web, monkeypatch):  # noqa: F811
    publish_piqa(hub)
    project.write("mine.jsonl", lines(CHOICES))
    mine, two = f"{web.url}/mine.jsonl?signature=1", ma.ResourceConfig.with_cpu(replicas=2)
    prefetch(ma.evaluate("a", model, mine, VERSION), project.store.cache)
    handle = ma.evaluate("a", model, ["piqa", mine], VERSION, resources=two)
    sources = observe(handle)
    for source in handle.sources:  # From here on, only workers send requests.
        monkeypatch.setattr(type(source), "observe", lambda self, *_: sources[self.label])
    hub.asked.clear()
    web.requests, hub.limited_until = 0, float("inf")
    hub.limits = lambda path: _starts_limit(hub, path)
    project.build(handle)
    assert [found["items"] for found in results(project, handle).values()] == [3, 2]
    assert (web.requests, hub.asked["HEAD", "piqa.py"]) == (0, 2)  # Once before the limit, and once after.
    assert "rate limit is used up" in Path(project.folder(handle).attempts()[-1].log).read_text()


def _starts_limit(hub, path):
    """Each load asks for a script, and then makes an API call that `datasets` does not retry. The limit hits that."""
    is_limited = "/revision/" in path and hub.asked["HEAD", "piqa.py"] > 0
    if is_limited and hub.limited_until == float("inf"):
        hub.limited_until = time.monotonic() + 0.5
    return is_limited


def test_a_damaged_copy_of_a_task_is_fetched_again(tmp_path):
    import datasets

    fetched = []

    def fetch(empty):
        fetched.append(empty)
        whole = datasets.Dataset.from_list([{"goal": "Count to ten"}])
        return datasets.DatasetDict(test=whole, train=whole.select([]))

    def load(commit):
        return TaskData(str(tmp_path / "cache")).load([commit], fetch, str(tmp_path))

    assert load("a")["test"][0] == load("a")["test"][0] == {"goal": "Count to ten"}
    (archive,) = (tmp_path / "cache/tasks").iterdir()
    archive.write_bytes(archive.read_bytes().replace(b"Count to ten", b"Count to two"))
    assert (load("a")["test"][0], len(fetched)) == ({"goal": "Count to ten"}, 2)
    assert (len(load("b")["train"]), len(fetched)) == (0, 3)


@pytest.fixture
def load_pinned(tmp_path, monkeypatch):
    """Loads as a task does, from a Hub whose data changes each time, and whose client draws a jitter."""
    import datasets

    versions = iter(range(100))

    def load_dataset(path, **options):
        random.random()
        return datasets.Dataset.from_list([{"version": next(versions)}])

    def load(**options):
        with Suite([], 1, None, None, TaskData(str(tmp_path / "cache")))._pinned_datasets({"org/a": "a" * 40}, {}):
            return datasets.load_dataset("org/a", **options)[0]["version"]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return load


def test_the_rank_that_fetches_a_task_shuffles_it_as_the_others_do(load_pinned):
    before = random.getstate()
    load_pinned()
    assert random.getstate() == before


def test_no_copy_is_kept_of_a_branch_or_url_that_a_task_names(load_pinned):
    each_twice = [{}, {"revision": "b" * 40}, {"revision": "dev"}, {"data_files": "https://127.0.0.1:1/a.jsonl"}]
    assert [load_pinned(**options) for options in each_twice for _ in range(2)] == [0, 0, 1, 1, 2, 3, 4, 5]


def test_a_task_is_read_again_if_another_job_replaces_its_copy(load_pinned, monkeypatch):
    load_pinned()
    open_file = storage.open_file

    def fail_once(path):
        monkeypatch.setattr(storage, "open_file", open_file)
        raise ReadFailed("it was replaced while it was read")

    monkeypatch.setattr(storage, "open_file", fail_once)
    assert load_pinned() == 0


def test_a_used_up_rate_limit_is_waited_for_as_long_as_the_hub_says(hub, hub_in_process, monkeypatch):
    commit, waits = hub.commit("org/data", {"a.txt": "text"}), []
    repository = Repository("org/data", "dataset", commit)
    (file,) = repository.files()

    def sleep(seconds):
        waits.append(round(seconds))
        hub.limited_until = 0

    monkeypatch.setattr("marin_assets.data.hub.time", type("Clock", (), {"sleep": staticmethod(sleep)}))
    for call, expected in [(lambda: repository.info().sha, commit), (lambda: repository.open(file).read(4), b"text")]:
        hub.limited_until = time.monotonic() + 280
        assert call() == expected
    assert waits == [pytest.approx(281, abs=5)] * 2
    monkeypatch.setattr("marin_assets.data.hub.time.sleep", waits.append)
    hub.limited_until = time.monotonic() + 280
    with pytest.raises(Unreachable, match="rate limit stays used up"):
        repository.info()
    assert len(waits) == 2 + 5
