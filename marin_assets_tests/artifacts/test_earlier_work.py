"""No edit deletes hours of training."""

import dataclasses
import itertools
import json
import os
from pathlib import Path

import pytest

from marin_assets.cli.gc import gc
from marin_assets.orchestration.building.events import Notice
from marin_assets_tests.support.costly import costly
from marin_assets_tests.support.kills import killed_after
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.steps import write

pytestmark = pytest.mark.usefixtures("quick_workers")
both_versions = pytest.mark.parametrize("version", [VERSION, "dev"])


def stopped(project, handle):
    stop = project.write("stop", "")
    run = project.try_build(handle)
    stop.unlink()
    assert handle.name in run.failed
    return notices(run)


def notices(run):
    return "\n".join(event.text for event in run.events if isinstance(event, Notice))


def result(project, handle):
    """What it learned, and in how many attempts."""
    return (project.path(handle) / "data.txt").read_text(), len(os.listdir(project.path(handle) / "state"))


@both_versions
def test_a_change_that_leaves_the_weights_alone_resumes(project, version):
    stopped(project, first := costly("a", version, every=5))
    assert "resuming" in stopped(project, costly("a", version, every=7))
    last = costly("a", version, validation=write(name="held-out", version=version))
    project.build(last)
    assert result(project, last) == ("1 ", 3)
    assert project.folder(last).record().fingerprint == last.fingerprint != first.fingerprint


def test_an_attempt_of_the_first_release_resumes_after_such_a_change_too(project):
    stopped(project, handle := costly("a", VERSION, every=5))
    path = Path(project.folder(handle).last_attempt().folder, "attempt.json")
    new = ("resume_key", "edition", "costly_files", "is_spoiled", "is_checked", "doubts")
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in new}))
    assert [project.plan(costly("a", VERSION, every=every))["a"].action for every in (5, 7, None)] == ["resume"] * 3
    assert project.plan(costly("a", VERSION, rate=2))["a"].action == "build"


@both_versions
def test_any_other_edit_keeps_the_states_and_undoing_it_resumes_them(project, version):
    stopped(project, first := costly("a", version))
    said = stopped(project, costly("a", version, rate=2))
    kept = project.folder(first).attempts()[0].kept
    assert f"stay in {kept}. Undo the edit to resume them" in said
    stopped(project, costly("a", version, rate=3))
    assert "resuming: attempt 000001" in notices(project.build(first))
    assert result(project, first) == ("1 ", 2)
    assert not os.path.exists(kept)


def test_so_does_an_edit_of_the_data_or_of_the_kind_of_step(project):
    def handle(text):
        return costly("a", "dev", data=write(name="data", version="dev", text=text))

    stopped(project, handle("one"))
    project.build(handle("two"))
    project.build(write(name="a", version="dev"))
    project.build(handle("one"))
    assert result(project, handle("one")) == ("1 one", 2)
    assert project.build(handle("two")).built == ["data"]
    assert result(project, handle("two")) == ("1 two", 1)


def test_a_finished_dev_run_comes_back_when_its_edit_is_undone_unless_it_is_damaged(project):
    first, second = costly("a", "dev"), costly("a", "dev", rate=2)
    project.build(first)
    assert "stays. Undo the edit to get it back" in notices(project.build(second))
    assert project.plan(first)["a"].action == "restore"
    assert project.build(first).cached == ["a"]
    assert result(project, first) == ("1 ", 1)
    Path(project.folder(first).attempts()[1].kept, "data.txt").write_text("3 ")
    assert project.build(second).built == ["a"]
    assert result(project, second) == ("2 ", 1)


@pytest.mark.parametrize(("touched", "attempts"), [("data", 1), ("held-out", 2)])
def test_states_that_may_have_read_a_change_stay_but_are_not_resumed(project, touched, attempts):
    inputs = {name: write(name=name, version="dev") for name in ("data", "held-out")}
    handle = costly("a", "dev", data=inputs["data"], validation=inputs["held-out"])
    project.write("meanwhile", f"Path({str(project.path(inputs[touched]) / 'data.txt')!r}).write_text('hello')")
    stopped(project, handle)
    os.remove("meanwhile")
    project.build(handle)
    assert result(project, handle) == ("1 hello", attempts)
    assert os.path.exists(project.folder(handle).attempts()[0].kept) == (touched == "data")
    assert project.folder(handle).record().summary["doubts"] == (touched == "held-out")


def test_a_recursive_chmod_of_its_data_does_not_disturb_a_run(project):
    handle = costly("a", "dev", data=(data := write(name="data", version="dev")))
    project.write("meanwhile", f"os.system('chmod -R u+w {project.path(data)}')")
    project.build(handle)
    assert len(project.folder(handle).attempts()) == 1


@pytest.mark.parametrize("undoing", [False, True])
def test_a_kill_at_any_moment_of_an_edit_or_its_undoing_loses_no_finished_run(project, monkeypatch, undoing):
    for moment in itertools.count():
        first, second = (costly(f"a{moment}", "dev", rate=rate) for rate in (1, 2))
        project.build(first)
        attempt = project.folder(first).record().attempt
        if undoing:
            stopped(project, second)
        with killed_after(monkeypatch, moment):
            run = project.try_build(first if undoing else second)
        project.build(first)
        assert project.folder(first).record().attempt == attempt
        if not run.failed:
            break
    assert moment > 5


def test_a_run_that_was_killed_just_after_its_commit_comes_back_too(project):
    project.build(first := costly("a", "dev"))
    dataclasses.replace(project.folder(first).last_attempt(), status="started", finished=None).save()
    project.build(costly("a", "dev", rate=2))
    assert project.build(first).cached == ["a"]


def test_gc_removes_kept_work_and_nothing_else(project, command):
    for version in (VERSION, "dev"):
        stopped(project, costly("a", version))
    stopped(project, current := costly("a", VERSION, rate=2))
    project.build(costly("a", "dev", rate=2))
    project.build(built := costly("a", "dev", rate=3))
    listed = json.loads(command(gc, "--attempts", "--json"))
    assert [(entry["version"], entry["attempt"][:6], entry["action"]) for entry in listed] == [
        (VERSION, "000001", "delete"),
        ("dev", "000001", "delete"),
        ("dev", "000002", "delete"),
    ]
    assert command(gc, "--attempts", "--older-than", 1, "--delete").count("it is too recent") == 3
    assert command(gc, "--attempts", "--delete").count("deleted") == 3
    assert "No earlier attempt keeps any work" in command(gc, "--attempts")
    assert project.plan(current)["a"].action == "resume"
    assert project.plan(built)["a"].action == "cached"
    assert project.plan(costly("a", VERSION))["a"].action == "build"
