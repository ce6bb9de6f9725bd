"""What a step read is what its record says it read."""

import json
import os
import shutil
import threading
import time

import pytest

from marin_assets import adopt, storage
from marin_assets.artifacts.graph.sources import FileSource
from marin_assets.cli.browse import ls, show
from marin_assets.cli.verify import verify
from marin_assets.orchestration.building import input_watch
from marin_assets.steps.sources.adopt import Adopt
from marin_assets_tests.support.project import VERSION, wait_until
from marin_assets_tests.support.steps import count_tries, execute, execute_on, meet, shout, write

both_versions = pytest.mark.parametrize("version", [VERSION, "dev"])
quick = pytest.mark.usefixtures("quick_workers")

KEEP_TIMES = "os.utime('in/a.txt', ns=(times.st_atime_ns, times.st_mtime_ns))"
UNDONE_EDITS = {
    "written": ["Path('in/a.txt').write_text('new')", "Path('in/a.txt').write_text('old')"],
    "written, with its times kept": [
        "times = os.stat('in/a.txt'); Path('in/a.txt').write_text('new')",
        f"Path('in/a.txt').write_text('old'); {KEEP_TIMES}",
    ],
    "moved": ["os.rename('in/a.txt', 'away')", "os.rename('away', 'in/a.txt')"],
    "added": ["Path('in/b.txt').write_text('new')", "os.remove('in/b.txt')"],
    "added to an empty folder": ["Path('in/empty/b.txt').write_text('new')", "os.remove('in/empty/b.txt')"],
    "folder swapped": [
        "os.rename('in', 'away'); os.mkdir('in'); Path('in/a.txt').write_text('new')",
        "os.remove('in/a.txt'); os.rename('away', 'in')",
    ],
}


def text_of(project, handle):
    return (project.path(handle) / "data.txt").read_text()


def damage(path, content, *, keep_times=False):
    times = path.stat()
    time.sleep(0.01)  # A tick of the disk's clock.
    path.write_bytes(content)
    if keep_times:
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def edit_record(project, handle, **fields):
    path = project.path(handle) / "artifact.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@quick
@pytest.mark.parametrize("edit", UNDONE_EDITS)
def test_an_edit_that_is_undone_while_a_step_runs_commits_no_mix(project, edit):
    project.write("in/a.txt", "old")
    os.mkdir("in/empty")
    handle = execute_on(name="a", version="dev", source=adopt("raw", "in", "dev"), code=UNDONE_EDITS[edit], once="once")
    project.build(handle)
    assert text_of(project, handle) == "old old"
    assert [attempt.status for attempt in project.folder(handle).attempts()] == ["interrupted", "succeeded"]


@quick
@pytest.mark.parametrize("is_link", [False, True])
def test_nor_does_swapping_a_folder_above_the_source(project, is_link):
    project.write("old/a.txt", "old")
    project.write("new/a.txt", "new")
    if is_link:
        os.symlink("old", "now")
        code = [f"os.remove('now'); os.symlink({name!r}, 'now')" for name in ("new", "old")]
    else:
        os.rename("old", "now")
        code = ["os.rename('now', 'old'); os.rename('new', 'now')", "os.rename('now', 'new'); os.rename('old', 'now')"]
    handle = execute_on(name="a", version="dev", source=adopt("raw", "now/a.txt", "dev"), code=code, once="once")
    project.build(handle)
    assert text_of(project, handle) == "old old"


@quick
def test_nor_does_a_stray_file_in_a_built_input(project):
    stray = "Path(source, 'stray').write_text('new')"
    source = write(name="a", version="dev", text="old")
    handle = execute_on(
        name="b", version="dev", source=source, code=[stray, "os.remove(source + '/stray')"], once="once"
    )
    project.build(handle)
    assert text_of(project, handle) == "old old"
    assert "stray was added" in project.error(
        execute_on(name="c", version="dev", source=source, code=[stray, ""], once="")
    )


@quick
def test_work_is_not_resumed_if_its_source_was_gone_at_its_end_and_has_been_written_since(project):
    project.write("in.txt", "old")
    handle = count_tries(name="a", version="dev", flag="in.txt", note=adopt("raw", "in.txt", "dev"), remove="in.txt")
    project.error(handle)
    project.write("in.txt", "old")
    assert project.plan(handle)["a"].action == "build"


def test_a_step_that_is_disturbed_every_time_fails(project):
    project.write("in/a.txt", "old")
    source = adopt("raw", "in/a.txt", VERSION)
    handle = execute_on(name="a", version=VERSION, source=source, code=UNDONE_EDITS["written"], once="")
    assert "a.txt was written or moved" in project.error(handle)
    assert project.folder(handle).record() is None


