"""Builds side by side, racing runs, and workers that outlive their coordinator."""

import os
import shutil
import signal
import sys
import threading

import psutil
import pytest

from marin_assets import ResourceConfig, adopt
from marin_assets_tests.support.project import CHECKOUT, VERSION, wait_until
from marin_assets_tests.support.steps import execute, meet, shout, write


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr("marin_assets.compute.placement.machine_capacity", lambda: (2, 8 << 30))


def pair(resources=None, timeout=60.0):
    return [
        meet(name=me, version=VERSION, me=me, other=other, timeout=timeout, resources=resources)
        for me, other in ("ab", "ba")
    ]


def test_independent_steps_run_side_by_side(project, machine):
    project.build(*pair())
    assert [(project.path(handle) / "data.txt").read_text() for handle in pair()] == ["met", "met"]


@pytest.mark.parametrize("resources", [{"cpu": 2}, {"cpu": 100}, {"ram": "5g"}])
def test_steps_that_do_not_fit_together_take_turns(project, machine, resources):
    handles = pair(ResourceConfig.with_cpu(**resources), timeout=1.0)
    project.build(*handles)
    assert (project.path(handles[0]) / "data.txt").read_text() == "alone"


def test_a_failure_stops_only_what_depends_on_it(project):
    broken = execute(name="broken", version=VERSION, code="1 / 0")
    fine = shout(name="fine", version=VERSION, source=write(name="a", version=VERSION))
    run = project.try_build(shout(name="after", version=VERSION, source=broken), fine)
    assert (list(run.failed), run.built) == (["broken"], ["a", "fine"])
    assert not (project.root / "store" / "after").exists()


@pytest.mark.parametrize("kind", ["source", "input"])
def test_nothing_is_committed_if_what_it_reads_changes_meanwhile(project, kind):
    project.write("in.txt", "before")
    source = adopt("raw", "in.txt", "dev") if kind == "source" else write(name="raw", version="dev")
    handle = meet(name="a", version="dev", me="started", other="go", source=source)

    def interfere():
        wait_until((project.root / "started").exists)
        project.write("in.txt", "after") if kind == "source" else project.build(
            write(name="raw", version="dev", text="x")
        )
        project.write("go", "")

    thread = threading.Thread(target=interfere)
    thread.start()
    assert "changed while it was being built" in project.error(handle)
    thread.join()
    assert project.folder(handle).record() is None


def test_a_relative_prefix_and_a_worker_that_changes_directory(project, monkeypatch):
    monkeypatch.setenv("MARIN_PREFIX", "relative")
    (project.root / "elsewhere").mkdir()
    project.build(execute(name="a", version=VERSION, code="os.chdir('elsewhere'); Path(output, 'x').write_text('')"))
    assert (project.root / "relative" / "a" / VERSION / "x").exists()
    assert os.listdir("elsewhere") == []


EXPERIMENT = """
    import os, subprocess, sys, time
    from pathlib import Path
    from marin_assets import step

    LATE = '''
    import os, sys, time
    while not os.path.exists("late"): time.sleep(0.02)
    os.makedirs(sys.argv[1], exist_ok=True)
    open(sys.argv[1] + "/who.txt", "w").write("orphan")
    open("wrote", "w")
    '''

    @step
    def slow(output):
        if os.environ.get("LEAVE_ORPHAN"):
            subprocess.Popen([sys.executable, "-c", LATE, output], start_new_session=True)
        Path(output, "who.txt").write_text(str(os.getpid()))
        with open("workers", "a") as workers:
            print(os.getpid(), file=workers)
        while not os.path.exists("go"):
            time.sleep(0.02)

    def build():
        return slow(name="a", version="2026.06.28")
"""


def workers(project, count):
    path = project.root / "workers"
    wait_until(lambda: path.exists() and len(path.read_text().split()) >= count)
    return [int(pid) for pid in path.read_text().split()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_two_runs_at_once_build_once(project):
    project.write("exp.py", EXPERIMENT)
    logs = [project.root / f"{number}.log" for number in range(2)]
    with logs[0].open("w") as first, logs[1].open("w") as second:
        runs = [project.start("marin-assets", "run", "exp.py", stdout=log) for log in (first, second)]
    wait_until(lambda: any("another run is building it" in log.read_text() for log in logs))
    project.write("go", "")
    assert [run.wait(60) for run in runs] == [0, 0]
    assert len(workers(project, 1)) == 1
    assert sorted("cached" in log.read_text() for log in logs) == [False, True]


def test_a_killed_builder_takes_its_worker_along_and_late_writes_are_never_promoted(project):
    project.write("exp.py", EXPERIMENT)
    killed = project.start("marin-assets", "run", "exp.py", env={**os.environ, "LEAVE_ORPHAN": "1"})
    try:
        (orphan,) = workers(project, 1)
        killed.kill()
        wait_until(lambda: is_gone(orphan), seconds=10)
        successor = project.start("marin-assets", "run", "exp.py")
        _, worker = workers(project, 2)
    finally:
        project.write("late", "")
    wait_until((project.root / "wrote").exists)
    project.write("go", "")
    assert "another run" not in successor.communicate(timeout=60)[0]
    assert (project.root / "store" / "a" / VERSION / "who.txt").read_text() == str(worker)


def test_a_builder_whose_lock_was_deleted_does_not_commit(project):
    project.write("exp.py", EXPERIMENT)
    run = project.start("marin-assets", "run", "exp.py")
    workers(project, 1)
    shutil.rmtree(project.root / "store" / ".locks")
    project.write("go", "")
    assert "lock file" in run.communicate(timeout=60)[0]
    assert not (project.root / "store" / "a" / VERSION / "artifact.json").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_the_worker_and_is_no_failure(project, number):
    project.write("exp.py", EXPERIMENT)
    run = project.start("marin-assets", "run", "exp.py")
    (worker,) = workers(project, 1)
    os.killpg(run.pid, number)
    output = run.communicate(timeout=60)[0]
    assert (run.returncode, "Traceback" in output, is_gone(worker)) == (130, False, True)
    assert project.cli_json("ls")[0]["status"] == "interrupted"


def test_a_module_in_the_working_directory_does_not_break_the_worker(project):
    project.write("json.py", "raise ImportError('the wrong json')")
    script = project.write(
        "../script.py",
        f"""
        import sys
        sys.path.append({str(CHECKOUT)!r})
        from marin_assets import StepRunner
        from marin_assets_tests.support.steps import write
        StepRunner().run([write(name="a", version="dev")])
        """,
    )
    assert "built" in project.command(sys.executable, script)
