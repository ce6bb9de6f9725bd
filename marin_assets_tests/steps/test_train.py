import ctypes
import math
import os
import signal
import sys

import numpy as np
import psutil
import pytest

from marin_assets import AdamConfig, LlamaConfig, TokenizedCache, tokenized, train_lm
from marin_assets.lm.hf.weights import load_hf
from marin_assets.orchestration.building.events import ProgressReport
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.support.project import VERSION, wait_until
from marin_assets_tests.support.steps import shout
from marin_assets_tests.support.text import jsonl, sentences

MODEL = LlamaConfig(max_seq_len=128, hidden_dim=32, intermediate_dim=64, num_heads=4, num_kv_heads=2, num_layers=2)


def checkpoint(datasets, name="checkpoints/a", **changes):
    settings = {"model": MODEL, "batch_size": 4, "num_train_steps": 40, "optimizer": AdamConfig(learning_rate=1e-2)}
    return train_lm(name, VERSION, datasets=datasets, **{**settings, **changes})


def test_a_checkpoint_learns_and_transformers_agrees_with_its_logits_and_metrics(project, cache):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = project.build(handle := checkpoint({cache: 1.0}, z_loss_weight=1e-4, eval_every=5))
    folder = project.path(handle)
    assert sorted(os.listdir(folder)) == [".marin", "arithmetic.txt", "artifact.json", "hf", "metrics.jsonl", "state"]
    rows, summary = read_metrics(str(folder)), project.folder(handle).record().summary
    assert [row["step"] for row in rows] == list(range(1, 41))
    assert all(row["tokens_per_second"] > 0 for row in rows)
    assert summary["final_loss"] < summary["first_loss"] - 2
    reports = [event.progress for event in run.events if isinstance(event, ProgressReport) and event.handle is handle]
    assert reports[-1].done == 40
    for report in reports:
        latest = {name: value for row in rows[: report.done] for name, value in row.items()}
        live = ("loss", "learning_rate", "tokens_per_second", "validation_loss", "bits_per_byte")
        assert report.values == {name: latest[name] for name in live if name in latest}

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder / "hf"), AutoTokenizer.from_pretrained(folder / "hf")
    text = "The cat sees 🙂 一."
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]])
    assert ids[0, 1:].tolist() == TokenizedCache.open(project.path(cache), "validation")[0][:-1].tolist()
    with torch.no_grad():
        theirs = model(ids, labels=ids)
    np.testing.assert_allclose(load_hf(str(folder / "hf")).logits(ids.numpy()), theirs.logits, atol=1e-4)
    assert summary["validation_loss"] == pytest.approx(float(theirs.loss), abs=1e-4)
    bits = float(theirs.loss) * (ids.shape[1] - 1) / math.log(2)
    assert summary["bits_per_byte"] == pytest.approx(bits / len(text.encode()), abs=1e-4)

    greedy = tokenizer.decode(
        model.generate(ids[:, :3], max_new_tokens=6, do_sample=False)[0], skip_special_tokens=True
    )
    options = ["--prompt", tokenizer.decode(ids[0, 1:3]), "--temperature", 0, "--max-tokens", 6]
    assert project.cli("sample", "checkpoints/a", *options) == greedy + "\n"
    message = project.error(checkpoint({cache: 1.0}, z_loss_weight=1e-4, eval_every=5, optimizer=AdamConfig()))
    assert "optimizer.learning_rate: 0.01 -> 0.0006" in message


def test_caches_from_different_tokenizers_are_refused_before_step_1(project, cache, gpt2):
    other = tokenized("tokenized/b", "train.jsonl", gpt2, VERSION)
    for handle in (checkpoint({cache: 1, other: 1}), checkpoint({cache: 1}, validation=other)):
        assert "different tokenizers" in project.error(handle)
        assert read_metrics(str(project.path(handle))) == []


def test_a_cache_shorter_than_a_sequence_is_refused(project, cache, small_tokenizer):
    short = tokenized("tokenized/b", "valid.jsonl", small_tokenizer, VERSION)
    assert "fewer than one sequence" in project.error(checkpoint({cache: 1, short: 1}))


def test_a_nan_leaves_no_record_and_nothing_downstream(project, cache):
    handle = checkpoint({cache: 1}, optimizer=AdamConfig(learning_rate=1e30, warmup=0), checkpoint_every=1)
    run = project.try_build(shout(name="after", version=VERSION, source=handle))
    assert "training diverged" in run.failed["checkpoints/a"]
    assert project.folder(handle).record() is None
    assert not (project.root / "store" / "after").exists()
    assert os.listdir(project.folder(handle).last_attempt().work + "/state") == ["1"]


