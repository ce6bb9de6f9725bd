"""The package as a user installs it: into a clean environment, away from the checkout."""

import os
import shutil
import sys

import pytest

from marin_assets_tests.experiments.test_templates import dependencies
from marin_assets_tests.support.project import CHECKOUT, shortened
from marin_assets_tests.support.ui import Webserver

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]

UV = shutil.which("uv") or CHECKOUT / ".uv/bin/uv"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_run_ui_and_new(project, tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Compile what is imported, once, and no more.
    copy = project.copy_checkout(tmp_path / "copy")
    short = shortened("quickstart", {"num_train_steps=600": "num_train_steps=10"})
    (copy / "marin_assets/experiments/quickstart.py").write_text(short)
    if source == "wheel":
        project.command(UV, "build", "--wheel", "--out-dir", tmp_path / "dist", copy)
        url = next((tmp_path / "dist").glob("*.whl")).as_uri()
        shutil.rmtree(copy)
    else:
        git = ("git", "-C", copy, "-c", "user.name=tester", "-c", "user.email=tester@example.com")
        for arguments in (["init"], ["add", "--all"], ["commit", "--message", "Copy"]):
            project.command(*git, *arguments)
        url = f"git+{copy.as_uri()}@{project.command(*git, 'rev-parse', 'HEAD').strip()}"

    def install(folder, *what):
        project.command(UV, "venv", "--python", os.path.realpath(sys.executable), folder)
        project.command(UV, "pip", "install", "--python", folder, "--constraints", CHECKOUT / "constraints.txt", *what)
        return str(folder / "bin/marin-assets")

    command = install(tmp_path / "environment", f"marin-assets @ {url}")
    assert project.command(command, "run", "quickstart").count("\nbuilt ") == 5
    project.command(command, "new", "mine")
    assert dependencies(project.root / "mine") == [f"marin-assets @ {url}"]
    server = Webserver(project, command, "ui", "quickstart", "mine/launch.py", "--port", "{port}")
    statuses = server.assets("staleStatus")
    assert (list(statuses.values()).count("FRESH"), statuses["checkpoints/tiny-stories-cpu-1-steps"]) == (5, "MISSING")
    own = install(project.root / "mine/.venv", "--editable", "mine")
    plan = project.command("env", "HF_HUB_OFFLINE=1", own, "plan", "mine/launch.py")
    assert "build    checkpoints/tiny-stories-cpu-1-steps@dev" in plan
