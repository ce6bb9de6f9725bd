"""Runs that release 0.1 stopped partway go on from their saved states, to the weights that it reached itself."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from marin_assets import branch, checkpoint_at
from marin_assets.artifacts.graph.handle import lineage
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.training.metrics import read_metrics


@pytest.fixture
def handles(project, monkeypatch):
    monkeypatch.setenv("MARIN_CPU_KERNELS", "on")  # That release had none, and its runs keep to XLA.
    shutil.copytree(Path(__file__).parent / "0.1-unfinished", project.root, dirs_exist_ok=True)
    return {handle.name: handle for handle in lineage(load_experiments(["experiment.py"]))}


def test_what_was_finished_is_cached(project, handles):
    finished = [handle for name, handle in handles.items() if not name.startswith("stopped/")]
    assert [(each.action, each.warnings) for each in project.plan(*finished).values()] == [("cached", ())] * 7


def test_a_custom_model_from_before_the_causality_check_is_served_by_dagster(project, handles):
    project.write("again.py", "from experiment import build as everything\nbuild = lambda: everything()[3]")
    assert "cached   whole/custom@" in project.cli("run", "again.py")


@pytest.mark.parametrize(
    ("name", "saved_step"), [("llama", 24), pytest.param("sparse", 20, marks=pytest.mark.slow), ("custom", 29)]
)
def test_a_stopped_run_resumes_to_the_same_weights(project, handles, name, saved_step):
    stopped, whole = (project.path(handles[f"{kind}/{name}"]) for kind in ("stopped", "whole"))
    (work,) = stopped.glob(".marin/attempts/*/work")
    before = read_metrics(str(work))
    project.build(handles[f"stopped/{name}"])
    rows = read_metrics(str(stopped))
    assert project.folder(handles[f"stopped/{name}"]).record().summary["cpu_kernels"] is False
    # The lines hold timings, so they are equal only if those steps did not run again.
    assert (len(rows), rows[:saved_step]) == (120, before)
    actual, expected = (load_file(folder / "hf/model.safetensors") for folder in (stopped, whole))
    assert actual.keys() == expected.keys()
    for tensor in expected:  # Bits are equal only on the kind of CPU that wrote the store.
        np.testing.assert_allclose(actual[tensor], expected[tensor], atol=2e-4, err_msg=tensor)


def test_a_stopped_run_is_branched_from_its_state(project, handles):
    stopped, whole = handles["stopped/llama"], handles["whole/llama"]
    project.build(same := branch("same", stopped, 26, stopped.version), last := checkpoint_at(whole, 120))
    assert project.folder(stopped).record() is None
    assert [project.folder(each).record().summary["steps_replayed"] for each in (same, last)] == [2, 0]
    assert [project.folder(each).record().summary["cpu_kernels"] for each in (same, last)] == [False, False]
    assert [(project.path(each) / "arithmetic.txt").read_text() for each in (same, last)] == ["xla\n"] * 2
    assert read_metrics(str(project.path(last)))[:-1] == read_metrics(str(project.path(whole)))[:-1]
    actual, expected, copy = (load_file(project.path(each) / "hf/model.safetensors") for each in (same, whole, last))
    for tensor in expected:
        np.testing.assert_allclose(actual[tensor], expected[tensor], atol=2e-4, err_msg=tensor)
        np.testing.assert_array_equal(copy[tensor], expected[tensor])
