import dagster as dg
import pytest

from marin_assets import MarinError, StepRunner, dagster_definitions, tokenized
from marin_assets.artifacts.graph.recipe import Job
from marin_assets_tests.orchestration.test_dagster import latest, materialize
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.steps import write
from marin_assets_tests.support.text import jsonl


def evaluations(project, name, check):
    with dg.DagsterInstance.from_config(str(project.root / ".dagster")) as instance:
        key = dg.AssetCheckKey(dg.AssetKey(name.split("/")), check)
        history = instance.event_log_storage.get_asset_check_execution_history(key, limit=10)
    return [(each.evaluation.passed, each.evaluation.severity.value) for each in history if each.evaluation]


@pytest.fixture
def leaky(project, small_tokenizer):
    project.write("train.jsonl", jsonl(["one", "<b>two</b> | ![x](http://y)", "three", ""]))
    project.write("valid.jsonl", jsonl(["three", "four", "thre", ""]))
    return tokenized("tokenized/a", "train.jsonl", small_tokenizer, VERSION, validation="valid.jsonl")


def test_a_leak_warns_and_is_reported_even_when_only_a_descendant_is_selected(project, leaky, capsys):
    StepRunner().run([write(name="after", version=VERSION, note=leaky)])
    assert "1 of 4 validation documents are in the training split" in capsys.readouterr().err
    assert evaluations(project, "tokenized/a", "validation_held_out") == [(False, "WARN")]
    assert evaluations(project, "tokenized/a", "ids_in_range") == [(True, "ERROR")]
    assert evaluations(project, "after", "files_intact") == [(True, "ERROR")]
    metadata = latest(project, "tokenized/a").metadata
    assert metadata["train_documents"].value == 4
    assert metadata["preview"].records[1].data == {"first documents": "<b>two</b> | ![x](http://y)"}


def test_an_id_out_of_range_blocks_the_commit(project, leaky, monkeypatch, tmp_path):
    fault = """
        from marin_assets.data.tokenizer import Tokenizer
        encode = Tokenizer.encode_documents
        Tokenizer.encode_documents = lambda *given: (found := encode(*given))._replace(ids=found.ids + 1000)
    """
    monkeypatch.setenv("PYTHONPATH", str(project.write("faults/sitecustomize.py", fault).parent))
    with pytest.raises(MarinError, match="check ids_in_range: ids run from 1,000"):
        StepRunner().run([leaky])
    assert project.folder(leaky).record() is None
    assert evaluations(project, "tokenized/a", "ids_in_range") == [(False, "ERROR")]


@pytest.mark.parametrize(
    ("losses", "passed"), [("3 2 1", [True, True]), ("1 2 3", [True, False]), ("3 NaN 1", [False, True])]
)
def test_the_loss_checks(project, leaky, losses, passed):
    project.write("metrics.jsonl", "".join(f'{{"loss": {loss}}}\n' for loss in losses.split()))
    recipe = checkpoint({leaky: 1}).recipe
    results = recipe.run_checks(Job("a", VERSION, str(project.root), *[None] * 7))
    assert [(check.blocking, results[check.name]["passed"]) for check in recipe.checks()] == list(
        zip([True, False], passed, strict=True)
    )


def test_damage_fails_the_integrity_check_and_checks_alone_read_every_byte(project):
    handle = write(name="a", version=VERSION)
    StepRunner().run([handle])
    (project.path(handle) / "data.txt").write_text("jello")
    with dg.DagsterInstance.from_config(str(project.root / ".dagster")) as instance:
        materialize(dagster_definitions(handle), instance, selection=dg.AssetSelection.all_asset_checks())
    (project.path(handle) / "data.txt").unlink()
    with pytest.raises(MarinError, match="damaged"):
        StepRunner().run([handle])
    assert [passed for passed, _ in evaluations(project, "a", "files_intact")] == [False, False, True]
