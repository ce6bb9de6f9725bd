"""Damaged states and metrics, and attempts whose settings differ, in both formats of state."""

import contextlib
import dataclasses
import functools
import uuid

import jax
import pytest

from marin_assets import CustomModel, storage
from marin_assets.errors import Interrupted
from marin_assets.training import recording
from marin_assets.training.loop import Hooks, train
from marin_assets.training.metrics import METRICS_FILE, read_metrics
from marin_assets.training.processes import wait_for_all
from marin_assets.training.runtime import choose_runtime
from marin_assets.training.saved_states import Keeping, open_states
from marin_assets.training.state_names import state_folders
from marin_assets.training.step import Trainer
from marin_assets_tests.lm.examples import Table, assert_trees_close, make_trainer, trainer_config
from marin_assets_tests.support.project import free_port

CONFIG = trainer_config(model=CustomModel(Table))


class CompiledOnce(Trainer):
    """The tests here train one model many times, and its step is the same in all."""

    def lower(self, shapes):
        return lowered()


@functools.cache
def lowered():
    trainer = make_trainer(CONFIG)
    return trainer.lower(trainer.state_shapes())


@dataclasses.dataclass
class Attempt:
    steps: list
    log: str
    model: object


def attempt(folder, stop_at=None, every=None, keep=None, text="a", eval_every=2, **more):
    """Its "validation loss" is the code of the letter `text`."""
    steps, lines, model = [], [], None

    def evaluate(row, model):
        return {"validation_loss": ord(text)} if text and (row["step"] % eval_every == 0 or row["step"] == 8) else {}

    hooks = Hooks(
        more_metrics=evaluate,
        scored={"validation_loss": text},
        on_step=lambda row: steps.append(row["step"]),
        log=lines.append,
        should_stop=lambda: steps[-1] == stop_at,
        **more,
    )
    plain = make_trainer(dataclasses.replace(CONFIG, checkpoint_every=every, keep_checkpoint_every=keep))
    with pytest.raises(Interrupted) if stop_at else contextlib.nullcontext():
        model = train(CompiledOnce(plain.config, plain.objective, plain.runtime), folder, hooks)
    return Attempt(steps, "\n".join(lines), model)


def saved(folder):
    return sorted(state_folders(storage.list_files(folder)))


def state_files(folder, step):
    """Smallest first."""
    sizes = storage.list_files(folder)
    return [storage.join(folder, name) for name in sorted(sizes, key=sizes.get) if step in state_folders([name])]


def curve(folder):
    return [(row["step"], row["loss"], row.get("validation_loss")) for row in read_metrics(folder)]


def evaluations(folder):
    return {step: chr(value) for step, _, value in curve(folder) if value}


