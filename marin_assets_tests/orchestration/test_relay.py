"""Showing a running step's output, and its metrics in a bucket."""

import queue
import threading
from types import SimpleNamespace

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Progress
from marin_assets.compute.protocol import progress_line
from marin_assets.orchestration.building import relay as relay_module
from marin_assets.orchestration.building.relay import Relay


def test_a_slow_copy_holds_up_no_line_is_paced_by_size_and_ends_before_the_commit(tmp_path, monkeypatch):
    bucket, copy_file = f"memory://{tmp_path.name}", storage.copy_file
    copies, may_end, sizes, events = queue.Queue(), threading.Event(), queue.Queue(), []

    def slow_copy(source, target):
        copies.put(source)
        assert may_end.wait(20)
        copy_file(source, target)

    monkeypatch.setattr(storage, "copy_file", slow_copy)
    monkeypatch.setattr(relay_module, "flush_interval", lambda size: sizes.put(size) or 3600)
    storage.write_bytes(f"{bucket}/work/metrics.jsonl", b"1\n" * 500)
    relay = Relay(
        SimpleNamespace(recipe=SimpleNamespace(live_files=("metrics.jsonl",))),
        SimpleNamespace(log=f"{bucket}/log", work=f"{bucket}/work"),
        SimpleNamespace(path=f"{bucket}/artifact", guard=lambda: None),
        events.append,
    )
    for step in range(20):
        relay.on_line(progress_line(Progress(step, 20, "steps")).rstrip("\n"))
    assert copies.get(timeout=20)
    assert len(events) == 20
    may_end.set()
    assert sizes.get(timeout=20) == 1000
    storage.write_bytes(f"{bucket}/work/metrics.jsonl", b"last\n")
    relay.close()
    assert (copies.qsize(), storage.read_bytes(f"{bucket}/artifact/metrics.jsonl")) == (1, b"last\n")
    storage.remove(bucket)


def test_only_the_log_says_that_cpu_workers_have_connected(tmp_path):
    events, attempt = [], SimpleNamespace(log=str(tmp_path / "log"))
    handle, folder = SimpleNamespace(recipe=SimpleNamespace(live_files=())), SimpleNamespace(path=str(tmp_path))
    relay = Relay(handle, attempt, folder, events.append)
    greeting = "[Gloo] Rank 0 is connected to {} peer ranks. Expected number of connected peer ranks is : 1"
    for line in (lines := [greeting.format(1), greeting.format(0), "training"]):
        relay.on_line(line)
    relay.close()
    assert [event.text for event in events] == lines[1:]
    assert (tmp_path / "log").read_text().splitlines() == lines
