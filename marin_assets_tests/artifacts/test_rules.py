"""The table of docs/artifacts.md, row by row."""

import json
import os
import shutil

import pytest

from marin_assets import ResourceConfig, adopt
from marin_assets.artifacts.graph.recipe import Correction
from marin_assets.compute.process import run_worker
from marin_assets.steps.custom import CustomStep
from marin_assets_tests.support.costly import Costly, costly
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.steps import count_tries, fail_while, shout, write

pytestmark = pytest.mark.usefixtures("quick_workers")
both_versions = pytest.mark.parametrize("version", [VERSION, "dev"])


def chain(version, **arguments):
    first = write(name="a", version=version, **arguments)
    return first, shout(name="b", version=version, source=first)


def sourced_chain(version):
    source = adopt("raw", "in.txt", version)
    middle = shout(name="a", version=version, source=source)
    return middle, shout(name="b", version=version, source=middle)


@both_versions
def test_same_recipe_and_inputs_are_cached(project, version):
    _, last = chain(version)
    assert project.build(last).built == ["a", "b"]
    assert project.build(chain(version)[1]).cached == ["a", "b"]
    place = "users/tester/b/dev" if version == "dev" else f"b/{VERSION}"
    assert (project.root / "store" / place / "data.txt").read_text() == "HELLO"


def test_a_changed_recipe_is_refused_under_a_calendar_version(project):
    first, last = chain(VERSION)
    project.build(last)
    run = project.try_build(chain(VERSION, text="other")[1])
    assert 'arguments.text: (absent) -> "other"' in run.failed["a"]
    assert f'version="{VERSION}.1"' in run.failed["a"]
    assert run.built == run.cached == []
    assert (project.path(first) / "data.txt").read_text() == "hello"


def test_dev_dependents_are_rebuilt_only_if_the_digest_changed(project):
    project.build(chain("dev")[1])
    same_output = chain("dev", note="changes nothing")[1]
    assert [decision.action for decision in project.plan(same_output).values()] == ["build", "wait"]
    assert (run := project.build(same_output)).built == ["a"]
    assert run.cached == ["b"]
    last = chain("dev", text="other")[1]
    assert project.build(last).built == ["a", "b"]
    assert (project.path(last) / "data.txt").read_text() == "OTHER"


def test_an_input_rebuilt_by_another_run_is_noticed(project):
    project.build(chain("dev")[1])
    first, last = chain("dev", text="other")
    project.build(first)
    assert project.build(last).built == ["b"]


def test_a_calendar_input_that_was_deleted_and_redefined_is_refused(project):
    first, last = chain(VERSION)
    project.build(last)
    shutil.rmtree(project.path(first))
    first, last = chain(VERSION, note="same bytes, other recipe")
    assert "input a: its recipe changed" in project.error(last)
    project.build(first)
    assert "input a: its recipe changed" in project.error(last)


@both_versions
def test_an_edited_source_is_noticed_even_with_its_size_and_time_kept(project, version):
    source = project.write("in.txt", "aaa")
    _, last = sourced_chain(version)
    project.build(last)
    times = source.stat()
    source.write_text("bbb")
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    if version == "dev":
        assert project.build(last).built == ["raw", "a", "b"]
        assert (project.path(last) / "data.txt").read_text() == "BBB"
    else:
        assert "source in.txt: in.txt changed" in project.error(last)


def test_touching_a_source_changes_nothing(project):
    source = project.write("in.txt", "aaa")
    project.build(sourced_chain(VERSION)[1])
    source.write_text("aaa")
    assert project.build(sourced_chain(VERSION)[1]).built == []


@both_versions
def test_a_stopped_attempt_resumes_only_with_the_same_recipe(project, version):
    flag = project.write("flag", "")

    def handle(**arguments):
        return count_tries(name="a", version=version, flag="flag", **arguments)

    project.error(handle())
    project.error(handle(note="changed"))
    assert project.plan(handle())["a"].action == "build"
    project.error(handle())
    assert project.plan(handle())["a"].action == "resume"
    flag.unlink()
    project.build(handle())
    assert (project.path(handle()) / "tries.txt").read_text() == "xx"


def test_a_failure_is_retried_from_an_empty_folder_and_stays_on_record(project, monkeypatch):
    monkeypatch.setattr("marin_assets.compute.local.run_worker", run_worker)
    flag = project.write("flag", "")
    handle = fail_while(name="a", version=VERSION, flag="flag")
    assert "ValueError: the flag is up" in project.error(handle)
    assert os.listdir(project.path(handle)) == [".marin"]
    flag.unlink()
    assert "failed before" in project.error(handle, retry_failed=False)
    project.build(handle)
    assert len(project.folder(handle).record().files) == 1
    failed, succeeded = project.folder(handle).attempts()
    assert (failed.status, succeeded.status) == ("failed", "succeeded")
    assert failed.config["arguments"] == {"flag": "flag"}
    assert "the flag is up" in failed.error
    with open(failed.log) as log:
        assert "Traceback" in log.read()


