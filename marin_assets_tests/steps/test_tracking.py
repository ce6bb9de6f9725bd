import signal

import dagster as dg
import pytest

from marin_assets import StepRunner
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.orchestration.test_dagster import latest
from marin_assets_tests.steps.test_distributed import LONGER, SETTINGS, stop_early
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import free_port
from marin_assets_tests.support.wandb import LoopbackWandb, as_dict, read_offline_run


@pytest.fixture(autouse=True)
def private_wandb(monkeypatch, tmp_path):
    """Even a run that went online by mistake would reach nothing."""
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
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
    assert 0 < logged[-1]["mfu"] < 1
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
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    project.build(checkpoint({cache: 1}, **SETTINGS))
    (run,) = offline_runs(project)
    assert sum(record.HasField("history") for record in run) == 150


def test_without_a_key_or_a_mode_it_stays_out_of_the_way(project, cache, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    project.build(checkpoint({cache: 1}, **SETTINGS))
    assert not (project.root / "wandb").exists()
