"""Training on two nodes."""

import psutil
import pytest

from marin_assets_tests.cluster import experiments
from marin_assets_tests.cluster.experiments import folder, has_saved, losses
from marin_assets_tests.cluster.slurm.conftest import configure
from marin_assets_tests.support.project import wait_until

pytestmark = pytest.mark.slurm

TWO_NODES = "ResourceConfig.with_cpu(replicas=2)"
# While the file `slow` exists, a process's steps after its 45th take two seconds each.
SLOWED = """
import itertools, os, time
import jax
from marin_assets import CustomObjective

calls = itertools.count()

def dawdle():
    time.sleep(2 * (next(calls) >= 45 and os.path.exists("slow")))

def loss(model, batch):
    jax.debug.callback(dawdle)
    return -model.log_probs(batch)
"""


def write_training(project, tokenizer, name, resources):
    path = project.root / experiments.write_training(project, tokenizer, name, resources)
    path.write_text(
        SLOWED + path.read_text().replace("seq_len=32,\n", "seq_len=32, objective=CustomObjective(loss),\n")
    )
    return path.name


def workers():
    def is_worker(process):
        return "compute.worker import main" in " ".join(process.info["cmdline"] or ())

    return list(filter(is_worker, psutil.process_iter(["cmdline"])))


def test_two_nodes_train_as_one_process_does_and_neither_a_kill_nor_the_time_limit_changes_that(
    project, small_tokenizer
):
    project.cli("run", write_training(project, small_tokenizer, "one", None), "--cluster", "local")
    assert "for 2 workers" in project.cli("run", write_training(project, small_tokenizer, "two", TWO_NODES))
    assert losses(project, "two") == pytest.approx(losses(project, "one"), rel=1e-3)

    configure(project, time_limit="1:00")
    project.write("slow", "")
    log = project.root / "run.log"
    run = project.start_logged(
        log, "marin-assets", "run", write_training(project, small_tokenizer, "broken", TWO_NODES)
    )
    wait_until(lambda: has_saved(project, "broken") or run.poll() is not None)
    workers()[-1].kill()
    wait_until(lambda: "going on in a new job" in log.read_text() or run.poll() is not None)
    (project.root / "slow").unlink()
    assert run.wait(300) == 0, log.read_text()

    causes = [attempt.error for attempt in folder(project, "checkpoints/broken").attempts()]
    assert any("was killed" in cause for cause in causes[:-1]) and "its job reached the time limit" in causes
    assert folder(project, "checkpoints/broken").record().digest == folder(project, "checkpoints/two").record().digest
    assert losses(project, "broken") == losses(project, "two")
    project.cli("verify")
