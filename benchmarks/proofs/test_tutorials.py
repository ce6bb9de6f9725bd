"""Walks through each tutorial as a new user does: from a wheel, outside the checkout, by the page's own blocks."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from marin_assets_tests.cluster.rig.slurm import STATE, why_no_slurm
from marin_assets_tests.manual.tutorials import walk
from marin_assets_tests.support.project import CHECKOUT, Project

UV = shutil.which("uv") or str(CHECKOUT / ".uv/bin/uv")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Gives the programs of a new environment that has the wheel, with these extras and no others."""
    folder = tmp_path_factory.mktemp("installed")
    run = Project(folder).command
    run(UV, "build", "--wheel", "--out-dir", folder, CHECKOUT)
    (wheel,) = folder.glob("*.whl")

    def install(extras=""):
        if not (venv := folder / f"venv{extras}".strip("]").replace("[", "-")).exists():
            run(UV, "venv", "--python", sys.executable, venv)
            options = ["--compile-bytecode", "--python", venv / "bin/python", "-c", CHECKOUT / "constraints.txt"]
            run(UV, "pip", "install", *options, f"{wheel}{extras}")
        return venv / "bin"

    return install


@pytest.fixture
def activate(project, installed, optimized, monkeypatch):
    """Leaves the test with a user's environment: the default store, and no way to import the checkout."""

    def activate(extras=""):
        monkeypatch.setenv("PATH", f"{installed(extras)}{os.pathsep}{os.environ['PATH']}")
        for name in ("PYTHONPATH", "MARIN_PREFIX", "JAX_COMPILATION_CACHE_DIR", "OMP_NUM_THREADS"):
            monkeypatch.delenv(name, raising=False)
        found = project.command("bash", "-c", "python -c 'import marin_assets; print(marin_assets.__file__)'")
        assert Path(found.strip()).is_relative_to(installed(extras).parent)

    return activate


def stored(path):
    return Path("local_store/users/tester", path)


def test_pretraining(project, activate):
    activate()
    walk(project, "pretrain")
    weights = "checkpoints/mine/{}/hf/model.safetensors"
    assert stored(weights.format("dev")).read_bytes() == Path("local_store", weights.format("2026.06.28")).read_bytes()
    Path("corpus/new.txt").write_text("One more paragraph.")
    assert "new.txt" in project.command("bash", "-c", "marin-assets run pretrain.py", status=1)


def test_fine_tuning_a_chat_model(project, activate):
    activate()
    outputs = walk(project, "chat-model")
    before, after = map(float, re.findall(r"^  held-out +(\S+)", outputs[1], re.MULTILINE))
    assert after < before / 2
    assert "In short" not in outputs[0]
    assert stored("checkpoints/chat/dev/adapter/adapter_config.json").exists()


def test_curating_a_crawl(project, activate):
    activate("[curation]")
    outputs = walk(project, "curate-a-crawl")
    strict, relaxed = (re.search(r"crawl/quality +\d+ +\d+ +(\S+)%", outputs[n])[1] for n in (1, 3))
    assert float(strict) < 10 and float(relaxed) > 85
    assert outputs[-1].count("https://mirror.example.net/") == 5


def test_an_ablation(project, activate):
    activate()
    outputs = walk(project, "ablation")
    assert [len(re.findall("^built +checkpoints/", output, re.MULTILINE)) for output in outputs[:2]] == [2, 4]
    rows = json.loads(stored("sweeps/mixture/dev/results.json").read_text())
    assert [row["datasets"] for row in rows] == ["prose", "half-code"]


@pytest.mark.skipif(bool(why_no_slurm()), reason=why_no_slurm() or "")
def test_moving_to_a_cluster(project, activate, monkeypatch):
    """The rig reaches no package index, so the wheel is installed outside it, and this file is run inside it."""
    activate()
    monkeypatch.setenv("MARIN_LEASE_SECONDS", "8")  # The rig's mounts cache for four seconds, and not for a minute.
    rig = [sys.executable, "-m", "marin_assets_tests.cluster.rig.slurm"]
    project.command(*rig, sys.executable, "-m", "benchmarks.proofs.test_tutorials", cwd=CHECKOUT, stdout=None)


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp(dir=Path(os.environ[STATE], "shared")))
    _, watched, submitted, _ = walk(Project(Path.cwd()), "cluster")
    assert "2 x cpu" in watched and "2 x cpu" in submitted
