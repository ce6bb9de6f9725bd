"""Each asset as a step of its own, under our executor: what a run reports, and on which asset."""

import os
import shutil
import signal
import sys
import threading

import dagster as dg
import pytest

from marin_assets import MarinError, ResourceConfig, StepRunner, adopt, dagster_definitions
from marin_assets.orchestration.assets import folder_globs
from marin_assets.orchestration.building.coordinator import Coordinator
from marin_assets.orchestration.building.events import Finished, Notice
from marin_assets_tests.artifacts.conftest import quick_workers  # noqa: F401
from marin_assets_tests.orchestration.test_checks import evaluations
from marin_assets_tests.orchestration.test_dagster import latest, materialize
from marin_assets_tests.support.project import VERSION, wait_until
from marin_assets_tests.support.steps import execute, fail_while, meet, shout, write


@pytest.fixture
def instance(project):
    from marin_assets.orchestration.settings import dagster_home

    with dg.DagsterInstance.from_config(dagster_home()) as instance:
        yield instance


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr("marin_assets.compute.placement.machine_capacity", lambda: (2, 8 << 30))


def steps(instance):
    """The status of each step of the latest run."""
    runs = instance.get_runs(limit=1)
    found = instance.get_run_step_stats(runs[0].run_id) if runs else []
    return {stats.step_key: stats.status and stats.status.value for stats in found}


def last_check(instance, name, check="build_succeeded"):
    key = dg.AssetCheckKey(dg.AssetKey(name.split("/")), check)
    history = instance.event_log_storage.get_asset_check_execution_history(key, limit=10)
    return next((each.evaluation for each in history if each.evaluation), None)


def test_the_steps_of_a_script_overlap_and_their_shared_ancestor_is_built_and_reported_once(
    project, instance, two_cores
):
    raw = write(name="raw/a", version=VERSION)
    StepRunner().run([meet(name=f"x/{me}", version=VERSION, me=me, other=o, source=raw) for me, o in ("ab", "ba")])
    assert [(project.root / f"store/x/{me}/{VERSION}/data.txt").read_text() for me in "ab"] == ["met", "met"]
    assert steps(instance) == {"x__a": "SUCCESS", "x__b": "SUCCESS"}
    assert len(instance.fetch_materializations(dg.AssetKey(["raw", "a"]), limit=9).records) == 1


def test_a_broken_ancestor_shows_its_failure_on_its_own_asset_and_is_tried_once(project, instance):
    broken = execute(name="raw/a", version="dev", code="raise ValueError('no good')")
    with pytest.raises(MarinError, match=r"^raw/a@dev: ValueError: no good") as error:
        StepRunner().run([shout(name=f"next/{n}", version="dev", source=broken) for n in "ab"])
    assert str(error.value).count("no good") == len(project.folder(broken).attempts()) == 1
    failure = last_check(instance, "raw/a")
    assert (failure.passed, failure.severity.value, "no good" in failure.description) == (False, "ERROR", True)
    (record,) = instance.get_asset_records([dg.AssetKey(["raw", "a"])])
    assert instance.get_run_by_id(record.asset_entry.last_run_id).is_failure  # This is what the UI shows as red.
    blocked = last_check(instance, "next/a")
    assert (blocked.severity.value, blocked.description) == ("WARN", "it was not built, as raw/a failed")


LONG_AND_BROKEN = """
    from marin_assets import adopt
    from marin_assets_tests.support.steps import meet

    def build():
        long = meet(name="x/long", version="dev", me="started", other="never")
        return [long, adopt("x/refused", "nothing.txt", "dev")]
"""


def test_a_failure_shows_while_another_step_runs_and_outlasts_a_cancel(project, instance):
    project.write("my-experiment.py", LONG_AND_BROKEN)
    instance.event_log_storage.set_concurrency_slots("marin_step", 1)
    run = project.start("marin-assets", "run", "my-experiment.py")
    wait_until(lambda: steps(instance) == {"x__long": "IN_PROGRESS", "x__refused": "FAILURE"}, pause=0.2)
    wait_until((project.root / "started").exists)
    os.killpg(run.pid, signal.SIGINT)
    assert "stopped  x/long@dev" in run.communicate(timeout=60)[0]
    assert [(each.job_name, each.status.value) for each in instance.get_runs()] == [("my_experiment", "CANCELED")]
    assert "nothing.txt" in last_check(instance, "x/refused").description
    assert instance.event_log_storage.get_concurrency_info("marin_step").claimed_slots == []
    (stop,) = instance.fetch_observations(dg.AssetKey(["x", "long"]), limit=9).records
    assert stop.asset_observation.metadata["progress"].value == "stopped"


