import importlib
import json
import math
import os
import sys
import tomllib

import pytest

from marin_assets_tests.speech.clips import librispeech, save_small_mimi
from marin_assets_tests.support.datasets import LIBRISPEECH, commit_tiny_stories, commit_tokenizer
from marin_assets_tests.support.project import CHECKOUT
from marin_assets_tests.support.text import sentences


def summary(project, pattern):
    (record,) = project.root.glob(f"store/users/tester/{pattern}/dev/artifact.json")
    return json.loads(record.read_text())["summary"]


def dependencies(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"]


def test_a_new_project_names_our_source_without_its_secret_and_overwrites_nothing(project, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    assert """cd 'my "first" one'\n  marin-assets run launch.py\n""" in project.cli("new", 'my "first" one')
    assert dependencies(project.root / 'my "first" one') == [f"marin-assets @ {CHECKOUT.as_uri()}"]
    project.cli("new", "b", "--template", "speech-asr", "--source", "https://me:secret@host.test/a.git@v1?token=secret")
    assert dependencies(project.root / "b") == ["marin-assets[speech] @ git+https://host.test/a.git@v1"]
    project.write("c/README.md", "mine")
    assert "already has a README.md" in project.cli("new", "c", status=1)
    assert os.listdir("c") == ["README.md"]


@pytest.mark.parametrize("template", ["tiny_stories", "speech_asr"])
def test_a_smoke_run_shares_no_name_with_a_real_one(template, monkeypatch):
    from marin_assets.artifacts.graph.handle import lineage

    graphs = {}
    for accelerator in ("cpu", "gpu", "tpu"):
        monkeypatch.setenv("ACCELERATOR", accelerator)
        graphs[accelerator] = lineage([importlib.import_module(f"marin_assets.templates.{template}").build()])
    assert {handle.name for handle in graphs["cpu"]}.isdisjoint(handle.name for handle in graphs["tpu"])
    trained = [handle for handle in lineage([*graphs["gpu"], *graphs["tpu"]]) if handle.recipe.kind == "checkpoint"]
    assert [(each.resources.platform, each.recipe.batch_size, each.recipe.num_train_steps) for each in trained] == [
        ("gpu", 128, 2000),
        ("tpu", 128, 2000),
    ]


def check_tiny_stories(project, hub, tokenizer, vocab_size):
    commit_tiny_stories(hub)
    commit_tokenizer(hub, tokenizer, vocab_size)
    project.cli("new", ".")
    project.command("env", "ACCELERATOR=cpu", sys.executable, "launch.py")
    found = summary(project, "checkpoints/*")
    assert (found["tokens"], found["parameters"], found["first_loss"]) == (
        8192,
        722_048 + 2 * 128 * vocab_size,
        pytest.approx(math.log(vocab_size), abs=0.2),
    )
    assert project.cli("plan", "launch.py").count("cached") == 3


def check_speech_asr(project, hub, mimi):
    texts = [" ".join(sentences(2, seed)) for seed in range(25)]
    hub.commit("openslr/librispeech_asr", {"clean/validation/0000.parquet": librispeech(texts)}, also_as=LIBRISPEECH)
    files = {name: (mimi / name).read_bytes() for name in ("config.json", "model.safetensors")}
    hub.commit("kyutai/mimi", files, "model")
    project.cli("new", ".", "--template", "speech-asr")
    project.command("env", "ACCELERATOR=cpu", sys.executable, "launch.py")
    (counts,) = (json.loads(path.read_text()) for path in project.root.glob("store/encoded/*-split/*/counts.json"))
    results = summary(project, "evals/*")
    assert (counts["read"], results["clips"]) == (20, counts["validation_documents"])
    assert results["word_error_rate"] == results["errors"] / results["words"] > 0.5
    assert summary(project, "checkpoints/*")["tokens"] == 8 * 4096


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_tiny_stories(project, hub, small_tokenizer):
    check_tiny_stories(project, hub, small_tokenizer, 512)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_speech_asr(project, hub, tmp_path):
    check_speech_asr(project, hub, save_small_mimi(tmp_path / "mimi"))
