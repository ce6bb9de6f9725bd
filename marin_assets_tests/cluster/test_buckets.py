"""Stores on MinIO and on a Cloud Storage emulator."""

import os
import signal
from pathlib import Path

import pytest

from marin_assets import ResourceConfig, TokenizedCache, branch, checkpoint_at, hf_download, storage, tokenized
from marin_assets.artifacts.store.record import content_mismatches
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.cluster.rig import servers
from marin_assets_tests.steps.test_distributed import stop_early
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.project import VERSION, shortened, wait_until
from marin_assets_tests.support.steps import count_tries, shout, write
from marin_assets_tests.support.text import jsonl, sentences

pytestmark = pytest.mark.cluster

EXPERIMENT = """
    import os, time
    from pathlib import Path
    from marin_assets import step

    @step
    def slow(output):
        with open("builders.txt", "a") as file:
            print(os.getppid(), file=file)
        while os.path.exists(f"hold-{os.getppid()}") or os.path.exists("hold"):
            time.sleep(0.05)
        Path(output, "data.txt").write_text(str(os.getppid()))

    def build():
        return slow(name="raw/slow", version="2026.06.28")
"""


def use_gcs(monkeypatch, variables):
    for name, value in {**variables, "MARIN_PREFIX": "gs://store/marin"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["s3", "gs"])
def any_bucket(request, project, monkeypatch):
    if request.param == "s3":
        yield request.getfixturevalue("bucket")
        return
    with servers.gcs_emulator(enforces_conditions=True) as variables:
        use_gcs(monkeypatch, variables)
        yield "gs://store/marin"


def builders():
    return Path("builders.txt").read_text().split() if os.path.exists("builders.txt") else []


@pytest.mark.usefixtures("optimized")
def test_the_quickstart(project, any_bucket):
    project.write("short.py", shortened("quickstart", {"num_train_steps=600": "num_train_steps=140"}))
    assert f"{any_bucket}/checkpoints/" in project.cli("run", "short.py")
    assert {step["action"] for step in project.cli_json("plan", "short.py")} == {"cached"}
    name = next(each["name"] for each in project.cli_json("ls") if each["name"].startswith("checkpoints/"))
    summary = project.cli_json("show", name)["summary"]
    assert summary["final_loss"] < summary["first_loss"] - 2
    project.cli("verify")
    assert project.cli("sample", name).strip()
    assert not list(project.root.glob("*store*"))


def test_eight_racing_builders_build_once(project, any_bucket):
    project.write("race.py", EXPERIMENT)
    project.write("hold", "")
    logs = [project.root / f"{number}.log" for number in range(8)]
    runs = [project.start_logged(log, "marin-assets", "run", "race.py") for log in logs]
    wait_until(lambda: sum("another run is building it" in log.read_text() for log in logs) == 7)
    os.remove("hold")
    assert [run.wait(120) for run in runs] == [0] * 8
    assert len(builders()) == 1
    assert sum("built " in log.read_text() for log in logs) == 1


def test_a_paused_builder_that_lost_its_lease_cannot_commit(project, any_bucket, monkeypatch):
    monkeypatch.setenv("MARIN_LEASE_SECONDS", "4")
    project.write("race.py", EXPERIMENT)
    project.write("hold", "")
    first = project.start("marin-assets", "run", "race.py")
    wait_until(builders)
    first.send_signal(signal.SIGSTOP)
    os.remove("hold")  # Its worker finishes, so all that it has left to do is to commit.
    project.cli("run", "race.py")
    record = project.cli_json("show", "raw/slow")
    first.send_signal(signal.SIGCONT)
    assert "lost its lease" in first.communicate(timeout=60)[0]
    assert first.returncode == 1
    assert len(set(builders())) == 2
    after = project.cli_json("show", "raw/slow")
    assert [attempt["status"] for attempt in after.pop("attempts")] == ["failed", "succeeded"]
    assert after == {key: value for key, value in record.items() if key != "attempts"}
    project.cli("verify")


@pytest.mark.parametrize("writes_before_pause", range(4))
def test_a_builder_that_is_paused_within_its_commit_changes_nothing(project, bucket, monkeypatch, writes_before_pause):
    """The worst moment: the lease has just been checked, and the write goes out after a successor has committed."""
    from marin_assets.artifacts.store.lease import Lease
    from marin_assets_tests.support.steps import execute

    monkeypatch.setenv("MARIN_LEASE_SECONDS", "3")
    monkeypatch.setattr(Lease, "_beat", lambda self: None)
    code = "Path(output, 'a').write_text(str(os.getpid())); Path(output, 'b').write_text(str(os.getpid()))"
    handle = execute(name="raw/pid", version=VERSION, code=code)
    copy_file, countdown, records = storage.copy_file, [writes_before_pause], []

    def copy_after_pause(source, target):
        countdown[0] -= 1
        if countdown[0] == -1:
            project.build(handle)
            records.append(project.folder(handle).record())
        copy_file(source, target)

    monkeypatch.setattr(storage, "copy_file", copy_after_pause)
    monkeypatch.setattr(storage.clients, "_PARALLEL_REQUESTS", 1)
    run = project.try_build(handle)
    folder = project.folder(handle)
    assert bool(run.failed) == bool(records) == (writes_before_pause < 3)
    assert folder.record() == next(iter(records), folder.record())
    assert not content_mismatches(folder.record().files, folder.path)


def test_a_store_that_ignores_conditional_writes_is_refused(project, monkeypatch):
    project.write("race.py", EXPERIMENT)
    with servers.gcs_emulator(enforces_conditions=False) as variables:
        use_gcs(monkeypatch, variables)
        assert "gs://store ignores conditional writes" in project.cli("run", "race.py", status=1)
    assert not builders()


