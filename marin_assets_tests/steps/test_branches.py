"""`checkpoint_at` and `branch`. Most runs here have one length and optimizer, so that they share a compiled step."""

import dataclasses
import json
import os
import shutil
import signal

import pytest

from marin_assets import (
    AdamConfig,
    CustomObjective,
    CustomOptimizer,
    LlamaConfig,
    MarinError,
    MuonConfig,
    branch,
    checkpoint_at,
    tokenized,
    train_lm,
)
from marin_assets.orchestration.building.events import Failed
from marin_assets.steps.training.summary import summarize_branch
from marin_assets.training.metrics import read_metrics
from marin_assets.training.origin import Origin
from marin_assets.visuals import downsample
from marin_assets_tests.steps.test_distributed import signal_past
from marin_assets_tests.steps.test_resuming import said
from marin_assets_tests.steps.test_train import MODEL, checkpoint
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences


def record(project, handle):
    return project.folder(handle).record()


def curve(project, handle, name="loss"):
    return [row[name] for row in read_metrics(str(project.path(handle))) if name in row]


def work(project, handle):
    summary = record(project, handle).summary
    return summary["steps_replayed"], summary["steps_trained"]


def states(project, handle):
    return sorted(map(int, os.listdir(project.path(handle) / "state")))


def stop_after(project, handle, step):
    """Returns the step at which it was saved."""
    assert isinstance(signal_past(project, handle, step, signal.SIGTERM)[-1], Failed), "the run was not stopped"
    return len(read_metrics(project.folder(handle).last_attempt().work))


def poisoned(model, batch, *, token):
    """NaN in a batch that has the token."""
    import jax.numpy as jnp

    return -model.log_probs(batch) * jnp.where((batch.inputs == token).any(), jnp.nan, 1)


def by_the_weather(model, batch):
    with open("weather.txt") as file:
        return -model.log_probs(batch) * float(file.read())


def sgd(rate, momentum=None):
    import optax

    return optax.sgd(rate, momentum)


def test_a_branch_without_changes_ends_with_its_parents_digest(project, cache):
    run = checkpoint({cache: 1}, keep_checkpoint_every=16, eval_every=10)
    kept, lost = branch("kept", run, 16, VERSION), branch("lost", run, 27, VERSION)
    project.build(kept, lost)
    for handle, expected_work in ((kept, (0, 24)), (lost, (11, 13))):
        assert record(project, handle).digest == record(project, run).digest
        assert work(project, handle) == expected_work
        assert record(project, handle).checks["replay_exact"]["passed"]
        for name in ("loss", "learning_rate", "validation_loss"):
            assert curve(project, handle, name) == curve(project, run, name)
    assert (states(project, kept), states(project, lost)) == ([16, 32, 40], [27, 32, 40])
    series = record(project, lost).summary["loss_curve"]["series"]
    assert {label: (points[0][0], points[-1][0]) for label, points in series.items()} == {
        "loss of checkpoints/a": (1, 40),
        "loss": (27, 40),
    }
    assert project.build(kept, lost).built == []
    assert not any(decision.warnings for decision in project.plan(kept, lost).values())


def test_a_step_equals_a_run_that_stopped_there(project, cache):
    constant = AdamConfig(learning_rate=1e-2, lr_schedule="constant", warmup=2)
    run = checkpoint({cache: 1}, optimizer=constant, num_train_steps=9)
    short = checkpoint({cache: 1}, "short", optimizer=constant, num_train_steps=5)
    project.build(early := checkpoint_at(run, 5), short)
    assert (str(early), work(project, early)) == (f"checkpoints/a-step-5@{VERSION}", (5, 0))
    assert record(project, early).digest == record(project, short).digest
    for name in ("steps", "tokens", "flops", "final_loss", "validation_loss"):
        assert record(project, early).summary[name] == record(project, short).summary[name]


@pytest.mark.slow
def test_steps_at_both_ends_and_of_a_branch(project, cache):
    run = checkpoint({cache: 1}, keep_checkpoint_every=10)
    skipping = branch("skipping", checkpoint_at(run, 13), 13, VERSION, skip_steps=[15])
    first, last, kept, later = (checkpoint_at(*pair) for pair in ((run, 0), (run, 40), (skipping, 10), (skipping, 14)))
    again = branch("again", skipping, 14, VERSION)
    from_zero = branch("from-zero", run, 0, VERSION)
    project.build(first, last, kept, later, again, from_zero)
    assert record(project, last).digest == record(project, from_zero).digest == record(project, run).digest
    assert record(project, first).summary["steps"] == 0
    assert (kept.parent_run, work(project, kept), work(project, skipping)) == (run, (0, 0), (0, 27))
    assert "validation_loss" in record(project, kept).summary
    assert curve(project, later) == curve(project, run)[:14]
    assert curve(project, skipping)[14] != curve(project, run)[14]
    assert record(project, again).digest == record(project, skipping).digest


