"""When a host starts its worker, and what it reports and prints."""

import os
import signal

import pytest

from marin_assets.compute.backend import ORPHANED_STATUS
from marin_assets.compute.host import Host


def host_on_disk(folder):
    """Its coordinator's last word was to run, with a lease of one second."""
    (folder / "messages").mkdir()
    (folder / "messages" / "0").touch()
    (folder / "command").write_text("run 12.5 1")
    manifest = {"folder": str(folder), "lease": ["", ""], "shared": None, "request": {"output": str(folder / "work")}}
    return Host(str(folder), manifest, 0)


def test_a_job_that_starts_after_its_coordinator_has_died_starts_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("marin_assets.compute.host.unpacked", lambda *_: pytest.fail("it went to work"))
    assert host_on_disk(tmp_path).run() == ORPHANED_STATUS


def test_a_hang_that_the_watchdog_ended_is_not_reported_as_a_kill(tmp_path):
    host = host_on_disk(tmp_path)
    assert host._status_of(-signal.SIGKILL) == -signal.SIGKILL
    (tmp_path / "0.json").write_text('{"status": "failed", "fault": "hang"}')
    assert host._status_of(-signal.SIGKILL) == 1


def test_a_long_line_is_cut_for_the_machines_logger_and_a_closed_pipe_fails_nothing(tmp_path, capfd):
    host = Host(str(tmp_path), {"folder": str(tmp_path), "lease": ["", ""], "shared": None}, 0)
    host._on_line(line := "🙂" * 70_000)
    assert 1000 < len(capfd.readouterr().out.encode()) < 1 << 16
    (reader, writer), captured = os.pipe(), os.dup(1)
    os.close(reader)
    os.dup2(writer, 1)
    try:
        host._on_line("later")
    finally:
        os.dup2(captured, 1)
        os.close(writer)
        os.close(captured)
    assert [host._lines.get(), host._lines.get()] == [line, "later"]