def test_a_missing_bucket_and_wrong_keys_are_named(project, bucket, monkeypatch):
    project.write("race.py", EXPERIMENT)
    with monkeypatch.context() as patch:
        patch.setenv("MARIN_PREFIX", "s3://absent/marin")
        assert "there is no bucket s3://absent" in project.cli("run", "race.py", status=1)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-secret")
    output = project.cli("run", "race.py", status=1)
    assert bucket in output
    assert "another-made-up-secret" not in output


def test_transient_errors_are_retried(project, bucket, minio, monkeypatch):
    project.write("race.py", EXPERIMENT)
    with servers.flaky_proxy(minio["AWS_ENDPOINT_URL"]) as (url, faults), monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        project.cli("run", "race.py")
    assert min(faults.values()) > 3
    assert len(builders()) == 1
    project.cli("verify")


def test_the_stores_rules_hold_in_a_bucket(project, bucket):
    def graph(text, version="dev"):
        return shout(name="loud", version=version, source=write(name="quiet", version=version, text=text))

    def content(handle):
        return storage.read_bytes(storage.join(project.folder(handle).path, "data.txt"))

    assert project.build(graph("a")).built == ["quiet", "loud"]
    assert project.build(graph("a")).built == []
    assert project.build(graph("b")).built == ["quiet", "loud"]
    assert content(graph("b")) == b"B"
    project.build(graph("a", VERSION))
    assert "Bump the version" in project.try_build(graph("b", VERSION)).failed["quiet"]
    storage.write_bytes(storage.join(project.folder(graph("a", VERSION)).path, "data.txt"), b"spoiled")
    assert "it is damaged" in project.error(graph("a", VERSION))
    project.cli("verify", f"loud@{VERSION}", "--repair")
    project.build(graph("a", VERSION))
    assert content(graph("a", VERSION)) == b"A"


def test_a_step_that_resumes_finds_its_files(project, bucket):
    flag = project.write("flag", "")
    handle = count_tries(name="tries", version=VERSION, flag=str(flag))
    assert "the flag is up" in project.error(handle)
    flag.unlink()
    project.build(handle)
    assert storage.read_bytes(storage.join(project.folder(handle).path, "tries.txt")) == b"xx"


@pytest.mark.usefixtures("optimized")
def test_training_resumes_from_a_bucket_and_ends_as_on_a_disk(project, bucket, small_tokenizer, monkeypatch):
    project.write("train.jsonl", jsonl(sentences(400)))
    project.write("valid.jsonl", jsonl(sentences(20, seed=1)))

    def graph(resources):
        options = {"validation": "valid.jsonl", "resources": resources}
        cache = tokenized("tokenized/a", "train.jsonl", small_tokenizer, VERSION, **options)
        return cache, checkpoint({cache: 1}, seq_len=32, num_train_steps=1000)

    cache, handle = graph(ResourceConfig.with_cpu(replicas=2))
    assert "saved at step" in stop_early(project, handle, signal.SIGTERM)
    stopped_at = len(read_metrics(project.folder(handle).last_attempt().work))
    project.build(early := checkpoint_at(handle, stopped_at))
    assert project.folder(early).record().summary["steps_replayed"] == 0
    project.build(handle, same := branch("same", early, stopped_at, VERSION))
    assert project.folder(same).record().digest == project.folder(handle).record().digest
    in_bucket = [project.folder(each) for each in (cache, handle)]
    assert len(TokenizedCache.open(in_bucket[0].path)) == 400
    monkeypatch.setenv("MARIN_PREFIX", "on-disk")
    project.build(graph(None)[1])
    assert [each.record().digest for each in in_bucket] == [project.folder(h).record().digest for h in (cache, handle)]
    curves = [[row["loss"] for row in read_metrics(each.path)] for each in (in_bucket[1], project.folder(handle))]
    assert curves[0] == curves[1]


def test_two_downloads_fetch_a_file_once_and_commit_nothing_else(project, any_bucket, hub):
    files = {"train.jsonl": jsonl(sentences(50)), "data/test.jsonl": jsonl(sentences(5))}
    hub.commit("org/corpus", files)
    handles = [hf_download(name=f"raw/{name}", hf_id="org/corpus", version=VERSION) for name in "abc"]
    project.build(handles[0])
    project.build(*handles[1:])
    assert +hub.bytes_sent == {name: len(content) for name, content in files.items()}
    for folder in map(project.folder, handles):
        names = folder.record().files
        assert {name: storage.read_bytes(storage.join(folder.path, name)).decode() for name in names} == files


COMPILING = """
    import sys
    from marin_assets import ResourceConfig
    from marin_assets.artifacts.graph.recipe import Job, Rank
    from marin_assets.steps.devices import claim_devices

    rank = Rank(is_on_cluster=True)
    claim_devices(Job("a", "dev", "", {}, {}, ResourceConfig.with_cpu(), print, rank, {}, sys.argv[1]))
    import jax

    jax.monitoring.register_event_listener(lambda event, **_: print(event))
    print("result", jax.jit(lambda x: x * x + 1)(6))
"""


def test_a_worker_with_an_empty_disk_finds_what_another_compiled(project, any_bucket, monkeypatch, tmp_path):
    def is_hit(disk):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / disk))
        output = project.command("python", script, project.store.cache)
        assert "result 37" in output
        assert "arning" not in output
        return "cache_hits" in output

    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    script = project.write("compiling.py", COMPILING)
    assert [is_hit("first"), is_hit("second")] == [False, True]
    assert project.cli_json("ls") == project.cli_json("gc") == []