def test_an_old_failure_does_not_hold_back_a_new_recipe(project):
    project.write("flag", "")
    project.error(fail_while(name="a", version=VERSION, flag="flag"))
    assert project.try_build(fail_while(name="a", version=VERSION, flag="none"), retry_failed=False).built == ["a"]


@both_versions
@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("data.txt", None, "data.txt is missing"),
        ("data.txt", "he", "data.txt has 2 bytes instead of 5"),
        ("artifact.json", '{"format": 1', "artifact.json is not a valid record"),
    ],
)
def test_damage(project, version, name, content, problem):
    first, last = chain(version)
    project.build(last)
    path = project.path(first) / name
    path.unlink() if content is None else path.write_text(content)
    if version == "dev":
        assert project.build(last).built == ["a"]
        assert (project.path(first) / "data.txt").read_text() == "hello"
    else:
        assert problem in (message := project.error(last))
        assert f"marin-assets verify a@{VERSION} --repair" in message


@both_versions
def test_deleted_inputs_and_sources_leave_it_cached(project, version):
    source = project.write("in.txt", "aaa")
    middle, last = sourced_chain(version)
    project.build(last)
    shutil.rmtree(project.path(middle))
    assert (run := project.build(last)).built == []
    assert "b" in run.cached
    source.unlink()
    shutil.rmtree(project.path(middle.inputs[0]))
    assert project.build(last).cached == ["b"]


@both_versions
def test_a_source_that_changed_behind_deleted_inputs_is_noticed(project, version):
    source = project.write("in.txt", "aaa")
    middle, last = sourced_chain(version)
    project.build(last)
    shutil.rmtree(project.path(middle))
    shutil.rmtree(project.path(middle.inputs[0]))
    source.write_text("bbb")
    if version == "dev":
        assert project.build(last).built == ["raw", "a", "b"]
    else:
        assert "source in.txt" in project.error(last)


def test_a_failed_rebuild_of_a_deleted_input_leaves_its_dependents_cached(project):
    first = fail_while(name="a", version=VERSION, flag="flag")
    last = write(name="b", version=VERSION, note=first)
    project.build(last)
    shutil.rmtree(project.path(first))
    project.write("flag", "")
    project.error(first)
    assert project.build(last).cached == ["b"]


def test_a_file_that_cannot_be_read_does_not_hide_a_changed_source(project):
    project.write("corpus/a.txt", "one")
    project.build(handle := adopt("raw", "corpus", VERSION))
    (project.root / "corpus" / "b.txt").symlink_to("gone")
    assert "b.txt" in project.error(handle)


def test_an_adopted_input_is_found_from_another_directory(project, monkeypatch, tmp_path):
    project.write("in.txt", "aaa")
    middle, _ = sourced_chain(VERSION)
    project.build(middle.inputs[0])
    monkeypatch.chdir(tmp_path)
    assert project.build(middle).built == ["a"]
    project.write("in.txt", "bbb")
    assert "its inputs have changed" in project.error(shout(name="c", version=VERSION, source=middle.inputs[0]))


@pytest.mark.parametrize("ending", ["failed", "killed"])
def test_work_is_not_resumed_if_a_source_changed_meanwhile_and_changed_back(project, monkeypatch, ending):
    source = project.write("in.txt", "one")
    flag = project.write("flag", "")
    handle = count_tries(name="a", version=VERSION, flag="flag", note=adopt("raw", "in.txt", VERSION), spoil="in.txt")
    with monkeypatch.context() as patch:
        if ending == "killed":
            patch.setattr("marin_assets.orchestration.building.attempt.AttemptRun._record_failure", lambda *_: None)
        project.error(handle)
    source.write_text("one")
    flag.unlink()
    project.build(handle)
    assert (project.path(handle) / "tries.txt").read_text() == "x"


def test_a_deleted_folder_is_built_again_when_it_is_needed(project):
    first, last = chain(VERSION)
    project.build(last)
    shutil.rmtree(project.path(first))
    assert project.build(first, last).built == ["a"]
    shutil.rmtree(project.path(first))
    shutil.rmtree(project.path(last))
    assert project.build(last).built == ["a", "b"]


@both_versions
@pytest.mark.parametrize("name", ["notes.txt", "data.txt", "artifact.json", "deep/down.bin"])
def test_a_folder_with_foreign_files_is_refused(project, version, name):
    handle = write(name="a", version=version)
    theirs = project.write(project.path(handle) / name, "mine")
    assert name in project.error(handle)
    assert theirs.read_text() == "mine"
    assert os.listdir(project.path(handle)) == [name.split("/")[0]]


