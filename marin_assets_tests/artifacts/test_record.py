import hashlib
import json
import subprocess

import pytest

from marin_assets import adopt, storage
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store import Store
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.steps import die_at_first, execute, shout, write


def test_a_record_says_what_it_is_and_where_it_came_from(project):
    first = write(name="a", version=VERSION)
    last = shout(name="b", version=VERSION, source=first)
    project.try_build(last, dagster_run="run-1")
    record = json.loads((project.path(last) / "artifact.json").read_text())
    assert record["format"] == 1
    assert record["fingerprint"] == last.fingerprint
    assert record["files"] == {"data.txt": {"size": 5, "sha256": hashlib.sha256(b"HELLO").hexdigest()}}
    assert record["inputs"] == ["a"]
    assert record["ancestors"]["a"]["digest"] == project.folder(first).record().digest
    provenance = record["provenance"]
    assert (provenance["user"], provenance["dagster_run"]) == ("tester", "run-1")
    assert any("def shout(" in text for text in provenance["code"].values())
    assert {"python", "jax", "dagster"} <= set(provenance["libraries"])
    assert provenance["started"] < provenance["finished"]
    assert provenance["hardware"]["cores"] >= 1


def test_the_git_commit_and_dirty_state_are_recorded(project):
    project.write("exp.py", "from marin_assets import adopt\ndef build(): return adopt('a', 'exp.py', 'dev')\n")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "start"]):
        subprocess.run(["git", *arguments], check=True, capture_output=True)
    project.cli("run", "exp.py")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert project.cli_json("show", "a")["provenance"]["git"] == {"commit": commit, "dirty": True}


def test_no_secret_reaches_the_store(project, monkeypatch):
    secrets = ["a-private-value", "hf_" + "x" * 34, "pass-word".upper(), "signed-value".upper()]
    monkeypatch.setenv("WANDB_API_KEY", secrets[0])
    text = f"{secrets[0]} {secrets[1]} https://me:{secrets[2]}@host/x?X-Amz-Signature={secrets[3]}"
    handle = execute(name="a", version=VERSION, code=f"print({text!r})")
    project.build(handle)
    project.error(execute(name="b", version=VERSION, code=f"raise ValueError({text!r})"))
    stored = "".join(path.read_text() for path in (project.root / "store").rglob("*") if path.is_file())
    assert [secret for secret in secrets if secret in stored] == []
    assert "[hidden]" in stored
    assert project.build(handle).cached == ["a"]


def test_a_store_at_a_url_can_be_read_but_not_built_in(project, monkeypatch):
    handle = write(name="a", version=VERSION)
    project.build(handle)
    for name in storage.list_files("store"):
        storage.write_bytes(f"memory://bucket/{name}", storage.read_bytes(f"store/{name}"))
    store = Store("memory://bucket", "tester")
    assert [str(folder) for folder in store.folders()] == [f"a@{VERSION}"]
    assert Planner(store).plan([handle])[0].action == "cached"
    monkeypatch.setenv("MARIN_PREFIX", store.prefix)
    assert "memory:// can only be read" in project.error(write(name="b", version=VERSION))
    storage.remove(store.prefix)
    assert store.folders() == []


def test_adopting_copies_nothing(project):
    project.write("theirs/data.txt", "abc")
    adopted = adopt("raw/theirs", project.root / "theirs", VERSION)
    last = shout(name="b", version=VERSION, source=adopted / "data.txt")
    project.build(last)
    assert (project.path(last) / "data.txt").read_text() == "ABC"
    assert sorted(path.name for path in project.path(adopted).iterdir()) == [".marin", "artifact.json"]
    project.write("theirs/more.txt", "")
    assert "more.txt was added" in project.error(last)


@pytest.mark.parametrize(("source", "message"), [("missing", "missing matches no file"), ("*.txt", "not the glob")])
def test_what_cannot_be_adopted(project, source, message):
    project.write("a.txt", "")
    assert message in project.error(adopt("raw/x", source, VERSION))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("os._exit(0)", "exited with status 0 and left no result"),
        ("raise SystemExit(0)", "SystemExit"),
        ("Path(output, 'artifact.json').write_text('{}')", "keeps for itself"),
        ("os.symlink('/etc/hosts', output + '/link')", "not a regular file"),
    ],
)
def test_what_is_not_a_success(project, code, message):
    handle = execute(name="a", version=VERSION, code=code)
    assert message in project.error(handle)
    assert project.folder(handle).record() is None


def test_a_worker_that_is_killed_is_restarted_from_its_last_save_a_few_times(project):
    handle = die_at_first(name="a", version=VERSION, times=5)
    assert "was killed, perhaps because the machine ran out of memory, and it was restarted 3" in project.error(handle)
    assert project.folder(handle).record() is None
    project.build(handle)
    assert (project.path(handle) / "tries.txt").read_text() == "xxxxxx"
    assert [attempt.status for attempt in project.folder(handle).attempts()] == ["interrupted"] * 5 + ["succeeded"]


def test_planning_makes_a_bounded_number_of_requests_for_each_artifact(project, monkeypatch):
    def requests(count):
        root = write(name="root", version=VERSION)
        leaves = [shout(name=f"leaf/{number}", version=VERSION, source=root) for number in range(count)]
        project.build(*leaves)
        calls, filesystem = [], storage.filesystem
        with monkeypatch.context() as patch:
            for module in (storage, storage.clients):
                patch.setattr(module, "filesystem", lambda path: calls.append(path) or filesystem(path))
            assert {decision.action for decision in project.plan(*leaves).values()} == {"cached"}
        return sum(path.startswith(project.store.prefix) for path in calls) / (count + 1)

    assert requests(2) == requests(8) <= 2