@pytest.mark.slow
def test_a_cooldown_costs_its_own_steps_and_equals_a_run_that_was_planned_so(project, cache, small_tokenizer):
    stable = AdamConfig(learning_rate=1e-2, lr_schedule="constant", warmup=2)
    cooling = dataclasses.replace(stable, lr_schedule="wsd", decay=5)
    better = tokenized("tokenized/b", project.write("b.jsonl", jsonl(sentences(90, 7))), small_tokenizer, VERSION)
    run = checkpoint({cache: 1}, optimizer=stable, num_train_steps=20, keep_checkpoint_every=10)
    mixture = {cache: 1, better: 1}
    cooled = branch("cooled", run, 10, VERSION, num_train_steps=15, optimizer=cooling, datasets=mixture, batch_size=8)
    planned = checkpoint(
        [(0, {cache: 1}), (10, mixture)], "planned", optimizer=cooling, num_train_steps=15, batch_size=[(0, 4), (10, 8)]
    )
    project.build(run, planned)
    assert cooled.recipe.estimate(cooled.resources, {}).values["tokens"] == 5 * 8 * 128
    project.build(cooled)
    assert work(project, cooled) == (0, 5)
    assert curve(project, cooled) == pytest.approx(curve(project, planned), rel=1e-5)
    assert curve(project, cooled, "learning_rate") == pytest.approx(curve(project, planned, "learning_rate"))
    assert curve(project, planned, "batch_size") == [4] * 10 + [8] * 5
    assert record(project, cooled).summary["tokens"] == record(project, planned).summary["tokens"] == 80 * 128

    further = branch("further", cooled, 15, VERSION, num_train_steps=17, freeze="embedding", ema_decay=0.5)
    project.build(further)
    assert work(project, further) == (0, 2)
    lineage = project.cli_json("lineage", "further")["artifacts"]
    assert (lineage["further"]["branch"], lineage["cooled"]["branch"]["step"]) == ({"of": "cooled", "step": 15}, 10)
    config = project.cli_json("diff", "checkpoints/a", "cooled")["config"]
    assert (config["branch.step"], config["num_train_steps"]) == ([None, "10"], ["20", "15"])
    assert not [name for name in config if "before" in name]
    assert {each["result"] for each in project.cli_json("reproduce", "further")} == {"identical"}


@pytest.fixture
def diverging(project, small_tokenizer):
    """A dev run that turns NaN in the one step whose batch has a planted document."""
    from marin_assets.data.tokenizer import Tokenizer

    texts = sentences(900)
    texts[450] = "@"
    cache = tokenized("tokenized/a", project.write("train.jsonl", jsonl(texts)), small_tokenizer, "dev")
    (token,) = Tokenizer.from_folder(str(small_tokenizer)).encode_prompt("@")[-1:]
    settings = {"model": MODEL, "batch_size": 4, "num_train_epochs": 0.9, "checkpoint_every": 4}
    run = train_lm("run", "dev", datasets={cache: 1}, objective=CustomObjective(poisoned, {"token": token}), **settings)
    project.build(cache)
    data = run.recipe.open_data(lambda cache: str(project.path(cache)))
    (bad,) = (n + 1 for n in range(data.schedule.steps) if token in data.batches(n, range(4))["inputs"])
    assert bad > 6
    return run, bad