@quick
@pytest.mark.parametrize(
    "code",
    [
        ["os.chmod('in/a.txt', 0o600)", ""],
        ["os.link('in/a.txt', 'link')", ""],
        ["Path('in/journal').touch(); os.remove('in/journal')", ""],
    ],
)
def test_a_step_may_link_its_input_or_keep_a_passing_file_beside_it(project, code):
    project.write("in/a.txt", "old")
    handle = execute_on(name="a", version="dev", source=adopt("raw", "in", "dev"), code=code, once="")
    project.build(handle)
    assert text_of(project, handle) == "old old"


def test_a_script_may_write_its_data_whenever_it_is_imported(project):
    project.write(
        "script.py",
        """
        import multiprocessing
        from pathlib import Path
        from marin_assets import StepRunner, adopt, step

        Path("in.txt").write_text("same")

        def nothing():
            pass

        @step
        def copy(output, *, source, workers):
            if workers:
                with multiprocessing.get_context("spawn").Pool(workers) as pool:
                    pool.apply(nothing)
            Path(output, "data.txt").write_text(Path(source).read_text())

        if __name__ == "__main__":
            for name, workers in ("a", 0), ("b", 1):
                StepRunner().run(copy(name=name, version="dev", source=adopt("raw", "in.txt", "dev"), workers=workers))
        """,
    )
    project.command("python", "script.py")
    assert [attempt.status for attempt in project.store.folder("a", "dev").attempts()] == ["succeeded"]
    assert project.store.folder("b", "dev").record()


@quick
def test_an_input_that_is_withdrawn_and_restored_under_a_reader_is_read_again(project):
    good = execute(name="a", version="dev", code="for name in 'xyz': Path(output, name).write_text(name)")
    reader = meet(name="b", version="dev", me="reading", other="go", source=good)
    thread = threading.Thread(target=project.build, args=[reader])
    thread.start()
    wait_until(lambda: os.path.exists("reading"))
    project.error(execute(name="a", version="dev", code="1 / 0"))
    assert project.build(good).cached == ["a"]
    project.write("go", "")
    thread.join()
    first, second = project.folder(reader).attempts()
    assert "x was written or moved" in first.error
    assert second.status == "succeeded"


@quick
@both_versions
@pytest.mark.parametrize("keep_times", [False, True])
@pytest.mark.parametrize("size", [5, 2 << 20])
def test_nothing_is_built_from_a_damaged_input(project, command, version, keep_times, size):
    first = execute(name="a", version=version, code=f"Path(output, 'data.txt').write_text('a' * {size})")
    last = shout(name="b", version=version, source=first)
    project.build(first)
    damage(project.path(first) / "data.txt", b"b" * size, keep_times=keep_times)
    if version != "dev" or keep_times:
        assert "data.txt has changed content" in (message := project.error(last))
        assert f"verify a@{version} --repair" in message
        command(verify, "--repair")
    assert not project.plan(last)["a"].record
    project.build(last)
    assert text_of(project, last) == "A" * size
    assert not any(decision.warnings for decision in project.plan(last).values())


@quick
@both_versions
@pytest.mark.parametrize("cause", ["an earlier release", "a failing disk"])
def test_repair_follows_damage_into_dependents(project, command, monkeypatch, version, cause):
    first = execute(name="a", version=version, code="Path(output, 'data.txt').write_text('a' * (2 << 20))")
    sound, middle = (shout(name=name, version=version, source=first) for name in ("sound", "b"))
    last = shout(name="c", version=version, source=middle)
    project.build(sound)
    record, path = project.folder(first).record(), str(project.path(first))
    damage(project.path(first) / "data.txt", b"b" * (2 << 20), keep_times=True)
    if cause == "a failing disk":  # The stamp still vouches for the file.
        time.sleep(0.06)
        store = project.store
        store.hashes.remember(
            path, input_watch.stamps(path, record.files), {"data.txt": record.files["data.txt"]["sha256"]}
        )
        store.hashes.save()
        project.build(last)
    else:
        with monkeypatch.context() as patch:
            patch.setattr(input_watch, "stamped_problems", lambda *arguments: [])
            project.build(last)
        for handle in (middle, last):
            provenance = project.folder(handle).record().provenance
            edit_record(project, handle, provenance={k: v for k, v in provenance.items() if k != "inputs_verified"})
    assert text_of(project, last)[0] == "B"
    assert f"may have been built from the damage in a@{version}" in command(verify, "a", "--repair")
    assert project.folder(middle).record() is project.folder(last).record() is None
    assert (project.folder(sound).record() is None) == (cause == "a failing disk")
    if version == "dev":
        shutil.rmtree(project.path(first))
    project.build(last, sound)
    assert text_of(project, last) == text_of(project, sound) == "A" * (2 << 20)
    assert project.build(last, sound).built == []
    assert bool(project.plan(last)["c"].warnings) == (version != "dev")


