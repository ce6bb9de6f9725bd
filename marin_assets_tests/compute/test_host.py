"""What a host prints on its own machine."""

import os

from marin_assets.compute.host import Host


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
