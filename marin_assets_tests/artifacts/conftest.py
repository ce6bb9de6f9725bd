import dataclasses
import time

import pytest
from click.testing import CliRunner

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.compute import worker
from marin_assets.compute.protocol import WorkerResult
from marin_assets.errors import Interrupted
from marin_assets.steps.stored_types import STORED_TYPES
from marin_assets_tests.support.costly import Costly


def run_in_thread(request, on_line, should_stop, should_kill, variables):
    began = time.time()
    time.sleep(0.01)
    try:
        result = worker._build(request, codec.decode(request.config, STORED_TYPES))
    except Interrupted:
        result = WorkerResult(status="interrupted")
    except Exception as error:
        result = WorkerResult(status="failed", error=repr(error))
    storage.write_json(request.result, dataclasses.asdict(result) | {"began": began})
    return 0


@pytest.fixture
def quick_workers(monkeypatch):
    """Steps run in the builder's thread. That saves a second for each, in tests that are about the store alone."""
    monkeypatch.setitem(STORED_TYPES, "Costly", Costly)
    monkeypatch.setattr(Costly, "__module__", "marin_assets.steps")
    monkeypatch.setattr("marin_assets.compute.local.run_worker", run_in_thread)
    monkeypatch.setattr("marin_assets.compute.worker.describe_machine", lambda: {"hardware": {"host": "here"}})
    monkeypatch.setattr("marin_assets.compute.worker.close_files_under", lambda folder: None)


@pytest.fixture
def command(project):
    """Runs a command of the CLI in this process, and returns all that it printed."""

    def invoke(function, *arguments, status=0):
        result = CliRunner().invoke(function, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return invoke