EXPERIMENT = """
    import os
    from marin_assets import *

    def build():
        caches = [tokenized(f"tokenized/{{n}}", f"{{n}}.jsonl", "{tokenizer}", "2026.06.28") for n in ("a", "b")]
        return train_lm(
            os.environ.get("NAME", "run"), "dev", model=LlamaConfig(64, 32, 64, 2, 2, 1), batch_size=8,
            optimizer=AdamConfig(learning_rate=float(os.environ.get("RATE", "0.003"))),
            datasets=dict(zip(caches, [0.7, 0.3])), num_train_steps=600, checkpoint_every=int(os.environ["EVERY"]),
        )
"""


@pytest.fixture
def experiment(project, small_tokenizer, optimized, monkeypatch):
    project.write("a.jsonl", jsonl(sentences(300)))
    project.write("b.jsonl", jsonl(sentences(100, seed=1)))
    project.write("exp.py", EXPERIMENT.format(tokenizer=small_tokenizer))
    monkeypatch.setenv("EVERY", "1000")
    return str(project.root / "store/users/tester/run/dev")


def train_past(project, folder, step):
    """Start a run, and return it with its worker frozen soon after `step`."""
    run = project.start("marin-assets", "run", "exp.py")
    wait_until(lambda: len(read_metrics(folder)) > step or run.poll() is not None)
    (worker,) = psutil.Process(run.pid).children()
    worker.suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    return run, worker


@pytest.mark.slow
def test_signals_save_within_a_step_or_two_and_kills_resume_bit_for_bit(project, experiment, monkeypatch):
    folder, saved = project.store.folder("run", "dev"), 0
    for victim in ("worker", "terminal"):
        run, worker = train_past(project, experiment, saved + 20)
        reached = len(read_metrics(folder.last_attempt().work))
        if victim == "terminal":
            os.killpg(run.pid, signal.SIGINT)
            wait_until(lambda run=run: "Stopping" in run.stdout.readline())
            wait_until(lambda worker=worker: has_pending_signal(worker))
        terminate_main_thread(worker)
        worker.resume()
        assert "Traceback" not in run.communicate(timeout=60)[0]
        attempt = folder.last_attempt()
        saved = max(map(int, os.listdir(attempt.work + "/state")))
        assert (run.returncode != 0, attempt.status) == (True, "interrupted")
        assert reached <= saved <= reached + 2
    monkeypatch.setenv("EVERY", "7")
    run, worker = train_past(project, experiment, saved + 30)
    worker.kill()
    run.kill()
    assert "resuming" in project.cli("run", "exp.py")
    monkeypatch.setenv("EVERY", "1000")
    monkeypatch.setenv("NAME", "unbroken")
    project.cli("run", "exp.py")
    unbroken = project.store.folder("unbroken", "dev")
    assert folder.record().digest == unbroken.record().digest
    assert [row["loss"] for row in read_metrics(folder.path)] == [row["loss"] for row in read_metrics(unbroken.path)]


def terminate_main_thread(worker):
    """A signal for a frozen process goes to whichever thread wakes first, and that may then wait steps for a core."""
    if sys.platform == "linux":
        assert ctypes.CDLL(None).tgkill(worker.pid, worker.pid, signal.SIGTERM) == 0
    else:
        worker.terminate()


def has_pending_signal(worker):
    """Without /proc there is no way to ask, so give the coordinator time."""
    try:
        with open(f"/proc/{worker.pid}/status") as status:
            (pending,) = (int(line.split()[1], 16) for line in status if line.startswith("ShdPnd"))
        return bool(pending & 1 << (signal.SIGTERM - 1))
    except FileNotFoundError:
        return psutil.cpu_percent(interval=1) is not None


@pytest.mark.slow
def test_a_killed_run_starts_from_the_first_step_once_its_learning_rate_changes(project, experiment, monkeypatch):
    monkeypatch.setenv("EVERY", "10")
    run, worker = train_past(project, experiment, 60)
    worker.kill()
    run.kill()
    monkeypatch.setenv("RATE", "0.006")
    monkeypatch.setenv("EVERY", "1000")
    assert "building: changed since its last attempt" in project.cli("run", "exp.py")
    rates = [row["learning_rate"] for row in read_metrics(experiment)]
    assert len(rates) == 600
    assert rates[6] == pytest.approx(0.006)
