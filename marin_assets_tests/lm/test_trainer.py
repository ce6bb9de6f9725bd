import dataclasses
import shutil

import numpy as np
import pytest

from marin_assets.errors import Interrupted, MarinError
from marin_assets.training.loop import Hooks, train
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.lm.examples import assert_trees_close, make_trainer, random_batch, trainer_config

CONFIG = trainer_config()


class Crash(Exception):
    pass


def run(folder, batches=random_batch, checkpoint_every=None, keep_checkpoint_every=None, **hooks):
    config = dataclasses.replace(CONFIG, checkpoint_every=checkpoint_every, keep_checkpoint_every=keep_checkpoint_every)
    hooks = Hooks(more_metrics=lambda row, model: {"check": 1.0} if row["step"] == 8 else {}, **hooks)
    return train(make_trainer(config, batches=batches), str(folder), hooks)


def curve(folder):
    return [(row["step"], row["loss"], row.get("check")) for row in read_metrics(str(folder))]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return run(folder), curve(folder)


def crash_at(step):
    def on_step(row):
        if row["step"] == step:
            raise Crash

    return on_step


def test_stopping_after_every_step_gives_the_same_weights_bit_for_bit(tmp_path, unbroken):
    folder = tmp_path / "a store [1] é"
    for step in range(1, CONFIG.num_train_steps + 1):
        with pytest.raises(Interrupted, match=f"saved at step {step}"):
            run(folder, should_stop=lambda: True)
    assert_trees_close(run(folder), unbroken[0], rtol=0)
    assert [path.name for path in (folder / "state").iterdir()] == ["8"]
    assert curve(folder) == unbroken[1]


def test_a_crash_in_the_middle_of_a_save_and_of_a_line_loses_only_the_steps_since_the_last_save(tmp_path, unbroken):
    with pytest.raises(Crash):
        run(tmp_path, checkpoint_every=3, on_step=crash_at(6))
    half_saved = shutil.copytree(tmp_path / "state" / "3", tmp_path / "state" / "6.orbax-checkpoint-tmp")
    (half_saved / "_CHECKPOINT_METADATA").unlink()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    steps = []
    assert_trees_close(
        run(tmp_path, keep_checkpoint_every=3, on_step=lambda row: steps.append(row["step"])), unbroken[0], rtol=0
    )
    assert steps == [4, 5, 6, 7, 8]
    assert curve(tmp_path) == unbroken[1]
    assert sorted(path.name for path in (tmp_path / "state").iterdir()) == ["3", "6", "8"]


def test_a_nan_fails_and_keeps_the_last_good_state(tmp_path, unbroken):
    def poisoned(step, rows):
        batch = random_batch(step, rows)
        return batch._replace(weights=batch.weights * np.nan) if step == 5 else batch

    with pytest.raises(MarinError, match=r"NaN at step 6\. The state of step 4 is kept"):
        run(tmp_path, poisoned, checkpoint_every=2)
    assert len(curve(tmp_path)) == 5
    assert_trees_close(run(tmp_path), unbroken[0], rtol=0)
