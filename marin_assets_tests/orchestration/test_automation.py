import datetime
import os
import shutil

import dagster as dg
import pytest

from marin_assets import MarinError, adopt, automate, dagster_definitions, hf_download
from marin_assets.artifacts.planning.new_versions import with_versions
from marin_assets.orchestration.assets.graph import Graph
from marin_assets.orchestration.automation.schedules import schedules_and_sensors
from marin_assets.orchestration.automation.store_sensor import store_sensor
from marin_assets.orchestration.automation.triggers import evaluate_tick
from marin_assets_tests.orchestration.test_dagster import materialize
from marin_assets_tests.support.project import CHECKOUT, VERSION, wait_until
from marin_assets_tests.support.steps import execute, fail_while, shout, write
from marin_assets_tests.support.text import sentences


def later(**delay):
    return datetime.datetime.now(datetime.UTC) + datetime.timedelta(**delay)


def from_files(version="dev", **arguments):
    return write(name="made", version=version, note=adopt("raw", "inbox", version), **arguments)


def test_files_count_only_after_a_quiet_period_and_a_tick_with_nothing_new_starts_no_run(project):
    project.write("inbox/a.txt", "one")
    automation = automate(from_files(), on="files", quiet_seconds=60)
    assert "waiting until inbox" in evaluate_tick(automation, project.store, later(seconds=30)).reason
    assert evaluate_tick(automation, project.store, later(seconds=90)).state
    project.build(*automation)
    assert evaluate_tick(automation, project.store, later(seconds=90)).state is None
    project.write("inbox/b.txt", "two")
    assert "b.txt was added" in evaluate_tick(automation, project.store, later(seconds=90)).reason


def test_each_sensor_responds_to_its_own_kind_of_change(project, hub):
    def firing(text="hello"):
        download = hf_download("raw/hub", "org/corpus", version="dev")
        handle = write(name="made", version="dev", text=text, note=[download, adopt("raw/files", "inbox", "dev")])
        kinds = [
            on
            for on in ("files", "hub", "inputs")
            if evaluate_tick(automate(handle, on=on), project.store, later(hours=1)).state
        ]
        project.build(handle)
        return kinds

    hub.commit("org/corpus", {"a.txt": "one"})
    project.write("inbox/a.txt", "one")
    assert firing() == ["files", "hub", "inputs"]
    assert firing() == []
    hub.commit("org/corpus", {"a.txt": "two"})
    assert firing() == ["hub", "inputs"]
    project.write("inbox/a.txt", "two")
    assert firing() == ["files", "inputs"]
    assert firing("edited") == ["inputs"]


def test_new_versions_are_dated_by_the_tick_and_keep_the_earlier_ones(project, hub, monkeypatch):
    monkeypatch.delenv("MARIN_USER")
    fixed = write(name="fixed", version=VERSION)
    download = hf_download("raw/hub", "org/corpus", version=VERSION)
    target = shout(name="made", version=VERSION, source=download / "a.txt")
    automation = automate([target, fixed], on="hub", new_versions=True)

    def tick(day):
        tick_result = evaluate_tick(automation, project.store, datetime.datetime(2031, 1, day, tzinfo=datetime.UTC))
        if tick_result.state:
            project.build(*with_versions(automation.targets, tick_result.versions))
        return tick_result.versions.get("made")

    hub.commit("org/corpus", {"a.txt": "first"})
    project.build(*automation)
    assert tick(1) is None
    for day, text, version in [(2, "second", "2031.01.02"), (2, "third", "2031.01.02.1"), (5, "fourth", "2031.01.05")]:
        hub.commit("org/corpus", {"a.txt": text})
        assert (tick(day), tick(day)) == (version, None)
    kept = sorted((project.root / "store" / "made").iterdir())
    assert [(folder / "data.txt").read_text() for folder in kept] == ["FIRST", "SECOND", "THIRD", "FOURTH"]
    assert os.listdir(project.root / "store" / "fixed") == [VERSION]


def test_what_cannot_be_automated(project, monkeypatch):
    for options, message in [
        ({"on": "files", "steps": from_files(VERSION)}, "new data never rewrites"),
        ({}, "either cron"),
        ({"on": "disk"}, "not 'disk'"),
        ({"cron": "nightly"}, "five fields"),
        ({"cron": "99 3 * * *"}, "valid schedule"),
        ({"cron": "0 3 * * *", "timezone": "Mars/Olympus"}, "timezone"),
    ]:
        with pytest.raises(MarinError, match=message):
            schedules_and_sensors([automate(**{"steps": from_files(), **options})], project.store)
    monkeypatch.delenv("MARIN_USER")
    assert "set MARIN_USER" in evaluate_tick(automate(from_files(), on="files"), project.store, later(hours=1)).reason


