import re
import shutil

import psutil
import pytest

from marin_assets.training.metrics import read_metrics
from marin_assets_tests.orchestration.test_dagster import EXPERIMENT
from marin_assets_tests.support.project import BIN, CHECKOUT, wait_until
from marin_assets_tests.support.text import sentences
from marin_assets_tests.support.ui import Webserver, browser_page

pytestmark = pytest.mark.slow


def test_dagster_dev_shows_lineage_materializes_and_knows_what_is_out_of_date(project, monkeypatch):
    script = project.write("exp.py", EXPERIMENT)
    for name in ("local.env", "dagster.yaml", "workspace.yaml"):
        shutil.copy(CHECKOUT / name, project.root)
    monkeypatch.setenv("MARIN_EXPERIMENTS", "exp.py")
    project.command("bash", "-ec", f"source local.env; {BIN}/dagster asset materialize --select checkpoints/*")
    server = Webserver(project, "bash", "-ec", f"source local.env; exec {BIN}/dagster dev --port {{port}}")

    def not_fresh():
        return {name: status for name, status in server.assets("staleStatus").items() if status != "FRESH"}

    assert server.assets("dependencyKeys {path}")["checkpoints/lr-0.1"] == [{"path": ["tokenized", "a"]}]
    assert not_fresh() == {"other": "MISSING"}
    script.write_text(script.read_text().replace('text="tokens"', 'text="edited"'))
    server.reload()
    stale = dict.fromkeys(["tokenized/a", "checkpoints/lr-0.1", "checkpoints/lr_0_1"], "STALE")
    wait_until(lambda: not_fresh() == {"other": "MISSING", **stale}, seconds=30)
    with browser_page() as page:
        page.goto(f"{server.url}/asset-groups")
        page.get_by_role("button", name="Materialize all").click()
        wait_until(lambda: server.run_statuses() == ["SUCCESS", "SUCCESS"])
    assert not_fresh() == {}
    assert (project.root / "store/users/tester/tokenized/a/dev/out.txt").read_text() == "edited"


TRAINING = """
    from marin_assets import *

    def build():
        cache = tokenized("tokenized/stories", "stories.txt", "{tokenizer}", "dev")
        return train_lm(
            "checkpoints/small", "dev", model=LlamaConfig(64, 32, 64, 2, 2, 1), datasets={{cache: 1}}, batch_size=8,
            optimizer=AdamConfig(learning_rate=3e-3), num_train_steps=1500,
        )
"""


@pytest.fixture
def checkout(project, monkeypatch):
    """The files that `dg` and `local.env` need, around the real package."""
    for name in ("local.env", "dagster.yaml", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, project.root)
    for name, target in {"marin_assets": CHECKOUT / "marin_assets", ".venv": BIN.parent}.items():
        (project.root / name).symlink_to(target)
    monkeypatch.setenv("MARIN_EXPERIMENTS", "exp.py")
    return "source .venv/bin/activate; source local.env"


@pytest.mark.usefixtures("optimized")
def test_materialize_cancel_resume_and_the_loss_picture_in_a_browser(project, small_tokenizer):
    project.write("stories.txt", "\n".join(["<img src=x> **bold**", *sentences(3000)]))
    project.write("exp.py", TRAINING.format(tokenizer=small_tokenizer))
    server = Webserver(project, "marin-assets", "ui", "exp.py", "--port", "{port}")
    folder = project.store.folder("checkpoints/small", "dev")

    def materialize():
        page.goto(f"{server.url}/asset-groups")
        page.get_by_role("button", name="Materialize all").click()

    def cached_cell():
        page.goto(f"{server.url}/assets/checkpoints/small")
        return page.get_by_role("row").filter(has=page.get_by_text("cached", exact=True))

    with browser_page() as page:
        materialize()
        wait_until(lambda: len(read_metrics(folder.path)) > 50)
        wait_until(lambda: server.assets("assetObservations(limit: 1) {runId}")["checkpoints/small"], pause=0.1)
        # Held still, so that it cannot finish before the browser gets to the button.
        family = psutil.Process(server.process.pid).children(recursive=True)
        (worker,) = (process for process in family if "compute.worker" in " ".join(process.cmdline()))
        worker.suspend()
        page.goto(f"{server.url}/assets/checkpoints/small")
        page.get_by_text(re.compile(r"step [\d,]+ of 1,500")).wait_for()
        page.get_by_role("cell", name="loss", exact=True).wait_for()
        page.goto(f"{server.url}/runs/{folder.last_attempt().dagster_run}")
        page.get_by_text("attention xla").first.wait_for()
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
        wait_until(lambda: server.run_statuses() == ["CANCELING"])
        worker.resume()
        wait_until(lambda: server.run_statuses() == ["CANCELED"])
        assert folder.last_attempt().error.startswith("saved at step")
        stopped_at = read_metrics(folder.path)
        step = folder.last_attempt().error.split()[-1]
        page.goto(f"{server.url}/assets/checkpoints/small")
        page.get_by_text(f"stopped (saved at step {step})").wait_for()

        materialize()
        wait_until(lambda: server.run_statuses() == ["SUCCESS", "CANCELED"])
        assert read_metrics(folder.path)[: len(stopped_at)] == stopped_at
        page.goto(f"{server.url}/runs/{folder.last_attempt().dagster_run}?logs=resuming")
        page.get_by_text(f"resuming from step {step}").first.wait_for()
        assert "false" in cached_cell().inner_text()
        page.get_by_role("row").filter(has_text="loss_curve").get_by_text("Show Markdown").click()
        picture = page.get_by_alt_text("loss curve")
        wait_until(lambda: picture.evaluate("image => image.naturalWidth") == 640)

        materialize()
        wait_until(lambda: server.run_statuses() == ["SUCCESS", "SUCCESS", "CANCELED"])
        assert "true" in cached_cell().inner_text()
        page.goto(f"{server.url}/assets/tokenized/stories")
        page.get_by_text("<img src=x> **bold**", exact=True).wait_for()


def test_dg_launch_and_dg_dev(project, checkout):
    project.write("exp.py", EXPERIMENT)
    project.command("bash", "-ec", f"{checkout}; dg launch --assets checkpoints/*")
    server = Webserver(project, "bash", "-ec", f"{checkout}; exec dg dev --port {{port}}")
    assert {name for name, status in server.assets("staleStatus").items() if status != "FRESH"} == {"other"}