def test_a_branch_gets_past_the_step_at_which_its_parent_failed(project, diverging):
    run, bad = diverging
    past = branch("past", run, bad - 1, "dev", skip_steps=[bad])
    outcome = project.try_build(past)
    assert (outcome.built, list(outcome.failed)) == (["past"], ["run"])
    assert f"NaN at step {bad}" in outcome.failed["run"]
    assert work(project, past)[0] == (bad - 1) % 4
    origin = json.loads((project.path(past) / "branch.json").read_text())
    assert (origin["state_step"], len(origin["state_sha256"])) == ((bad - 1) // 4 * 4, 64)
    attempt = project.folder(run).last_attempt()
    assert record(project, past).provenance["unfinished_parent"] == {"run": "run@dev", "attempt": attempt.id}
    plan = project.plan(past, branch("other", run, 5, "dev"))
    assert [plan[name].action for name in ("run", "past", "other")] == ["skip", "cached", "build"]
    taught = branch("taught", run, 5, "dev", objective=CustomObjective(poisoned, {"token": run / "metrics.jsonl"}))
    assert project.plan(taught)["run"].action == "resume"
    project.folder(run).delete()
    assert project.build(past).built == []


@pytest.mark.slow
def test_a_failed_parent_in_dagster_and_in_the_commands(project, diverging, small_tokenizer):
    run, bad = diverging
    token = run.recipe.objective.arguments["token"]
    experiment = f"""
        from marin_assets import *
        from marin_assets_tests.steps.test_branches import MODEL, poisoned

        def build():
            cache = tokenized("tokenized/a", {str(project.root / "train.jsonl")!r}, {str(small_tokenizer)!r}, "dev")
            run = train_lm(
                "run", "dev", datasets={{cache: 1}}, objective=CustomObjective(poisoned, {{"token": {token}}}),
                model=MODEL, batch_size=4, num_train_epochs=0.9, checkpoint_every=4,
            )
            past = branch("past", run, {bad - 1}, "dev", skip_steps=[{bad}])
            return [run, past, checkpoint_at(past, {bad})]
    """
    assert "training diverged" in project.cli("run", project.write("exp.py", experiment), status=1)
    assert project.store.folder(f"past-step-{bad}", "dev").record()
    assert f"branch of run at step {bad - 1}" in project.cli("lineage", "past")
    assert "past@dev" in project.cli("lineage", "tokenized/a")
    assert {each["result"] for each in project.cli_json("reproduce", "past")} == {"identical"}
    (project.path(checkpoint_at(past := branch("past", run, bad - 1, "dev"), bad)) / "notes.txt").write_text("mine")
    reasons = {each["name"]: each["reason"] for each in project.cli_json("gc")}
    assert (reasons["run"], reasons["past"]) == (f"{past} branches from it", f"past-step-{bad}@dev branches from it")


@pytest.mark.slow
def test_a_stopped_parent_is_left_so_and_may_be_finished_later(project, cache):
    run = checkpoint({cache: 1}, num_train_steps=300, checkpoint_every=5)
    reached = stop_after(project, run, 12)
    newest = project.folder(run).last_attempt().work + f"/state/{reached}"
    with open(f"{newest}/history.gz", "ab") as file:
        file.write(b"damage")
    early, beyond = checkpoint_at(run, reached), branch("beyond", run, reached + 9, VERSION)
    assert "is damaged or incomplete" in said(project.build(early, beyond).events)
    assert (record(project, run), len(project.folder(run).attempts())) == (None, 1)
    assert 0 < work(project, early)[0] <= 5
    assert project.build(run, early, beyond).built == ["checkpoints/a"]
    assert record(project, beyond).digest == record(project, run).digest


@pytest.mark.slow
def test_steps_that_come_out_otherwise_are_refused_or_warned_of(project, cache):
    weather = project.write("weather.txt", "1")
    settings = {"model": MODEL, "batch_size": 4, "num_train_steps": 4, "objective": CustomObjective(by_the_weather)}
    project.build(run := train_lm("run", "dev", datasets={cache: 1}, **settings))
    weather.write_text("1.1")
    assert "step 1 was trained again from step 0, and its loss is" in project.error(checkpoint_at(run, 2))
    weather.write_text("1.00001")
    project.build(early := checkpoint_at(run, 2))
    assert "only within rounding" in project.plan(early)[early.name].warnings[0]


@pytest.mark.slow
def test_a_branch_is_stale_once_its_unfinished_parent_went_another_way(project, cache):
    weather = project.write("weather.txt", "1")
    settings = {"model": MODEL, "batch_size": 4, "num_train_steps": 300, "objective": CustomObjective(by_the_weather)}
    run = train_lm("run", "dev", datasets={cache: 1}, **settings)
    stop_after(project, run, 2)
    project.build(early := checkpoint_at(run, 2))
    shutil.rmtree(project.path(run))
    weather.write_text("2")
    project.build(train_lm("run", "dev", datasets={cache: 1}, **settings))
    assert project.plan(early)[early.name].reason == "input run was trained again, and went another way"


@pytest.mark.slow
def test_an_optimizer_of_ones_own_must_keep_the_same_state(project, cache):
    run = checkpoint({cache: 1}, optimizer=CustomOptimizer(sgd, {"rate": 0.1}), num_train_steps=2)
    heavier = branch("heavier", run, 1, VERSION, optimizer=CustomOptimizer(sgd, {"rate": 0.1, "momentum": 0.9}))
    assert "keeps another state than its parent's" in project.error(heavier)


def test_a_branchs_curve_is_as_smooth_as_its_parents(cache):
    point = branch("b", checkpoint({cache: 1}, num_train_steps=1000), 500, VERSION).recipe.branch
    rows = [{"step": step, "loss": 1.0} for step in range(1, 1001)]
    origin = Origin(parent_curve=downsample([(row["step"], 1.0) for row in rows]))
    series = summarize_branch(point, origin, rows[:600])["loss_curve"]["series"]
    assert [second[0] - first[0] for first, second, *_ in series.values()] == [5, 5]


def test_a_branch_is_defined_by_its_whole_past(cache):
    def fingerprint(step=10, rate=1e-2, **changes):
        run = checkpoint({cache: 1}, optimizer=AdamConfig(learning_rate=rate), **changes.pop("of_run", {}))
        return branch("b", run, step, VERSION, optimizer=AdamConfig(), **changes).fingerprint

    assert len({fingerprint(), fingerprint(step=11), fingerprint(rate=1e-3), fingerprint(skip_steps=[12])}) == 4
    assert fingerprint() == fingerprint(of_run={"keep_checkpoint_every": 5}, checkpoint_every=3, run_id="b")
    assert branch("b", checkpoint({cache: 1}, run_id="a"), 1, VERSION).recipe.run_id is None


def test_a_branch_may_end_before_a_stage_and_change_one_field(cache):
    run = checkpoint([(0, {cache: 1}), (30, {cache: 2})], batch_size=[(0, 4), (30, 8)])
    short = branch("b", run, 10, VERSION, num_train_steps=20, **{"optimizer.learning_rate": 1e-3}).recipe
    assert (short.stages, short.batch_stages) == (run.recipe.stages, run.recipe.batch_stages)
    assert (short.optimizer.learning_rate, short.parent.optimizer.learning_rate) == (1e-3, 1e-2)
    in_epochs = branch("b", run, 10, VERSION, num_train_epochs=2, batch_size=2).recipe
    assert (in_epochs.num_train_steps, in_epochs.batch_sizes, in_epochs.parent) == (None, [2], run.recipe)


@pytest.mark.parametrize(
    ("step", "changes", "expected"),
    [
        (41, {}, "ends at step 40, so it has no step 41"),
        (-1, {}, "step must be an integer of at least 0"),
        (10, {"skip_steps": [10]}, "steps after 10, where the branch starts"),
        (10, {"skip_steps": [41]}, "among the 40 steps"),
        (10, {"skip_steps": "12"}, "a list of steps"),
        (10, {"skip_steps": range(11, 10**9)}, "more than the limit"),
        (10, {"skip_step": [12]}, "Did you mean 'skip_steps'"),
        (10, {"group_size": 2}, "a branch of checkpoints/a@.* has no argument 'group_size'"),
        (10, {"num_train_steps": 5}, "For so many more steps, give 15"),
        (40, {"seed": 1}, "changes seed, but ends at step 40, where it starts"),
        (10, {"seq_len": 64}, "seq_len cannot change in a branch"),
        (10, {"shuffle_block": 64}, "shuffle_block cannot change in a branch"),
        (10, {"model": LlamaConfig(128, 16, 64, 2, 1, 1)}, "model cannot change"),
        (10, {"optimizer": MuonConfig()}, "the kind of optimizer cannot change"),
        (10, {"batch_size": [(0, 4), (50, 8)]}, "batch_size: the steps at which stages start"),
        (10, {"batch_size": [(5, 4)]}, "stages of which the first starts at 0"),
        (10, {"batch_size": [(0, 4), (20, 6)], "microbatch_size": 4}, "a divisor of batch_size=6"),
        (10, {"ema_decay": 1}, "ema_decay must be a positive number below 1"),
    ],
)
def test_what_cannot_be_a_branch_is_refused(cache, step, changes, expected):
    with pytest.raises(MarinError, match=expected):
        branch("b", checkpoint({cache: 1}), step, VERSION, **changes)


def test_a_branchs_own_step_keeps_its_changes(cache):
    cooled = branch("b", checkpoint({cache: 1}), 10, VERSION, num_train_steps=20, skip_steps=[12])
    direct, by_step = (branch("c", each, 10, VERSION).recipe for each in (cooled, checkpoint_at(cooled, 10)))
    assert (by_step.num_train_steps, by_step.branch.earlier) == (20, direct.branch.earlier)


def test_only_a_runs_own_steps_can_be_branched(cache):
    with pytest.raises(MarinError, match="a handle from `train_lm`"):
        checkpoint_at(cache, 1)
    with pytest.raises(MarinError, match="Branch from checkpoints/a@"):
        branch("c", branch("b", checkpoint({cache: 1}), 10, VERSION), 5, VERSION)
