import signal
import socket
import statistics
import sys
import time

import dagster as dg
import pytest

from marin_assets import StepRunner, storage
from marin_assets.training.metrics import read_metrics
from marin_assets.training.tracking import WandbRun, track
from marin_assets_tests.orchestration.test_dagster import latest
from marin_assets_tests.steps.test_distributed import LONGER, SETTINGS, stop_early
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import free_port, wait_until
from marin_assets_tests.support.wandb import LoopbackWandb, as_dict, read_offline_run


@pytest.fixture(autouse=True)
def private_wandb(monkeypatch, tmp_path):
    """Even a run that went online by mistake would reach nothing."""
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", f"http://127.0.0.1:{free_port()}")
    for name in ("NETRC", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))


def offline_runs(project):
    return [read_offline_run(path) for path in sorted(project.root.glob("wandb/offline-run-*/*.wandb"))]


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_an_offline_run_holds_config_tags_and_curves_and_keeps_its_id_when_it_resumes(project, cache, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    handle = checkpoint({cache: 1}, tags=["baseline"], **LONGER)
    stop_early(project, handle, signal.SIGTERM)
    project.build(handle)
    own_store = project.path(handle)
    monkeypatch.setenv("MARIN_PREFIX", "a colleague's store")
    monkeypatch.setenv("WANDB_MODE", "online")  # Without a key, and so without a prompt.
    project.build(handle)
    first, resumed, colleague = offline_runs(project)
    starts = [next(record.run for record in run if record.HasField("run")) for run in (first, resumed, colleague)]
    assert starts[0].run_id == starts[1].run_id != starts[2].run_id
    config = as_dict(starts[0].config.update)
    assert (config["optimizer.learning_rate"], config["model"], config["parameters"]) == (0.01, "LlamaConfig", 39_072)
    assert (list(starts[0].tags), starts[0].display_name) == (["baseline"], str(handle))
    logged = [as_dict(record.history.item) for record in (*first, *resumed) if record.HasField("history")]
    rows = read_metrics(str(own_store))
    assert [(row["_step"], row["loss"], row["mfu"]) for row in logged] == [
        (r["step"], r["loss"], r["mfu"]) for r in rows
    ]
    assert 0 < statistics.median(row["mfu"] for row in logged) < 1
    assert logged[-1]["bits_per_byte"] == rows[-1]["bits_per_byte"]


@pytest.mark.slow
def test_with_a_key_it_goes_online_and_the_asset_links_to_the_run(project, cache, monkeypatch):
    with LoopbackWandb() as server:
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        StepRunner().run([checkpoint({cache: 1}, run_id="my-run", **SETTINGS)])
    assert latest(project, "checkpoints/a").metadata["wandb_url"] == dg.UrlMetadataValue(
        f"{server.url}/team/marin/runs/my-run"
    )
    assert [row["_step"] for row in server.history] == list(range(1, 151))


@pytest.mark.slow
def test_a_server_that_is_down_fails_nothing(project, cache, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    monkeypatch.setattr(sys, "argv", ["marin-assets", "run", "-e", "MY_KEY", "given-on-the-command-line"])
    project.build(handle := checkpoint({cache: 1}, **SETTINGS))
    (run,) = offline_runs(project)
    assert sum(record.HasField("history") for record in run) == 150
    (stored,) = project.path(handle).glob("wandb/offline-run-*/*.wandb")
    assert read_offline_run(stored) == run
    assert not any(name in handle.recipe.payload for name in project.folder(handle).record().files if "wandb" in name)
    content = b"".join(path.read_bytes() for path in stored.parent.rglob("*") if path.is_file())
    assert b"k" * 40 not in content
    assert b"given-on-the-command-line" not in content


@pytest.fixture
def tracked_here(project, monkeypatch):
    """For runs in the test's own process, with a key and a folder in a bucket."""
    import wandb

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    yield (folder := f"memory://{project.root.parent.name}")
    wandb.teardown()
    storage.remove(folder)


def stored_logs(folder):
    return [name for name in storage.list_files(folder) if name.endswith(".wandb")]


@pytest.mark.slow
def test_a_silent_server_costs_seconds_and_the_run_is_stored_as_it_grows(project, tracked_here, monkeypatch):
    monkeypatch.setattr("marin_assets.training.tracking._FIRST_CONTACT_SECONDS", 0.3)
    monkeypatch.setattr("marin_assets.training.offline_runs._MIN_SECONDS", 0)
    monkeypatch.setattr("marin_assets.storage.growing._MIN_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        began = time.monotonic()
        with track(WandbRun("a", {}), tracked_here, {}) as tracker:
            assert time.monotonic() - began < 25  # The client alone waits 30 s.
            for step in range(1, 2001):
                tracker.log({"step": step, "loss": 1 / step})
            wait_until(lambda: any(storage.size(f"{tracked_here}/{name}") for name in stored_logs(tracked_here)), 60)
    storage.copy_files(tracked_here, "downloaded", storage.list_files(tracked_here))
    with LoopbackWandb() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        project.command("wandb", "sync", *project.root.glob("downloaded/wandb/*"))
    assert [row["_step"] for row in server.history] == list(range(1, 2001))


@pytest.mark.slow
def test_a_run_that_cannot_be_finished_online_is_stored(tracked_here, tmp_path, monkeypatch):
    import wandb

    with LoopbackWandb() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        with track(WandbRun("a", {}), tracked_here, {}) as tracker:
            assert tracker.url
            server.is_answering.clear()
            tracker.log({"step": 1, "loss": 1})
            monkeypatch.setattr("marin_assets.training.tracking._TIMEOUT_SECONDS", 0.5)
        server.is_answering.set()
        (name,) = stored_logs(tracked_here)
        storage.copy_file(f"{tracked_here}/{name}", str(copy := tmp_path / "copy.wandb"))
        logged = [as_dict(record.history.item) for record in read_offline_run(copy) if record.HasField("history")]
        assert [row["loss"] for row in logged] == [1]
        wandb.teardown()


def test_without_a_key_or_a_mode_it_stays_out_of_the_way(project, cache, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    project.build(checkpoint({cache: 1}, **SETTINGS))
    assert not (project.root / "wandb").exists()
