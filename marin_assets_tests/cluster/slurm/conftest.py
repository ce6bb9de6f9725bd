import json
import os
import uuid
from pathlib import Path

import pytest

from marin_assets_tests.cluster.rig.slurm import STATE, slurm, why_no_slurm
from marin_assets_tests.support.project import wait_until


def queued(*options):
    return slurm("squeue", "--noheader", "--array", "--format=%i", *options).split()


def configure(project, **keys):
    project.write(".marin.yaml", json.dumps({"clusters": {"lab": {"backend": "slurm", **keys}}}))


@pytest.fixture(autouse=True)
def lab(project, monkeypatch):
    """The project's cluster is Slurm, and its store is on the mount that lags."""
    if STATE not in os.environ:
        pytest.skip(why_no_slurm() or "run them with `make test-slurm`")
    configure(project)
    monkeypatch.setenv("MARIN_CLUSTER", "lab")
    monkeypatch.setenv("MARIN_LEASE_SECONDS", "8")
    monkeypatch.setenv("MARIN_PREFIX", str(Path(os.environ[STATE], "shared", f"100% {uuid.uuid4().hex[:8]}")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root.parent / "cache"))
    yield
    left = queued("--states=pending,running,suspended")
    project.end_processes()
    slurm("scancel", "--user=root")
    wait_until(lambda: not queued())
    assert not left
