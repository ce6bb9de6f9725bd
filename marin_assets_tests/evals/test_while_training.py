"""Evaluations at intervals, on several processes, and of a user's own model."""

import signal

import pytest

from marin_assets import CustomModel, EvalConfig, ResourceConfig, evaluate, generate, perplexity
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.evals.conftest import CHOICES, lines, read_rows, results
from marin_assets_tests.lm.examples import Bigram
from marin_assets_tests.steps.test_distributed import signal_past
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import VERSION


def evaluations(model, cache, resources=None):
    name = "two" if resources else "one"
    return [
        perplexity(f"{name}/loss", model, {"a": cache}, VERSION, resources=resources),
        evaluate(f"{name}/tasks", model, "task.jsonl", VERSION, resources=resources),
        generate(f"{name}/texts", model, "prompts.txt", VERSION, max_tokens=6, temperature=0, resources=resources),
    ]


@pytest.fixture(autouse=True)
def files(project):
    project.write("task.jsonl", lines(CHOICES))
    project.write("prompts.txt", "The cat\nMy sister paints\nA")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_every_scheduled_evaluation_exists_after_a_stop(project, cache, number):
    settings = {"seq_len": 32, "num_train_steps": 450, "checkpoint_every": 50, "eval_every": 1}
    handle = checkpoint({cache: 1}, evals=EvalConfig("task.jsonl", every=100), **settings)
    signal_past(project, handle, 60, number)
    project.build(loss := evaluations(handle, cache)[0])
    assert [attempt.status for attempt in project.folder(handle).attempts()] == ["interrupted", "succeeded"]
    rows, summary = read_metrics(str(project.path(handle))), project.folder(handle).record().summary
    assert [row["step"] for row in rows if "validation_loss" in row] == list(range(1, 451))
    assert [row["step"] for row in rows if "eval/task/acc_stderr" in row] == [100, 200, 300, 400, 450]
    assert rows[-1]["bits_per_byte"] == pytest.approx(results(project, loss)["a"]["bits_per_byte"], rel=1e-5)
    assert summary["eval/task/acc"] == rows[-1]["eval/task/acc"]
    assert [step for step, _ in summary["task_curves"]["series"]["eval/task/acc"]] == [100, 200, 300, 400, 450]


def test_an_unknown_task_is_refused_before_anything_is_built(project, cache):
    run = project.try_build(checkpoint({cache: 1}, evals=["no_such_task"]))
    assert "no task no_such_task" in run.failed["checkpoints/a"]
    assert run.built == []


def responses(project, handle):
    return [score for item in read_rows(project.path(handle) / "items/task.jsonl") for score, _ in item["responses"]]


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(project, cache):
    model = checkpoint({cache: 1}, seq_len=32)
    one, two = evaluations(model, cache), evaluations(model, cache, ResourceConfig.with_cpu(replicas=2))
    project.build(*one, *two)
    assert results(project, two[0])["a"]["loss"] == pytest.approx(results(project, one[0])["a"]["loss"], rel=1e-4)
    assert responses(project, two[1]) == pytest.approx(responses(project, one[1]), abs=1e-3)
    assert project.folder(two[2]).record().digest == project.folder(one[2]).record().digest


@pytest.mark.slow
def test_a_users_own_model_is_evaluated_through_its_handle(project, cache):
    model = checkpoint({cache: 1}, model=CustomModel(Bigram), seq_len=16, evals=["task.jsonl"])
    project.build(*(handles := evaluations(model, cache)))
    last = read_metrics(str(project.path(model)))[-1]
    assert results(project, handles[0])["a"]["loss"] == pytest.approx(last["validation_loss"], rel=1e-5)
    assert results(project, handles[1])["task"]["acc"] == last["eval/task/acc"]
    assert len(read_rows(project.path(handles[2]) / "data/00000.jsonl")) == 3
    assert "is a custom model" in project.error(perplexity("b", project.path(model), {"a": cache}, VERSION))
