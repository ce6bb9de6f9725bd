"""Several processes and devices, through the whole product."""

import os
import re
import signal

import psutil
import pytest

from marin_assets import MeshConfig, ResourceConfig
from marin_assets.lm.hf.weights import load_hf
from marin_assets.orchestration.building.coordinator import Coordinator
from marin_assets.orchestration.building.events import Failed, ProgressReport
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.lm.examples import assert_trees_close
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import free_port

SETTINGS = {"batch_size": 8, "seq_len": 32, "num_train_steps": 150}
# On one device, 150 steps could be over before a signal arrives.
LONGER = SETTINGS | {"num_train_steps": 1000}


def signal_past(project, handle, step, number):
    """Signal the last of the workers once training is past a step, and return the run's events."""
    events, was_sent = [], False
    for event in Coordinator(project.store, [handle]).run():
        events.append(event)
        is_training = isinstance(event, ProgressReport) and event.progress.unit == "steps"
        if is_training and event.progress.done > step and not was_sent:
            workers = [child for child in psutil.Process().children() if "compute.worker" in " ".join(child.cmdline())]
            workers[-1].send_signal(number)
            was_sent = True
    return events


def stop_early(project, handle, number):
    """Signal a worker once training is under way, and return the message that the run ends with."""
    last = signal_past(project, handle, 0, number)[-1]
    assert isinstance(last, Failed), "the run was not stopped"
    return last.message


@pytest.mark.slow
def test_a_run_moves_from_eight_devices_to_two_processes_and_ends_like_one_device(project, cache, monkeypatch):
    project.build(reference := checkpoint({cache: 1}, "reference", **SETTINGS))
    with monkeypatch.context() as patch:
        patch.setenv("JAX_NUM_CPU_DEVICES", "8")
        handle = checkpoint({cache: 1}, mesh=MeshConfig(data=2, tensor=2), **SETTINGS)
        assert "saved at step" in stop_early(project, handle, signal.SIGTERM)
    handle = checkpoint({cache: 1}, resources=ResourceConfig.with_cpu(replicas=2), **SETTINGS)
    # One process alone is told to stop, and both must save together.
    assert "saved at step" in stop_early(project, handle, signal.SIGTERM)
    earlier, saved = sorted(map(int, os.listdir(project.folder(handle).last_attempt().work + "/state")))
    assert 0 < earlier < saved < 140
    project.build(handle)
    ours, theirs = (project.folder(each) for each in (handle, reference))
    curves = [[row["loss"] for row in read_metrics(folder.path)] for folder in (ours, theirs)]
    assert curves[0] == pytest.approx(curves[1], abs=1e-3)
    assert ours.record().summary["devices"] == "2 x cpu"
    assert ours.record().summary["validation_loss"] == pytest.approx(
        theirs.record().summary["validation_loss"], abs=1e-2
    )
    assert_trees_close(load_hf(ours.path + "/hf"), load_hf(theirs.path + "/hf"), atol=1e-2)


@pytest.mark.slow
def test_a_lost_process_restarts_the_run_instead_of_hanging_it(project, cache):
    handle = checkpoint({cache: 1}, resources=ResourceConfig.with_cpu(replicas=2), **SETTINGS)
    signal_past(project, handle, 0, signal.SIGKILL)
    assert [attempt.status for attempt in project.folder(handle).attempts()] == ["interrupted", "succeeded"]


@pytest.mark.slow
def test_a_frozen_rank_is_noticed_and_the_run_ends_with_an_unbroken_runs_weights(project, cache, monkeypatch):
    settings = SETTINGS | {"resources": ResourceConfig.with_cpu(replicas=2), "checkpoint_every": 60}
    settings["num_train_steps"] = 180
    project.build(unbroken := checkpoint({cache: 1}, "unbroken", **settings))
    monkeypatch.setenv("MARIN_HANG_SECONDS", "5")
    signal_past(project, handle := checkpoint({cache: 1}, **settings), 121, signal.SIGSTOP)
    frozen, resumed = project.folder(handle).attempts()
    assert (frozen.status, resumed.status) == ("interrupted", "succeeded")
    assert re.match(r"step 1\d\d hung for \d+ seconds", frozen.error)
    with open(resumed.log) as log:
        assert re.search("resuming from step (60|120)", log.read())  # The second save may have been under way.
    assert project.folder(handle).record().digest == project.folder(unbroken).record().digest


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_a_resumed_run_reuses_its_compiled_step(project, cache, monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_DEBUG_LOG_MODULES", "jax._src.compiler")
    handle = checkpoint({cache: 1}, **LONGER)
    stop_early(project, handle, signal.SIGTERM)
    project.build(handle)
    hits = []
    for attempt in project.folder(handle).attempts():
        with open(attempt.log) as log:
            hits.append("cache hit for 'jit_train_step'" in log.read())
    assert hits == [False, True]


def test_each_process_is_asked_only_for_its_own_rows(project):
    code = """
        import sys
        import jax, numpy as np
        from marin_assets.lm.config.mesh import MeshShape
        from marin_assets.lm.sharding import Runtime, make_mesh

        jax.config.update("jax_num_cpu_devices", 2)
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": sys.argv[1]}
        jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), **options)
        runtime = Runtime(make_mesh(MeshShape(fsdp=2, tensor=2), jax.devices()))
        runtime.place_rows(8, lambda rows: print("rows", *rows) or np.zeros((len(rows), 3)))
    """
    address, script = f"127.0.0.1:{free_port()}", project.write("rank.py", code)
    ranks = [project.start("python", script, address, rank) for rank in range(2)]
    assert "rows 0 1 2 3\n" in ranks[0].communicate(timeout=120)[0]
    assert "rows 4 5 6 7\n" in ranks[1].communicate(timeout=120)[0]


@pytest.mark.parametrize("resources", [ResourceConfig.with_gpu("H100", 8), ResourceConfig.with_tpu("v6e-4")])
def test_an_absent_accelerator_fails_before_anything_is_built(project, cache, monkeypatch, resources):
    monkeypatch.setattr("marin_assets.compute.local._DEVICE_FILES", {"gpu": (), "tpu": ()})
    run = project.try_build(checkpoint({cache: 1}, resources=resources))
    assert f"asks for a {resources.platform.upper()}, and this machine has none" in run.failed["checkpoints/a"]
    assert run.built == []


def test_a_gpu_that_jax_cannot_use_is_no_reason_to_train_on_the_cpu(project, cache, monkeypatch):
    monkeypatch.setattr("marin_assets.compute.local._DEVICE_FILES", {"gpu": (os.devnull,)})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Is the `gpu` extra installed?" in project.error(checkpoint({cache: 1}, resources=ResourceConfig.with_gpu()))
