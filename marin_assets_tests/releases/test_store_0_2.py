"""The store with the second code hash, the second classifier format, and training states that have checksums."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from marin_assets import score_documents
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.artifacts.store.record import content_mismatches
from marin_assets.orchestration.building.events import Output
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.curation.corpora import kept


@pytest.fixture
def handles(project):
    shutil.copytree(Path(__file__).parent / "0.2", project.root, dirs_exist_ok=True)
    return {handle.name: handle for handle in lineage(load_experiments(["experiment.py"]))}


def test_it_is_cached_and_whole_and_its_classifier_scores(project, handles):
    finished = [handle for name, handle in handles.items() if name != "stopped"]
    assert [(each.action, each.warnings) for each in project.plan(*finished).values()] == [("cached", ())] * 7
    assert project.cli("verify", *(each.name for each in finished if each.name != "notes")).count("ok ") == 6
    # An adopted folder is verified where it was when it was adopted, and this one has moved with its project.
    assert content_mismatches(project.folder(handles["notes"]).record().files, str(project.root / "notes")) == []
    assert load_file(project.path(handles["classifier"]) / "classifier.safetensors")["format"] == 2
    project.build(scored := score_documents("scored", handles["kept"], handles["classifier"], "dev", key="guess"))
    assert all(round(row["guess"]) == row["score"] for row in kept(project, scored).values())
    project.write("notes/.bad", "edited")
    assert ".bad changed" in project.error(handles["notes"])


def test_the_states_that_an_edit_left_behind_resume_to_the_same_weights(project, handles):
    before = read_metrics(project.folder(handles["stopped"]).attempts()[0].kept)
    events = project.build(handles["stopped"]).events
    assert not [event for event in events if isinstance(event, Output) and "warning" in event.text]
    # The lines hold timings, so they are equal only if those steps did not run again.
    assert read_metrics(str(project.path(handles["stopped"])))[: len(before)] == before != []
    actual, expected = (
        load_file(project.path(handles[name]) / "hf/model.safetensors") for name in ("stopped", "whole")
    )
    for tensor in expected:  # Bits are equal only on the kind of CPU that wrote the store.
        np.testing.assert_allclose(actual[tensor], expected[tensor], atol=2e-4, err_msg=tensor)
