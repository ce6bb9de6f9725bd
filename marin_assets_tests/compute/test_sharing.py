"""Runs that share one machine, with real workers."""

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from marin_assets import ResourceConfig, adopt, tokenized
from marin_assets.compute.job_request import StopSignal
from marin_assets.compute.local import run_locally
from marin_assets.compute.placement import Compute
from marin_assets.compute.protocol import WorkerRequest
from marin_assets.errors import Interrupted
from marin_assets.orchestration.building.artifact import Builder
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import CHECKOUT, HANG_SECONDS, VERSION, wait_until
from marin_assets_tests.support.steps import execute, meet, write

ALL_CORES = ResourceConfig.with_cpu(cpu=10_000)
RUN = f"""
import sys
sys.path.append({str(CHECKOUT)!r})
from marin_assets import ResourceConfig
from marin_assets.artifacts.store import Store
from marin_assets.orchestration.building.coordinator import Coordinator
from marin_assets_tests.support.steps import meet

name = sys.argv[1]
handle = meet(name=name, version="dev", me=name, other=f"end-{{name}}", resources=ResourceConfig.with_cpu(cpu=10_000))
for event in Coordinator(Store.from_environment(), [handle]).run():
    print(getattr(event, "text", ""), flush=True)
"""


@pytest.fixture
def busy(machine):
    """Another step has all cores."""
    reservation = Compute().reservation(write(name="other", version="dev", resources=ALL_CORES), print)
    assert reservation.try_acquire()
    yield reservation
    reservation.release()


@pytest.fixture
def start_waiting(project):
    """Starts a build, and returns once it says that it waits."""
    stop = StopSignal()

    def start(handle):
        events = queue.SimpleQueue()
        future = pool.submit(Builder(handle, project.store, Compute(), {}, None, events.put, stop, True).run)
        assert events.get(timeout=HANG_SECONDS).text.startswith("waiting for cores, in use by ")
        return future

    start.stop = stop.requested.set
    with ThreadPoolExecutor() as pool:
        yield start
        start.stop()


def test_runs_take_turns_in_order_and_a_killed_one_frees_its_share(project, reservations):
    def start(name, line):
        run = project.start_logged(log := project.root / f"{name}.log", "python", "-c", RUN, name)
        wait_until(lambda: line in log.read_text())
        return run

    first = start("first", "building")
    waiting = f"waiting for cores, in use by first (process {first.pid})"
    second = start("second", waiting + "\n")
    third = start("third", f"{waiting}, in line behind second (process {second.pid})\n")
    assert not os.path.exists("second")
    first.kill()
    wait_until(lambda: os.path.exists("second"))
    assert "building" not in (project.root / "third.log").read_text()
    project.write("end-second", "")
    project.write("end-third", "")
    assert [second.wait(HANG_SECONDS), third.wait(HANG_SECONDS)] == [0, 0]
    assert project.store.folder("third", "dev").record()
    assert len(os.listdir(reservations)) == 1  # The killed run's, until the next step comes.
    project.build(write(name="next", version="dev"))
    assert os.listdir(reservations) == []


def test_cache_hits_and_light_steps_never_wait(project, request):
    project.build(handle := write(name="a", version="dev"))
    request.getfixturevalue("busy")
    finished = Builder(handle, project.store, Compute(), {}, None, pytest.fail, StopSignal(), True).run()
    assert finished.seconds is None
    assert project.build(adopt("raw", project.write("in.txt", "text"), "dev")).built == ["raw"]


def test_a_stop_ends_the_wait_and_leaves_nothing(project, busy, start_waiting, reservations):
    build = start_waiting(handle := write(name="a", version="dev"))
    start_waiting.stop()
    assert isinstance(build.exception(HANG_SECONDS), Interrupted)
    assert (project.folder(handle).attempts(), len(os.listdir(reservations))) == ([], 1)


