import shutil

import pytest

from marin_assets_tests.orchestration.test_dagster import EXPERIMENT
from marin_assets_tests.support.project import BIN, CHECKOUT, wait_until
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
