import csv
import json
import os
import re
import shlex
import shutil
import statistics
import sys

import pytest

from marin_assets import TokenizedCache
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.support.endpoint import LoopbackEndpoint
from marin_assets_tests.support.project import CHECKOUT, shortened

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]


def test_make_quickstart_from_a_fresh_clone_again_all_cached_and_reproduced(project, monkeypatch):
    monkeypatch.delenv("MARIN_PREFIX")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.copy_checkout(project.root)
    make = ("env", "-u", "MAKEFLAGS", "make", "quickstart", f"PYTHON={os.path.realpath(sys.executable)}")
    first, second = project.command(*make), project.command(*make)
    before, after = map(float, re.search(r"([\d.]+) before training, ([\d.]+) after", first).groups())
    assert after < before - 3
    assert "bits per byte" in first
    counts = [len(re.findall(f"^{word} ", text, re.M)) for text in (first, second) for word in ("built", "cached")]
    assert counts == [5, 0, 0, 5]
    assert int(re.search(r"([\d,]+) +validation$", first, re.M)[1].replace(",", "")) > 30_000

    endings = [re.search(r"^Artifacts: +local_store\n((?:\w.*\n){3})", text, re.M)[1] for text in (first, second)]
    assert endings[0] == endings[1]
    ui, write, start = (shlex.split(line.partition(":")[2]) for line in endings[0].splitlines())
    assert ui == [".venv/bin/marin-assets", "ui", "quickstart"]
    more = project.command("env", *write)
    assert "This function" in more
    project.command("env", *start)
    assert os.path.isfile("my-project/launch.py")

    sample = re.search(r"^  sample (.*?)\n\n", first, re.M | re.S)[1]
    (training_text,) = project.root.glob("local_store/raw/python-prose/*/train.jsonl")
    known, written = words(training_text.read_text()), words(f"{sample} {more}")
    assert share_found(written, known, length=1) > 0.9
    assert share_found(written, known, length=2) > 0.6

    for module in ("quickstart", "_python_prose"):
        os.remove(f"marin_assets/experiments/{module}.py")
    assert project.command("env", ".venv/bin/marin-assets", "reproduce", "evals/quickstart").count("\nidentical") == 5


def words(text):
    return re.findall("[a-z]+", text.lower())


def share_found(written, known, length):
    """Of the runs of so many words."""

    def phrases(sequence):
        return list(zip(*(sequence[start:] for start in range(length)), strict=False))

    return statistics.mean(map(set(phrases(known)).__contains__, phrases(written)))


def test_the_tutorial_runs_unchanged_against_a_hub(project, hub, public_data, small_tokenizer):
    check_tutorial(project, hub, public_data, small_tokenizer)


def check_tutorial(project, hub, public_data, tokenizer):
    hub.commit_folder("roneneldan/TinyStories", public_data / "tinystories")
    hub.commit_folder("marin-community/marin-tokenizer", tokenizer, kind="model")
    script = shutil.copy(CHECKOUT / "marin_assets/experiments/tinystories.py", "tutorial.py")
    project.command(sys.executable, script)
    tokens = project.root / "store/tokenized/tinystories/2026.06.28"
    assert [len(TokenizedCache.open(tokens, split)) for split in ("train", "validation")] == [2000, 216]
    rows = read_metrics(str(project.root / "store/checkpoints/marin-nano-tinystories/2026.06.28"))
    assert len(rows) == 100
    assert rows[-1]["validation_loss"] < rows[0]["loss"] - 1.5
    requests = hub.requests
    assert project.cli("run", "tinystories").count("cached") == 3
    assert hub.requests == requests


def summaries(project, pattern):
    records = (json.loads(path.read_text()) for path in sorted(project.root.glob(f"store/{pattern}/*/artifact.json")))
    return [record["summary"] for record in records]


def test_curation_goes_from_pages_to_a_checkpoint_offline_and_each_stage_has_work(project, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    output = project.cli("run", "curation")
    before, after = map(float, re.search(r"([\d.]+) before training, ([\d.]+) after", output).groups())
    assert after < before - 1.5
    funnel = summaries(project, "curated/*")[-1]["funnel"]["rows"]
    assert len(funnel) == 9
    assert all(kept < read or changed for _, read, kept, _, changed, _ in funnel[:1] + funnel[2:8])


def test_datashop_sets_the_candidate_beside_its_control(project, monkeypatch):
    changes = {"num_train_steps=300": "num_train_steps=20", "num_train_steps=100": "num_train_steps=10"}
    check_datashop(project, monkeypatch, project.write("short.py", shortened("datashop", changes)))


def check_datashop(project, monkeypatch, experiment):
    with LoopbackEndpoint(
        lambda question: f"Score: {min(5, question.partition('<document>')[2].count('.'))}"
    ) as server:
        monkeypatch.setenv("DATASHOP_ENDPOINT", server.url)
        monkeypatch.setenv("DATASHOP_MODEL", "counter")
        project.cli("run", experiment)
    assert server.paid.total() == 200
    assert summaries(project, "datashop/*/classifier")[0]["rank_correlation"] > 0.3
    (results,) = project.root.glob("store/datashop/*/ablation/*/results.csv")
    assert sorted(row["datasets"] for row in csv.DictReader(results.read_text().splitlines())) == [
        "candidate",
        "control",
    ]
