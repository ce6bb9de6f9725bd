import json

import pytest

from marin_assets import (
    CustomModel,
    FrozenModel,
    MarinError,
    average_checkpoints,
    best_checkpoint,
    generate,
    perplexity,
    speedrun,
    sweep,
)
from marin_assets_tests.lm.examples import Bigram
from marin_assets_tests.steps.test_sweep_ranking import RATE
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.sweeps import DIVERGED, KILLED, build_on

OWN = {"model": CustomModel(Bigram, {"width": 8}), "seq_len": 32}


def test_it_copies_the_best_seed_of_the_best_point_that_never_diverged(cache, tmp_path):
    tuning = sweep("sweeps/a", checkpoint({cache: 1}), {RATE: [0.1, 0.2, 0.3]}, seeds=2)
    best = best_checkpoint(tuning)
    summary = build_on([1.0, 3.0, 1.6, 1.4, KILLED, DIVERGED], tuning, tmp_path, best)
    assert (str(best), best.recipe.kind) == (f"sweeps/a-best@{VERSION}", "checkpoint")
    assert summary["best"] == (tmp_path / "out/hf/model.safetensors").read_text()
    assert summary["best"] == "checkpoints/a/learning_rate-0.2_seed-1"
    assert (summary["bits_per_byte"], summary["within_noise"]) == (1.4, True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["hf", "metrics.jsonl"]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([1.0, 1.0, 2.0, KILLED], "not known, as checkpoints/a/learning_rate-0.2_seed-1 failed: its worker was killed"),
        ([1.0, DIVERGED, DIVERGED, 1.0], "has no winner"),
    ],
)
def test_there_is_no_winner_while_a_run_that_failed_may_be_it(cache, tmp_path, results, message):
    tuning = sweep("sweeps/a", checkpoint({cache: 1}), {RATE: [0.1, 0.2]}, seeds=2)
    with pytest.raises(MarinError, match=message):
        build_on(results, tuning, tmp_path, best_checkpoint(tuning))


@pytest.mark.parametrize("settings", [{"seq_len": 32}, OWN], ids=["llama", "custom"])
def test_steps_run_it_as_they_would_run_any_of_the_runs(cache, settings):
    tuning = sweep("sweeps/a", checkpoint({cache: 1}, **settings), {RATE: [0.1, 0.2]})

    def uses(model):
        steps = perplexity("a", model, {"a": cache}, VERSION), generate("b", model, "prompts.txt", VERSION)
        return [FrozenModel(model).architecture, *(each.canonical | {"model": None} for each in steps)]

    assert uses(best_checkpoint(tuning)) == uses(average_checkpoints("c", tuning.inputs, VERSION))
    assert uses(best_checkpoint(tuning)) == uses(tuning.inputs[0])


def test_what_needs_a_run_or_its_code_says_so(cache):
    best = best_checkpoint(sweep("sweeps/a", checkpoint({cache: 1}, **OWN), {"model.arguments.width": [4, 8]}))
    for use, message in [
        (lambda: best_checkpoint(best), "sweep must be a handle from `sweep`"),
        (lambda: sweep("b", best, {RATE: [0.1]}), "base must be"),
        (lambda: speedrun("b", best, cache, VERSION), "model must be a handle from `train_lm`"),
        (lambda: average_checkpoints("b", [best, best], VERSION), "not known until one has won"),
    ]:
        with pytest.raises(MarinError, match=message):
            use()


EXPERIMENT = """
    import os
    from marin_assets import CustomModel, best_checkpoint, perplexity, sweep, tokenized, train_lm
    from marin_assets_tests.lm.examples import Bigram

    def build():
        cache = tokenized("tokenized/a", "train.jsonl", "{tokenizer}", "dev", validation="valid.jsonl")
        base = train_lm("runs", "dev", model=CustomModel(Bigram, dict(width=4)), datasets={{cache: 1}}, batch_size=4,
                        seq_len=32, num_train_steps=10)
        points = [{{}}, {{"model.arguments.width": 16, "optimizer.learning_rate": 0.03}}]
        points = [*points, {{"optimizer.learning_rate": 1e30}}][: int(os.environ["POINTS"])]
        return perplexity("loss", best_checkpoint(sweep("tuning", base, points)), dict(held_out=cache), "dev")
"""


@pytest.mark.slow
def test_what_is_built_on_it_follows_the_winner_with_that_runs_own_code(project, cache, small_tokenizer, monkeypatch):
    project.write("exp.py", EXPERIMENT.format(tokenizer=small_tokenizer))
    for points, winner in [("1", "runs"), ("3", "runs/width-16_learning_rate-0.03")]:
        monkeypatch.setenv("POINTS", points)
        output = project.cli("run", "exp.py")
        assert ["best", "run", winner] in [line.split() for line in output.splitlines()]
        assert "sample tuning-best@dev" in output
        run, best, loss = (project.store.folder(name, "dev") for name in (winner, "tuning-best", "loss"))
        assert best.record().digest == run.record().digest
        with open(f"{loss.path}/results.json") as file:
            assert json.load(file)["held_out"]["loss"] == pytest.approx(run.record().summary["validation_loss"])
    assert "the noise is unknown" in output
    assert "diverged" in output
    assert "Running code that tester stored with tuning-best" in project.cli("sample", "tuning-best", "--max-tokens", 2)