def flip(path):
    content = bytearray(storage.read_bytes(path))
    content[len(content) // 2] ^= 1
    storage.write_bytes(path, bytes(content))


def cut(path):
    storage.write_bytes(path, storage.read_bytes(path)[: storage.size(path) // 2])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("unbroken"))
    return attempt(folder).model, curve(folder)


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    path = str(tmp_path / "run") if request.param == "disk" else f"memory://{uuid.uuid4().hex}/run"
    yield path
    storage.remove(path)


def assert_unbroken(folder, last, unbroken):
    assert_trees_close(last.model, unbroken[0], rtol=0)
    assert curve(folder) == unbroken[1]


@pytest.mark.parametrize("damage", [flip, cut, storage.remove_file])
def test_a_damaged_state_is_reported_and_the_one_before_it_is_used(folder, unbroken, damage):
    attempt(folder, stop_at=5, every=2)
    assert saved(folder) == [4, 5]
    damage(state_files(folder, 5)[-1])
    last = attempt(folder)
    assert "the saved state of step 5 is damaged" in last.log
    assert "going on from the state of step 4" in last.log
    assert last.log.count("resuming from step") == last.log.count("resuming from step 4") == 1
    assert (last.steps, saved(folder)) == ([5, 6, 7, 8], [8])
    assert_unbroken(folder, last, unbroken)


def test_damage_to_any_file_of_a_state_is_found(folder):
    attempt(folder, stop_at=1)
    files = {path: storage.read_bytes(path) for path in state_files(folder, 1)}
    assert len(files) >= 4
    shapes = make_trainer(CONFIG).state_shapes()
    for path in files:
        for damage in (flip, cut, storage.remove_file) if files[path] else (storage.remove_file,):
            for each, content in files.items():
                storage.write_bytes(each, content)
            damage(path)
            with open_states(folder, lambda step: shapes, Keeping(), (lines := []).append) as states:
                assert states.resume() is None, (path, damage)
            assert "step 1 is damaged" in lines[0]


def test_with_every_state_damaged_it_trains_from_the_start(folder, unbroken):
    attempt(folder, stop_at=3, every=2)
    flip(state_files(folder, 2)[-1])
    cut(state_files(folder, 3)[-1])
    last = attempt(folder)
    assert (last.steps[0], last.log.splitlines()[-1]) == (1, "training from the start")
    assert_unbroken(folder, last, unbroken)


def test_a_finished_run_holds_no_damaged_state_or_metrics(folder, unbroken):
    attempt(folder, stop_at=7, keep=2)
    flip(state_files(folder, 2)[-1])
    path = storage.join(folder, METRICS_FILE)
    storage.write_bytes(path, storage.read_bytes(path).replace(b'"loss": 4', b'"loss": 5'))
    last = attempt(folder, keep=2)
    assert "the saved state of step 2 is damaged" in last.log
    assert "metrics.jsonl is damaged" in last.log
    assert (last.steps, saved(folder)) == ([8], [4, 6, 8])
    assert_unbroken(folder, last, unbroken)


def test_a_kept_state_outlasts_any_later_keep_checkpoint_every(folder, unbroken):
    attempt(folder, stop_at=2, keep=2)
    assert attempt(folder, stop_at=5, every=1).log == "resuming from step 2"
    last = attempt(folder, keep=3)
    assert "keep_checkpoint_every=3, but the state of step 3 does not exist" in last.log
    assert saved(folder) == [2, 6, 8]
    assert_unbroken(folder, last, unbroken)


def test_scores_stay_while_the_text_does_and_the_last_step_always_has_those_of_now(tmp_path, unbroken):
    folder = str(tmp_path)
    attempt(folder, stop_at=2)
    assert attempt(folder, stop_at=4, eval_every=3).log == "resuming from step 2"
    assert evaluations(folder) == {2: "a", 3: "a"}
    assert "earlier scores are left out" in attempt(folder, text="b").log
    assert evaluations(folder) == {6: "b", 8: "b"}
    for text, expected in [("c", {8: "c"}), ("", {})]:
        last = attempt(folder, text=text)
        assert (last.steps, evaluations(folder)) == ([], expected)
    assert_trees_close(last.model, unbroken[0], rtol=0)
    assert [row[:2] for row in curve(folder)] == [row[:2] for row in unbroken[1]]


def as_release_0_1_wrote_it(folder):
    for name in storage.list_files(folder):
        if name.endswith((".sha256", "/history.gz", "/kept")):
            storage.remove_file(storage.join(folder, name))


def test_states_without_checksums_resume_if_they_can_be_read(folder, unbroken):
    attempt(folder, stop_at=5, keep=2)
    as_release_0_1_wrote_it(folder)
    files = state_files(folder, 5)
    for path in [path for path in files if "/d/" in path] or files[-1:]:  # Orbax may not need its largest data file.
        cut(path)
    last = attempt(folder)
    assert "the saved state of step 5 is damaged" in last.log
    assert (last.steps, saved(folder)) == ([5, 6, 7, 8], [2, 4, 8])
    assert_unbroken(folder, last, unbroken)


def test_the_scores_of_a_state_without_checksums_are_left_out_if_the_text_has_changed(tmp_path):
    attempt(folder := str(tmp_path), stop_at=5)
    as_release_0_1_wrote_it(folder)
    attempt(folder, text="b", rescored_since_0_1=("validation_loss",))
    assert evaluations(folder) == {6: "b", 8: "b"}


RANK = """
    import os, sys
    import jax

    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": sys.argv[1]}
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), **options)

    from marin_assets_tests.lm.test_saved_states import on_two_processes

    on_two_processes(sys.argv[3])
    sys.stdout.flush()
    jax.distributed.shutdown()
    os._exit(0)  # As a worker does.
"""


def on_two_processes(root):
    config = dataclasses.replace(CONFIG, checkpoint_every=2, keep_checkpoint_every=2)
    trainer, steps = make_trainer(config, choose_runtime(config)), []

    def run(folder, stop_at=None):
        steps.clear()
        hooks = Hooks(on_step=lambda row: steps.append(row["step"]), should_stop=lambda: steps[-1] == stop_at)
        with contextlib.suppress(Interrupted):
            return [leaf.addressable_data(0) for leaf in jax.tree.leaves(train(trainer, folder, hooks))]

    expected = run(f"{root}/unbroken")
    # With steps queued ahead, one process alone asks to stop, and both save the step that is under way.
    recording.SLOW_CPU_STEP_SECONDS, seen = float("inf"), []
    hooks = Hooks(
        evaluation_at=lambda step: None,
        on_step=seen.append,
        should_stop=lambda: (jax.process_index(), len(seen)) == (1, 3),
    )
    with pytest.raises(Interrupted, match="saved at step 4"):
        train(make_trainer(CONFIG, trainer.runtime), f"{root}/queued", hooks)
    assert_trees_close(run(f"{root}/queued"), expected, rtol=0)
    storage.make_folder(f"{root}/bucket/state/step-0")  # With this in it, a folder on a disk gets a bucket's format.
    for folder in (f"{root}/disk", f"{root}/bucket"):
        run(folder, stop_at=7)
        if jax.process_index() == 0:
            # Neighbours by name are hashed by different processes.
            for step, index in [(7, -1), (6, -2), (2, -1)]:
                flip(state_files(folder, step)[index])
        wait_for_all("damage the states")
        assert_trees_close(run(folder), expected, rtol=0)
        assert (steps, saved(folder)) == ([5, 6, 7, 8], [4, 6, 8])
        print(folder, sorted(storage.children(f"{folder}/state")))


@pytest.mark.slow
def test_two_processes_agree_on_which_state_is_intact(project):
    address, script = f"127.0.0.1:{free_port()}", project.write("rank.py", RANK)
    ranks = [project.start("python", script, address, rank, project.root) for rank in range(2)]
    for rank in ranks:
        output = rank.communicate(timeout=300)[0]
        assert rank.returncode == 0, output
        assert "disk ['4', '6', '8']" in output
        assert "bucket ['step-4', 'step-6', 'step-8']" in output