def test_a_source_may_change_during_the_wait_which_is_not_counted(
    project, busy, start_waiting, small_tokenizer, monkeypatch
):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("marin_assets.orchestration.building.artifact.time", clock)
    project.write("in.jsonl", '{"text": "one"}\n')
    build = start_waiting(handle := tokenized("a", "in.jsonl", str(small_tokenizer), "dev"))
    project.write("in.jsonl", '{"text": "one"}\n{"text": "two"}\n')
    clock.monotonic = lambda: 1000
    busy.release()
    assert build.result(HANG_SECONDS).seconds == 0
    assert project.plan(handle)["a"].action == "cached"


def test_a_step_can_start_a_run_even_for_what_waits_behind_it(project, start_waiting, reservations, monkeypatch):
    monkeypatch.setattr("marin_assets.orchestration.building.artifact._LOOK_SECONDS", 0.05)
    code = f"""if True:
        import subprocess, sys, time
        Path("outer").touch()
        while not os.path.exists("end-inner"): time.sleep(0.02)
        subprocess.run([sys.executable, "-c", {RUN!r}, "inner"], check=True)
        while not os.path.exists("end-outer"): time.sleep(0.02)
        Path(output, "done").touch()
    """
    outer = execute(name="outer", version="dev", code=code, resources=ALL_CORES)
    thread = threading.Thread(target=project.build, args=[outer])
    thread.start()
    try:
        wait_until(lambda: os.path.exists("outer"))
        behind = start_waiting(meet(name="inner", version="dev", me="inner", other="end-inner"))
        project.write("end-inner", "")
        assert behind.result(HANG_SECONDS).seconds is None
    finally:
        project.write("end-inner", "")
        project.write("end-outer", "")
        thread.join()
    assert (project.folder(outer).record().name, os.listdir(reservations)) == ("outer", [])


def test_steps_side_by_side_see_only_their_own_gpus(project, machine, monkeypatch):
    machine("nvidia0", "nvidia1", "nvidia2", "nvidia3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    code = """if True:
        import time
        Path(output, "seen").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        Path(f"up-{os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while len(list(Path().glob("up-*"))) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    """
    wanted = [ResourceConfig.with_cpu(cpu=0.5), *(ResourceConfig.with_gpu(count=n, cpu=0.5) for n in (1, 2))]
    handles = [execute(name=f"s{n}", version="dev", code=code, resources=each) for n, each in enumerate(wanted)]
    project.build(*handles)
    assert [(project.path(each) / "seen").read_text() for each in handles] in (["", "3", "1,2"], ["", "2", "3,1"])


def ranks(resources):
    return checkpoint({shards(None): 1}, resources=resources)


def shards(resources):
    return tokenized("a", "a.txt", "./tokenizer", VERSION, resources=resources)


@pytest.mark.parametrize(
    ("devices", "kind", "resources", "seen"),
    [
        ("nvidia0 nvidia1 nvidia2 nvidia3", shards, ResourceConfig.with_gpu(count=2, replicas=3), ["0,1", "2,3"]),
        ("nvidia0 nvidia1 nvidia2", ranks, ResourceConfig.with_gpu(replicas=2), ["0,1", "0,1"]),
        ("dxg", shards, ResourceConfig.with_gpu(replicas=2), [None]),
        ("dxg", shards, ResourceConfig.with_cpu(), [""]),
        ("", shards, ResourceConfig.with_cpu(), [None]),
    ],
)
def test_the_gpus_of_each_process(machine, monkeypatch, tmp_path, devices, kind, resources, seen):
    machine(*devices.split())
    found = {}

    def run_worker(worker, *_, variables):
        found[worker.rank["index"]] = variables.get("CUDA_VISIBLE_DEVICES")
        return 0

    monkeypatch.setattr("marin_assets.compute.local.run_worker", run_worker)
    handle, empty = kind(resources), dict.fromkeys(WorkerRequest.__dataclass_fields__)
    reservation = Compute().reservation(handle, print)
    assert reservation.try_acquire()
    job = {"handle": handle, "worker": WorkerRequest(**empty), "folder": str(tmp_path), "should_stop": None}
    run_locally(SimpleNamespace(**job, count=Compute().workers(handle), reservation=reservation))
    reservation.release()
    assert found == dict(enumerate(seen))
