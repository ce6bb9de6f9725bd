"""Failures, damage and deletions as the real UI shows them, with the real daemon."""

import os
import re
import shutil
from pathlib import Path

import pytest

from marin_assets_tests.support.project import CHECKOUT, wait_until
from marin_assets_tests.support.ui import Webserver, browser_page

pytestmark = pytest.mark.slow

EXPERIMENT = """
    from marin_assets import adopt
    from marin_assets_tests.support.steps import meet, shout, write

    def build():
        source = adopt("raw/source", "source.txt", "dev")
        return [
            shout(name="checkpoints/last", version="dev", source=source),
            meet(name="other/long", version="dev", me="started", other="go", timeout=600.0),
            write(name="other/quick", version="2026.06.28"),
        ]
"""


class Ui:
    def __init__(self, server, page):
        self.server, self.page = server, page
        (self.graph,) = (line for line in server.log.read_text().splitlines() if line.startswith(server.url))

    def node(self, name, text):
        """Wait until the asset's box in the graph says this."""

        def has_text():
            self.page.goto(self.graph)
            box = self.page.locator("foreignObject").filter(has_text=re.compile(rf"^{name.split('/')[-1]}")).last
            box.filter(has_not_text="Loading").wait_for()
            return text in box.text_content()

        wait_until(has_text, seconds=120, pause=1)

    def check(self, name, check, text):
        self.page.goto(f"{self.server.url}/assets/{name}?view=checks&checkDetail={check}")
        self.page.get_by_text(text).first.wait_for()

    def materialize(self, name):
        self.page.goto(f"{self.server.url}/assets/{name}")
        self.page.get_by_role("button", name="Materialize").first.click()

    def latest_run(self):
        return self.server.query("{runsOrError {... on Runs {results {runId stepStats {stepKey status}}}}}")[
            "runsOrError"
        ]["results"][0]

    def steps(self):
        return {step["stepKey"]: step["status"] for step in self.latest_run()["stepStats"]}

    def wait_for_runs(self, count, status):
        wait_until(lambda: len(found := self.server.run_statuses()) == count and found[0] == status, pause=0.5)


def test_the_asset_that_failed_is_damaged_or_is_gone_shows_it(project, monkeypatch):
    project.write("exp.py", EXPERIMENT)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    server = Webserver(project, "marin-assets", "ui", "exp.py", "--port", "{port}")
    with browser_page() as page:
        ui = Ui(server, page)

        # One step is refused while another runs, and the run is then cancelled.
        page.goto(ui.graph)
        page.get_by_role("button", name="Materialize all").click()
        ui.wait_for_runs(1, "STARTED")
        running = {"raw__source": "FAILURE", "other__long": "IN_PROGRESS", "other__quick": "SUCCESS"}
        wait_until(lambda: ui.steps() == running, pause=0.5)
        ui.check("raw/source", "build_succeeded", "source.txt")
        page.goto(f"{server.url}/runs/{ui.latest_run()['runId']}")
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
        ui.wait_for_runs(1, "CANCELED")
        ui.check("raw/source", "build_succeeded", "source.txt")

        # Only the checkpoint is selected, and its source is still broken.
        ui.materialize("checkpoints/last")
        page.get_by_role("button", name="Confirm").click()
        ui.wait_for_runs(2, "FAILURE")
        ui.node("raw/source", "Failed")

        project.write("go", "")
        page.goto(ui.graph)
        page.get_by_role("button", name="Materialize all").click()
        ui.wait_for_runs(3, "FAILURE")
        project.write("source.txt", "mended")
        page.goto(f"{server.url}/runs/{ui.latest_run()['runId']}")
        page.get_by_role("button", name=re.compile("Re-execute")).first.locator("xpath=following::button[1]").click()
        page.get_by_text("From failure", exact=True).click()
        ui.wait_for_runs(4, "SUCCESS")
        assert ui.steps() == {"raw__source": "SUCCESS", "checkpoints__last": "SUCCESS"}
        ui.node("raw/source", "Materialized")

        # Damage that only reading every byte can find.
        file = Path(project.store.folder("other/quick", "2026.06.28").path, "data.txt")
        before = file.stat()
        file.write_text("jello")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        shutil.rmtree(project.store.folder("other/long", "dev").path)
        page.goto(f"{server.url}/assets/other/quick?view=checks")
        page.get_by_role("button", name="Execute all").click()
        ui.wait_for_runs(5, "FAILURE")
        ui.materialize("other/quick")
        ui.wait_for_runs(6, "FAILURE")
        ui.check("other/quick", "files_intact", "data.txt has changed content")

        ui.node("other/long", "Never materialized")
        assert server.assets("staleStatus")["other/long"] == "MISSING"
        ui.check("other/long", "files_intact", "it is missing from the store")

    def jobs():
        nodes = server.query("{repositoriesOrError {... on RepositoryConnection {nodes {jobs {name}}}}}")
        return {job["name"] for job in nodes["repositoriesOrError"]["nodes"][0]["jobs"]} - {"__ASSET_JOB"}

    assert jobs() == set()
    project.write(".marin.yaml", f"clusters: {{here: {{backend: local, dagster: '{server.url}'}}}}")
    project.write("other.py", EXPERIMENT.replace("return [", "return write(name='sent', version='dev')\n        ["))
    run = project.cli("submit", "other.py", "--cluster", "here").split()[0]
    assert "sent: done" in project.cli("job", "logs", "-f", run, "--cluster", "here")
    assert jobs() == {"submitted"}