def test_known_damage_is_remembered_until_it_is_repaired(project, instance):
    handle = write(name="a", version=VERSION)
    project.build(handle)
    file = project.path(handle) / "data.txt"
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns

    def rot(text):
        file.write_text(text)
        os.utime(file, ns=times)

    rot("jello")
    assert project.build(handle).cached == ["a"]  # A plan does not read every byte.
    definitions = dagster_definitions(handle)
    assert not materialize(definitions, instance, selection=dg.AssetSelection.all_asset_checks()).success
    assert not materialize(definitions, instance).success
    assert evaluations(project, "a", "files_intact") == [(False, "ERROR")] * 2
    assert latest(project, "a") is None
    rot("hello")
    assert materialize(definitions, instance).success
    assert evaluations(project, "a", "files_intact")[0] == (True, "ERROR")


def test_damage_that_verify_found_rebuilds_a_dev_version(project):
    handle = write(name="a", version="dev")
    project.build(handle)
    file = project.path(handle) / "data.txt"
    before = file.stat()
    file.write_text("jello")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.cli("verify", status=1)
    assert (project.build(handle).built, file.read_text()) == (["a"], "hello")
    assert project.build(handle).cached == ["a"]


def test_checks_alone_do_not_turn_a_failed_build_green(project, instance):
    project.write("flag", "")
    handle = fail_while(name="a", version="dev", flag="flag")
    project.error(handle)
    materialize(dagster_definitions(handle), instance, selection=dg.AssetSelection.all_asset_checks())
    assert "the flag is up" in last_check(instance, "a").description


def test_a_step_that_waits_for_another_of_its_run_says_so(project, two_cores):
    resources = ResourceConfig.with_cpu(cpu=2)
    first, second = (meet(name=me, version="dev", me=me, other="go", resources=resources) for me in "ab")
    coordinator = Coordinator(project.store, [first, second])
    thread = threading.Thread(target=lambda: list(coordinator.run([first])))
    thread.start()
    wait_until((project.root / "a").exists)
    events = coordinator.run([second])
    assert next(each for each in events if isinstance(each, Notice)).text.startswith("waiting for cores")
    assert not (project.root / "b").exists()
    project.write("go", "")
    assert [each.handle.name for each in events if isinstance(each, Finished)] == ["b"]
    thread.join()


def test_a_cache_hit_that_lapses_before_its_step_has_read_it_does_not_end_the_new_build(project, two_cores):
    root = execute(name="root", version="dev", code="Path(output, 'data.txt').write_text(os.urandom(8).hex())")
    first, child = write(name="first", version="dev"), shout(name="child", version="dev", source=root)
    project.build(first, child)
    shutil.rmtree(project.path(root))
    coordinator = Coordinator(project.store, [])
    lagging = coordinator.run([first, child, write(name="new", version="dev")])
    next(lagging)
    list(coordinator.run([root]))
    list(lagging)
    assert coordinator.outcome("child").decision.record.ancestors["root"].digest == project.folder(root).record().digest


@pytest.mark.usefixtures("quick_workers")
def test_the_cost_of_a_build_does_not_grow_with_the_graph(project):
    def calls_for_each_build(blocked):
        missing = adopt("missing", "nothing.txt", "dev")
        others = [shout(name=f"blocked/{n}", version="dev", source=missing) for n in range(blocked)]

        def calls(builds):
            handles = [write(name=f"built/{blocked}-{builds}-{n}", version="dev") for n in range(builds)]
            count = [0]

            def profile(frame, event, _):
                count[0] += event == "call" and "/marin_assets/" in frame.f_code.co_filename

            sys.setprofile(profile)
            try:
                assert len(project.try_build(*others, *handles).built) == builds
            finally:
                sys.setprofile(None)
            return count[0]

        calls(1)
        return (calls(6) - calls(2)) / 4

    assert calls_for_each_build(60) <= 1.05 * calls_for_each_build(2)


def test_the_folder_glob_patch_fails_loudly_if_dagster_stops_using_it(monkeypatch):
    monkeypatch.setattr(dg.AssetSelection, "from_string", classmethod(lambda cls, string: cls.all()))
    with pytest.raises(MarinError, match="reads selections in another way"):
        folder_globs.accept_folder_globs()