def test_a_dev_rebuild_does_not_delete_a_file_that_was_added(project):
    handle = write(name="a", version="dev")
    project.build(handle)
    (project.path(handle) / ".DS_Store").write_text("")
    assert project.build(handle).cached == ["a"]
    (project.path(handle) / "notes.txt").write_text("mine")
    assert "notes.txt" in project.error(write(name="a", version="dev", text="other"))
    assert {"artifact.json", "data.txt", "notes.txt"} <= set(os.listdir(project.path(handle)))


@both_versions
def test_a_corrected_step(project, version, monkeypatch):
    handle = write(name="a", version=version)
    project.build(handle)
    monkeypatch.setattr(CustomStep, "corrections", (Correction(2, "it concerns others", lambda recipe, files: False),))
    assert project.plan(handle)["a"].action == "cached"
    assert not project.plan(handle)["a"].warnings
    concerns = Correction(
        2, "greetings", lambda recipe, files: files.written == [str(project.path(handle) / "data.txt")]
    )
    monkeypatch.setattr(CustomStep, "corrections", (concerns,))
    if version == "dev":
        assert project.build(handle).built == ["a"]
    else:
        assert (decision := project.plan(handle)["a"]).action == "cached"
        assert "newer release corrected the step step (greetings)" in decision.warnings[0]


def test_a_copied_store_is_cached_on_other_hardware(project, monkeypatch, tmp_path):
    project.write("in.txt", "aaa")
    project.build(sourced_chain(VERSION)[1])
    moved = shutil.move(project.root, tmp_path / "moved [2]")
    monkeypatch.chdir(moved)
    monkeypatch.setenv("MARIN_PREFIX", f"file://{moved}/store")
    source = adopt("raw", "in.txt", VERSION)
    middle = shout(name="a", version=VERSION, source=source, resources=ResourceConfig.with_cpu(cpu=64, ram="1t"))
    assert project.build(middle).cached == ["raw", "a"]
    assert project.build(shout(name="c", version=VERSION, source=source)).built == ["c"]


def test_a_failed_dev_rebuild_withdraws_the_old_result_but_does_not_lose_it(project):
    good = write(name="a", version="dev")
    project.build(good)
    attempt = project.folder(good).record().attempt
    project.error(write(name="a", version="dev", text=3))
    assert os.listdir(project.path(good)) == [".marin"]
    assert project.build(good).cached == ["a"]
    assert project.folder(good).record().attempt == attempt
    assert (project.path(good) / "data.txt").read_text() == "hello"


def test_a_record_from_a_newer_release_is_left_alone(project):
    handle = write(name="a", version="dev")
    project.build(handle)
    path = project.path(handle) / "artifact.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    assert "newer marin-assets" in project.error(handle)
    assert (project.path(handle) / "data.txt").exists()


def test_a_commit_that_stops_halfway_resumes_with_all_its_files(project, monkeypatch):
    def no_space(self):
        raise OSError(28, "No space left on device")

    handle = count_tries(name="a", version=VERSION, flag="none")
    with monkeypatch.context() as patch:
        patch.setattr("marin_assets.artifacts.store.record.Record.to_json", no_space)
        assert "disk is full" in project.error(handle)
    assert project.folder(handle).record() is None
    project.build(handle)
    assert (project.path(handle) / "tries.txt").read_text() == "xx"


def test_urls_that_differ_only_in_a_secret_are_not_taken_for_one(project):
    from marin_assets import normalize_text

    urls = [f"http://127.0.0.1:1/a.txt?token={token}" for token in "ab"]
    assert "differ only in a secret part" in project.error(normalize_text("a", urls, "dev"))


def test_a_result_without_a_failed_input_is_provisional_even_under_a_calendar_version(project, monkeypatch):
    monkeypatch.setattr(Costly, "accepts_missing_inputs", True)

    def table(**fields):
        points = [write(name="good", version=VERSION), fail_while(name="bad", version=VERSION, flag="flag")]
        return costly("table", VERSION, validation=points, **fields)

    flag = project.write("flag", "")
    for rate in (1, 2):
        run = project.try_build(reader := shout(name="reader", version=VERSION, source=table(rate=rate)))
        assert (list(run.failed), run.built[-1]) == (["bad"], "table")
    assert project.folder(table()).record().missing_inputs == ["bad"]
    flag.unlink()
    assert project.build(reader).built == ["bad", "table", "reader"]
    assert project.plan(reader)["table"].warnings == ()
    assert "built from something else" in project.error(table(rate=3))
