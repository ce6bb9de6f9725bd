"""A stopped run, through the whole product: after an edit, and after damage."""

import dataclasses
import signal

import pytest

from marin_assets import CustomModel, tokenized
from marin_assets.orchestration.building.events import Failed, Notice, Output
from marin_assets.steps.training.next_token import TrainLm
from marin_assets.training.metrics import read_metrics
from marin_assets.training.validation import Validation
from marin_assets_tests.lm.examples import Bigram
from marin_assets_tests.lm.test_saved_states import cut, saved, state_files
from marin_assets_tests.steps.test_distributed import signal_past
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import VERSION

SETTINGS = {"model": CustomModel(Bigram), "seq_len": 16, "num_train_steps": 1000}


def said(events):
    return "\n".join(event.text for event in events if isinstance(event, Notice | Output))


@pytest.mark.slow
def test_a_stopped_run_survives_edits_to_its_evaluations_and_a_damaged_state(project, cache, small_tokenizer):
    project.build(unbroken := checkpoint({cache: 1}, "unbroken", **SETTINGS))
    first = checkpoint({cache: 1}, keep_checkpoint_every=100, eval_every=50, **SETTINGS)
    assert isinstance(signal_past(project, first, 100, signal.SIGTERM)[-1], Failed)
    work = project.folder(first).last_attempt().work
    *earlier, newest = saved(work)
    before = read_metrics(work)[: earlier[-1]]
    cut(state_files(work, newest)[-1])

    second = checkpoint({cache: 1}, eval_every=70, **SETTINGS)
    output = said(signal_past(project, second, earlier[-1] + 10, signal.SIGTERM))
    assert f"the saved state of step {newest} is damaged" in output
    assert f"going on from the state of step {earlier[-1]}" in output
    # The lines hold timings, so they are equal only if those steps did not run again.
    assert read_metrics(project.folder(first).last_attempt().work)[: len(before)] == before

    other = tokenized("tokenized/b", "valid.jsonl", small_tokenizer, VERSION)
    last = checkpoint({cache: 1}, validation=other, max_eval_batches=1, eval_every=999, **SETTINGS)
    assert "earlier scores are left out" in said(project.build(last).events)
    folder, rows = project.folder(last), read_metrics(str(project.path(last)))
    assert [row["step"] for row in rows if "validation_loss" in row] == [999, 1000]
    assert rows[99]["tokens_per_second"] == before[99]["tokens_per_second"]
    assert 100 in saved(folder.path)
    assert folder.record().digest == project.folder(unbroken).record().digest

    keeping = checkpoint({cache: 1}, "unbroken", keep_checkpoint_every=500, **SETTINGS)
    decision = project.plan(keeping)["unbroken"]
    assert decision.action == "cached"
    assert "the state of step 500 does not exist" in decision.warnings[0]


def test_every_field_either_decides_the_weights_or_lets_a_run_resume():
    fields = {field.name for field in dataclasses.fields(TrainLm) if field.init and not field.metadata}
    assert fields - set(TrainLm.ignored_on_resume) == {
        *("model", "init_from", "objective", "freeze", "lora", "optimizer", "z_loss_weight", "seed", "precision"),
        *("datasets", "stages", "num_train_steps", "num_train_epochs", "batch_size", "seq_len", "microbatch_size"),
        *("batch_stages", "ema_decay", "branch", "shuffle_block"),
    }


def test_a_finished_run_says_which_kept_states_it_lacks(cache):
    def warnings(*files, **settings):
        return checkpoint({cache: 1}, num_train_steps=6, **settings).recipe.cached_warnings(files)

    assert "the states of steps 2, 4 do not exist" in warnings("state/6/a", keep_checkpoint_every=2)[0]
    assert warnings("state/step-3/a", "state/step-6/a", keep_checkpoint_every=3) == warnings("state/6/a") == []
    assert "no profile of step 4, 5." in warnings("profile/steps-2-3/a", profile_steps=range(2, 6))[0]


def test_scores_from_before_a_doubt_are_not_taken_for_those_of_the_same_text():
    trusted, doubted = (Validation({}, 1, None, 1, "tasks", doubts=doubts).scored() for doubts in (0, 1))
    assert trusted.keys() == doubted.keys()
    assert not trusted.items() & doubted.items()
