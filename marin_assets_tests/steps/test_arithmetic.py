"""Which runs use our CPU kernels, how that is recorded, and that whatever repeats a run keeps to it."""

import os
from types import SimpleNamespace

import pytest

from marin_assets import CustomModel, CustomObjective, branch, llama_nano
from marin_assets.steps.training.arithmetic import began_with_kernels, note_arithmetic
from marin_assets.steps.training.estimate import Inputs
from marin_assets.training.runtime import choose_runtime
from marin_assets_tests.lm import examples
from marin_assets_tests.steps.test_resuming import said
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import VERSION


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": llama_nano, "vocab_size": 50_257}, True),
        ({"model": llama_nano, "vocab_size": 320}, False),
        ({"model": llama_nano, "vocab_size": 50_257, "precision": "bf16"}, False),
        ({"model": CustomModel(examples.Bigram), "vocab_size": 50_257}, True),
    ],
)
def test_a_run_with_a_large_head_gets_the_kernels_and_the_log_says_which_path_it_takes(settings, expected):
    lines = []
    assert choose_runtime(examples.trainer_config(**settings), log=lines.append).kernels is expected
    assert ("computed by our CPU kernels with " if expected else "computed by XLA") in lines[0]


def _by_logits(model, batch):
    return model.logits(batch).max(axis=-1)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [({}, 256), ({"objective": CustomObjective(_by_logits)}, 64), ({"model": examples.SPARSE}, 64)],
    ids=["plain", "user's loss", "experts"],
)
def test_the_kernels_enlarge_a_microbatch_only_where_they_keep_its_memory_small(cache, settings, rows):
    config = checkpoint({cache: 1}, batch_size=512, seq_len=16, **settings).recipe.planned_run(Inputs({})).config
    assert [config.microbatch_rows("cpu", 1, kernels) for kernels in (False, True)] == [64, rows]


def test_what_a_folder_says_of_its_arithmetic(tmp_path):
    folder, lines = str(tmp_path), []
    assert [began_with_kernels(folder, has_parent, lines.append) for has_parent in (False, True)] == [None, False]
    (tmp_path / "state/8").mkdir(parents=True)
    (tmp_path / "state/8/weights").touch()
    assert began_with_kernels(folder, False, lines.append) is False
    note_arithmetic(folder, True)
    assert began_with_kernels(folder, True, lines.append) is True
    assert not lines
    (tmp_path / "arithmetic.txt").write_bytes(b"cpu")
    assert began_with_kernels(folder, False, lines.append) is None
    assert "arithmetic.txt is damaged" in lines[0]


def test_a_branch_replays_a_parent_of_release_0_1_by_xla_even_without_a_state(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("MARIN_CPU_KERNELS", "on")
    run, folder = checkpoint({cache: 1}), str(tmp_path / "branch")
    job = SimpleNamespace(output=folder, inputs={run.name: ""}, rank=SimpleNamespace(index=0), resources=run.resources)
    config, own = examples.trainer_config(batch_size=1), branch("again", run, 3, VERSION).recipe
    assert [phase.runtime(job, config, [], print).kernels for phase in (own, own.parent)] == [False, False]
    assert began_with_kernels(folder, False, print) is False


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs a way to run on one core")
def test_replaying_and_reproducing_keep_the_kernels_and_their_bits_on_one_core(project, cache, monkeypatch):
    monkeypatch.setenv("MARIN_CPU_KERNELS", "on")
    run = checkpoint({cache: 1}, num_train_steps=6, keep_checkpoint_every=2, z_loss_weight=1e-4)
    assert "computed by our CPU kernels" in said(project.build(run).events)
    assert project.folder(run).record().summary["cpu_kernels"] is True
    monkeypatch.setenv("MARIN_CPU_KERNELS", "off")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        project.build(again := branch("again", run, 3, VERSION))
    finally:
        os.sched_setaffinity(0, cores)
    assert project.folder(again).record().digest == project.folder(run).record().digest
    assert {result["result"] for result in project.cli_json("reproduce", run.name)} == {"identical"}
