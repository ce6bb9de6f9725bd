"""The order in which the loop queues steps, records them and saves."""

import contextlib
import dataclasses
import types
from concurrent.futures import Future

import jax
import numpy as np
import pytest

from marin_assets.errors import Interrupted, MarinError
from marin_assets.training import recording
from marin_assets.training.activities import Activity
from marin_assets.training.loop import Hooks, train
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.lm.examples import assert_trees_close, make_trainer, random_batch
from marin_assets_tests.lm.test_saved_states import CONFIG, CompiledOnce, saved


@pytest.fixture(autouse=True)
def no_step_is_slow(monkeypatch):
    monkeypatch.setattr(recording, "SLOW_CPU_STEP_SECONDS", float("inf"))


def run(folder, validated=(), stop_at=None, batches=random_batch, samples=False, announced=None, **settings):
    """In `order`, q3 is the queueing of step 3, and 3 its line."""
    trainer, order, weights = make_trainer(dataclasses.replace(CONFIG, **settings), batches=batches), [], {}
    trainer.objective.prepare = lambda number, data, model: order.append(f"q{number + 1}") or (data, {})
    trainer.objective.samples = samples
    seen = types.SimpleNamespace(weights=weights, announced=[] if announced is None else announced)

    def evaluate(row, model):
        weights[row["step"]] = jax.tree.map(np.array, model)
        return {}

    hooks = Hooks(
        evaluation_at=lambda step: Activity.VALIDATION if step in validated else None,
        more_metrics=evaluate,
        on_step=lambda row: order.append(str(row["step"])),
        should_stop=lambda: order[-1] == str(stop_at),
        announce=lambda activity, step: seen.announced.append(f"{activity} {step}"),
    )
    with contextlib.suppress(Interrupted):
        seen.model = train(CompiledOnce(trainer.config, trainer.objective, trainer.runtime), str(folder), hooks)
    seen.order = " ".join(order)
    return seen


@pytest.fixture(scope="module")
def one_by_one(tmp_path_factory):
    return run(tmp_path_factory.mktemp("run"), validated=range(9))


ONE_BY_ONE = " ".join(f"q{step} {step}" for step in range(1, 9))


def test_a_step_is_queued_before_the_last_is_awaited_unless_its_state_is_needed(tmp_path, one_by_one):
    seen = run(tmp_path, validated=[4], keep_checkpoint_every=6)
    assert (one_by_one.order, seen.order) == (ONE_BY_ONE, "q1 1 q2 q3 2 q4 3 4 q5 q6 5 6 q7 q8 7 8")
    assert_trees_close(seen.weights[4], one_by_one.weights[4], rtol=0)
    assert_trees_close(seen.model, one_by_one.model, rtol=0)
    # Once each: only the first announcement after a save has that save's deadline.
    assert ", ".join(seen.announced) == (
        "compilation 1, step 1, step 2, step 3, step 4, validation 4, step 5, step 6, save 6, step 7, step 8, save 8, "
        "export 8"
    )


def test_norms_and_profiles_cover_their_own_steps_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(jax.profiler, "start_trace", lambda folder: None)
    monkeypatch.setattr(jax.profiler, "stop_trace", lambda: None)
    monkeypatch.setattr("marin_assets.training.loop.norms_of_step", lambda _: lambda state, _: {"of": int(state.step)})
    assert run(tmp_path, profile_steps=(3, 4), norms_every=7).order == "q1 1 q2 2 q3 q4 3 4 q5 q6 5 6 q7 q8 7 8"
    assert read_metrics(str(tmp_path))[6]["of"] == 6


def test_steps_that_sample_or_are_slow_are_taken_one_by_one(tmp_path, monkeypatch):
    assert run(tmp_path / "sampling", samples=True).order == ONE_BY_ONE
    monkeypatch.setattr(recording, "SLOW_CPU_STEP_SECONDS", 0)
    assert run(tmp_path / "slow").order == ONE_BY_ONE


def test_a_stop_saves_the_step_that_was_already_queued_and_resumes_exactly(tmp_path, one_by_one):
    assert run(tmp_path, stop_at=3).order == "q1 1 q2 q3 2 q4 3 4"
    assert saved(str(tmp_path)) == [4]
    assert_trees_close(run(tmp_path).model, one_by_one.model, rtol=0)
    assert [row["step"] for row in read_metrics(str(tmp_path))] == list(range(1, 9))


@pytest.mark.parametrize("is_next_unreadable", [False, True])
def test_divergence_names_its_own_step_although_the_next_was_queued(tmp_path, is_next_unreadable):
    def poisoned(number, rows):
        if number == 5 and is_next_unreadable:
            raise OSError("gone")
        batch = random_batch(number, rows)
        return batch._replace(weights=batch.weights * np.nan) if number == 4 else batch

    with pytest.raises(MarinError, match=r"NaN at step 5\. The state of step 3 is kept"):
        run(tmp_path, batches=poisoned, announced=(announced := []), checkpoint_every=3)
    assert announced[-1] == "save 3"  # The error waits for that upload, which is not a step that hangs.
    assert (saved(str(tmp_path)), len(read_metrics(str(tmp_path)))) == ([3], 4)


def test_a_steps_time_and_its_wait_for_data_start_when_the_one_before_it_ends():
    recorder = recording.Recorder(*[None] * 7)

    def speed(asked, got, ready, was_missed=False):
        (outcome := Future()).set_result(recording.Outcome({}, ready, was_missed))
        return tuple(recorder._speed(recording.QueuedStep(1, 100, outcome, {}, asked, got, 0)).values())

    assert speed(0, 1, 2) == (50, 1)
    assert speed(1, 1.5, 3) == (100, 0)
    assert speed(2, 6, 7) == (25, 3)
    assert speed(6, 6, 7, was_missed=True) == (50, 0)