def test_everything_starts_off_and_a_failed_run_is_not_repeated_until_something_changes(project):
    project.write("inbox/a.txt", "one")
    project.write("flag", "")
    handle = fail_while(name="made", version=VERSION, flag="flag", text=adopt("raw", "inbox", VERSION))
    automations = [
        automate(handle, quiet_seconds=0, new_versions=True, **when) for when in ({"cron": "@daily"}, {"on": "files"})
    ]
    (schedule,), (sensor,) = schedules_and_sensors(automations, project.store)
    assert (schedule.default_status.value, sensor.default_status.value) == ("STOPPED", "STOPPED")
    definitions = dagster_definitions(handle)
    with dg.instance_for_test() as instance:
        request = sensor(dg.build_sensor_context(instance=instance))
        assert not materialize(definitions, instance, tags=request.tags).success
        assert "nothing has changed since" in sensor(dg.build_sensor_context(instance=instance)).skip_message
        project.write("inbox/a.txt", "two")
        (project.root / "flag").unlink()
        assert materialize(definitions, instance, tags=sensor(dg.build_sensor_context(instance=instance)).tags).success
    built = [folder.version for folder in project.store.folders() if folder.name == "made" and folder.record()]
    assert built == [f"{datetime.datetime.now(datetime.UTC):%Y.%m.%d}"]


def test_the_store_sensor_reports_what_others_committed_once(project):
    first = write(name="a", version=VERSION)
    last = shout(name="b", version=VERSION, source=first)
    sensor = store_sensor(Graph([last], project.store))

    def tick(cursor):
        result = sensor(dg.build_sensor_context(instance=instance, cursor=cursor))
        for event in result.asset_events:
            instance.report_runless_asset_event(event)
        return [
            event.asset_key.path for event in result.asset_events if isinstance(event, dg.AssetMaterialization)
        ], result.cursor

    with dg.instance_for_test() as instance:
        project.build(first)
        reported, cursor = tick(None)
        assert reported == [["a"]]
        project.build(last)
        reported, cursor = tick(cursor)
        assert (reported, tick(cursor)[0], tick(None)[0]) == ([["b"]], [], [])


class Ticker:
    """A call is a tick of the store sensor, and returns the results of `files_intact` that it reported."""

    def __init__(self, graph, instance):
        self.sensor, self.instance, self.cursor = store_sensor(graph), instance, None

    def __call__(self):
        result = self.sensor(dg.build_sensor_context(instance=self.instance, cursor=self.cursor))
        self.cursor = result.cursor
        for event in result.asset_events:
            self.instance.report_runless_asset_event(event)
        return [event.passed for event in result.asset_events if getattr(event, "check_name", "") == "files_intact"]


def test_the_store_sensor_shows_damage_and_a_deleted_folder_as_missing_and_keeps_the_history(project):
    handle, key = write(name="a", version=VERSION), dg.AssetKey("a")
    with dg.instance_for_test() as instance:
        tick = Ticker(Graph([handle], project.store), instance)
        instance.report_runless_asset_event(dg.AssetObservation(key, metadata={"loss": 1.5}))
        for deletions in (1, 2):
            project.build(handle)
            assert (tick(), tick()) == ([True], [])
            (project.path(handle) / "data.txt").write_text("longer than before")
            assert (tick(), tick()) == ([False], [])
            shutil.rmtree(project.path(handle))
            assert (tick(), tick()) == ([False], [])
            assert instance.get_latest_materialization_event(key) is None
            history = [each.asset_observation.metadata for each in instance.fetch_observations(key, limit=9).records]
            assert sum("materialized_at" in each and "bytes" in each for each in history) == deletions
            assert ["missing" in history[0], sum("loss" in each for each in history)] == [True, 1]


def test_the_store_sensor_wipes_nothing_for_an_unmounted_store_or_for_someone_elses(project, monkeypatch):
    project.write("inbox/a.txt", "one")
    with dg.instance_for_test() as instance:
        mine = Ticker(Graph([from_files()], project.store), instance)
        monkeypatch.setenv("MARIN_USER", "colleague")
        theirs = Ticker(Graph([from_files()], project.store), instance)
        project.build(from_files())
        assert (theirs(), mine()) == ([True, True], [])
        os.rename("store", "unmounted")
        assert (theirs(), theirs()) == ([False, False], [])
        os.rename("unmounted", "store")
        assert (theirs(), theirs()) == ([True, True], [])
        assert [len(instance.fetch_materializations(dg.AssetKey(n), limit=9).records) for n in ("raw", "made")] == [
            1,
            1,
        ]