@quick
@pytest.mark.parametrize("lost", ["data.txt", "artifact.json"])
def test_a_repaired_calendar_version_says_when_its_digest_differs(project, command, lost):
    handle = execute(name="a", version=VERSION, code="Path(output, 'data.txt').write_text(os.urandom(8).hex())")
    project.build(handle)
    before = project.folder(handle).record().digest[:12]
    (project.path(handle) / lost).write_text("")
    command(verify, "--repair")
    for _ in range(2):
        (warning,) = project.build(handle).events[-1].decision.warnings
        assert f"its digest differs: {before} -> " in warning
    assert before in command(show, "a")


@quick
def test_a_second_project_that_lacks_the_source_is_told(project, monkeypatch, tmp_path):
    source = project.write("data.jsonl", "one")
    project.build(handle := adopt("raw", "data.jsonl", VERSION))
    monkeypatch.setenv("MARIN_PREFIX", project.store.prefix)
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    decision = project.plan(handle)["raw"]
    assert decision.action == "cached"
    assert decision.warnings == (
        f"data.jsonl is gone or unreachable, so it was not checked for changes. It was built from {source}",
    )


@quick
def test_hidden_files_of_an_adopted_folder_count(project):
    project.write("in/data.txt", "text")
    handle = execute_on(name="a", version="dev", source=adopt("raw", "in", "dev"), code=["", ""], once="")
    project.build(handle)
    for name, text in [(".rules", "one"), (".rules", "two"), (".config/deep", "three")]:
        project.write(f"in/{name}", text)
        assert project.build(handle).built == ["raw", "a"]
        assert text in text_of(project, handle)
    assert "two" not in json.dumps(project.folder(handle.inputs[0]).record().summary)
    for name in (".DS_Store", ".git/index", ".data.txt.swp", "__pycache__/a.pyc"):
        project.write(f"in/{name}", "bookkeeping")
    (project.root / "in/.#data.txt").symlink_to("an editor's lock")
    assert project.build(handle).built == []


@quick
@both_versions
def test_a_folder_that_was_adopted_without_its_hidden_files_stays_cached(project, command, monkeypatch, version):
    project.write("in/data.txt", "text")
    project.write("in/.rules", "one")
    with monkeypatch.context() as patch:
        patch.setattr(Adopt, "sources", lambda self: [FileSource(self.source)])
        project.build(adopt("raw", "in", version))
    reader = shout(name="a", version=version, source=adopt("raw", "in", version))
    assert project.build(reader).built == ["a"]
    shutil.rmtree(project.path(reader.inputs[0]))
    assert project.build(reader, reader.inputs[0]).built == ["raw"]


@quick
def test_a_touched_source_and_a_built_input_are_hashed_once(project, monkeypatch):
    source = project.write("in.txt", "a" * (2 << 20))
    middle = shout(name="a", version=VERSION, source=adopt("raw", "in.txt", VERSION))
    project.build(middle)
    source.touch()
    time.sleep(0.06)
    read, sha256 = [], storage.sha256
    monkeypatch.setattr(storage, "sha256", lambda path: read.append(path) or sha256(path))
    for _ in range(2):
        project.build(middle)
    project.build(write(name="b", version=VERSION, note=middle))
    assert [path for path in read if "/.marin/" not in path] == [str(source)]
    shutil.rmtree(project.store.cache)
    assert project.build(middle).built == []


@quick
@pytest.mark.parametrize(
    ("fields", "listed", "verified"),
    [
        ({"digest": "0" * 64}, "built", "damaged"),
        ({"fingerprint": "0" * 64}, "built", "damaged"),
        ({"name": "other"}, "built", "damaged"),
        ({"format": 99}, "unreadable", "unchecked"),
        ({"format": "1"}, "damaged", "damaged"),
        ({"files": None}, "damaged", "damaged"),
        ({"files": {"data.txt": {"size": "5"}}}, "damaged", "damaged"),
        ({"files": {"../x": {"size": 5, "sha256": ""}}}, "damaged", "damaged"),
        ({"provenance": {}}, "damaged", "damaged"),
        ({"inputs": ["gone"]}, "damaged", "damaged"),
        ({"checks": [], "summary": None}, "damaged", "damaged"),
    ],
)
def test_one_bad_record_is_named_and_the_rest_are_listed_and_checked(project, command, fields, listed, verified):
    handles = [write(name=name, version=VERSION) for name in "abc"]
    project.build(*handles)
    edit_record(project, handles[1], **fields)
    assert [entry["status"] for entry in json.loads(command(ls, "--json"))] == ["built", listed, "built"]
    assert [entry["status"] for entry in json.loads(command(verify, "--json", status=1))] == ["ok", verified, "ok"]
    assert listed in command(show, "b")
    assert list(project.try_build(*handles).failed) == ["b"]
    if fields.keys() & {"name"} or verified == "unchecked":
        command(verify, "--repair", status=1)
        assert (project.path(handles[1]) / "data.txt").exists()
    else:
        command(verify, "--repair")
        assert not project.build(handles[1]).events[-1].decision.warnings
