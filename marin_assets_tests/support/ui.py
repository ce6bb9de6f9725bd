"""The real Dagster webserver, and a real browser on it."""

import contextlib
import json
import shutil
import urllib.request

import pytest

from marin_assets_tests.support.project import free_port, wait_until

_QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


class Webserver:
    def __init__(self, project, *command):
        """`{port}` in the command stands for a free port."""
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", project.root / "webserver.log"
        self.process = project.start_logged(self.log, *(part.replace("{port}", str(port)) for part in command))
        wait_until(self._is_up)

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(OSError):
            return self.query("{assetNodes {id}}")["assetNodes"]

    def query(self, text):
        request = urllib.request.Request(
            f"{self.url}/graphql", json.dumps({"query": text}).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)["data"]

    def assets(self, field):
        nodes = self.query(f"{{assetNodes {{assetKey {{path}} {field}}}}}")["assetNodes"]
        return {"/".join(node.pop("assetKey")["path"]): next(iter(node.values())) for node in nodes}

    def run_statuses(self):
        """Newest first."""
        return [
            run["status"]
            for run in self.query("{runsOrError {... on Runs {results {status}}}}")["runsOrError"]["results"]
        ]

    def reload(self):
        self.query("mutation {reloadWorkspace {__typename}}")


@contextlib.contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=program, args=[*_QUIET_BROWSER, only_loopback])
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.set_default_timeout(60_000)
        yield page
        browser.close()
