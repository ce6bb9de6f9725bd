"""Each folder here holds a store that a release wrote. It must stay cached and readable for good."""

import json
import shutil
from pathlib import Path

import pytest

from marin_assets import TokenizedCache, perplexity, score_documents
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.orchestration.experiments import load_experiments
from marin_assets_tests.curation.corpora import kept, removed
from marin_assets_tests.support.steps import write


@pytest.fixture
def handles(project):
    shutil.copytree(Path(__file__).parent / "0.1", project.root, dirs_exist_ok=True)
    return {handle.name: handle for handle in lineage(load_experiments(["experiment.py"]))}


def test_it_is_cached_and_whole(project, handles):
    assert len(handles) == 10
    assert {(decision.action, decision.warnings) for decision in project.plan(*handles.values()).values()} == {
        ("cached", ())
    }
    assert project.cli("verify").count("ok ") == 10
    assert "beats_a_constant" in project.cli("show", "classifier")
    tokens = project.path(handles["tokens"])
    assert Tokenizer.from_folder(str(tokens)).decode(TokenizedCache.open(tokens)[0]) == "1 AND 1 MAKE 2."
    assert removed(project, handles["distinct"])["sums.jsonl#36"] == ("duplicate", "sums.jsonl#1")


def test_new_steps_read_it_as_that_release_did(project, handles):
    loss = perplexity("again", handles["model"], {"sums": handles["tokens"]}, "dev")
    scored = score_documents("scored", handles["distinct"], handles["classifier"], "dev", key="guess")
    assert sorted(project.build(loss, scored).built) == ["again", "scored"]
    then, now = (json.loads((project.path(each) / "results.json").read_text()) for each in (handles["loss"], loss))
    assert now["sums"]["loss"] == pytest.approx(then["sums"]["loss"], rel=1e-4)
    assert kept(project, scored)["sums.jsonl#7"]["guess"] == pytest.approx(5.9711, abs=1e-3)


def test_a_dev_step_follows_a_rebuilt_checkpoint_whose_weights_are_the_same(project, handles):
    project.build(plot := write(name="plot", version="dev", note=handles["model"]))
    record = project.path(handles["model"]) / "artifact.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"attempt": "000002-later"}))
    assert project.plan(plot)["plot"].reason == "input model was rebuilt"