def test_the_store_sensor_does_not_put_the_declared_version_before_one_that_an_automation_built(project):
    handle = execute(name="a", version=VERSION, code="Path(output, 'data.txt').write_text(Path('outside').read_text())")
    project.write("outside", "old")
    project.build(handle)
    project.write("outside", "new")
    with dg.instance_for_test() as instance:
        assert materialize(
            dagster_definitions(handle), instance, tags={"marin/versions": '{"a": "2031.01.01"}'}
        ).success
        Ticker(Graph([handle], project.store), instance)()
        latest = instance.get_latest_materialization_event(dg.AssetKey("a")).asset_materialization
    assert latest.metadata["version"].value == "2031.01.01"


@pytest.mark.parametrize("new_versions", [False, True])
def test_a_schedule_that_ticks_just_after_a_file_arrives_runs_once_it_has_settled(project, new_versions):
    file = project.write("inbox/a.txt", "one")
    automation = automate(
        from_files(VERSION if new_versions else "dev"), cron="@daily", quiet_seconds=600, new_versions=new_versions
    )
    definitions = dagster_definitions(automation)
    with dg.instance_for_test() as instance:
        (request,) = definitions.schedules[0].evaluate_tick(dg.build_schedule_context(instance=instance)).run_requests
        tags = {**request.tags, "marin/settle": request.tags["marin/settle"].replace("600", "3")}
        file.touch()
        assert materialize(definitions, instance, tags=tags, selection=["made"]).success
    (folder,) = (folder for folder in project.store.folders() if folder.name == "made")
    assert folder.version == (f"{datetime.datetime.now(datetime.UTC):%Y.%m.%d}" if new_versions else "dev")
    assert os.path.getmtime(f"{folder.path}/artifact.json") >= file.stat().st_ctime + 3


EXPERIMENT = """
    from marin_assets import *
    from marin_assets_tests.support.steps import write

    def build():
        cache = tokenized("tokenized/inbox", "inbox/*.txt", "{tokenizer}", "dev")
        settings = dict(model=LlamaConfig(32, 16, 16, 2, 2, 1), batch_size=2, num_train_steps=5)
        model = train_lm("checkpoints/inbox", "dev", datasets={{cache: 1}}, **settings)
        minutely = write(name="minutely", version="dev")
        return [automate(model, on="files", quiet_seconds=3), automate(minutely, cron="* * * * *")]
"""


@pytest.mark.slow
def test_the_real_daemon_fires_a_schedule_and_trains_once_for_a_new_file(project, small_tokenizer, monkeypatch):
    project.write("exp.py", EXPERIMENT.format(tokenizer=small_tokenizer))
    project.write("inbox/first.txt", "\n".join(sentences(30)))
    (home := project.root / "home").mkdir()
    shutil.copy(CHECKOUT / "dagster.yaml", home)
    shutil.copy(CHECKOUT / "workspace.yaml", project.root)
    for name, value in {"DAGSTER_HOME": home, "MARIN_EXPERIMENTS": "exp.py", "PYTHONPATH": CHECKOUT}.items():
        monkeypatch.setenv(name, str(value))
    project.cli("run", "exp.py")
    shutil.rmtree(project.store.folder("minutely", "dev").path)
    folder = project.store.folder("checkpoints/inbox", "dev")
    before = folder.record().digest
    project.command("dagster", "schedule", "start", "minutely_on_schedule")
    project.command("dagster", "sensor", "start", "checkpoints_inbox_on_files")
    with (project.root / "daemon.log").open("w") as log, dg.DagsterInstance.get() as instance:
        project.start("dagster-daemon", "run", stdout=log)

        def runs(name):
            return [run.status.value for run in instance.get_runs(dg.RunsFilter(tags={"marin/automation": name}))]

        def idle_ticks():
            return (
                (project.root / "daemon.log").read_text().count("checkpoints_inbox_on_files skipped: everything is up")
            )

        wait_until(idle_ticks)
        project.write("inbox/second.txt", "\n".join(sentences(30, seed=1)))
        wait_until(
            lambda: runs("checkpoints_inbox_on_files") == runs("minutely_on_schedule") == ["SUCCESS"], seconds=200
        )
        ticks = idle_ticks()
        wait_until(lambda: idle_ticks() >= ticks + 2)
        assert runs("checkpoints_inbox_on_files") == ["SUCCESS"]
    assert folder.record().digest != before
    assert len(folder.attempts()) == 2
    assert project.store.folder("minutely", "dev").record()
