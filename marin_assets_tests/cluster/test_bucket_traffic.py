"""What building costs on MinIO, counted in front of the server, and that uploads in place keep the store's rules."""

import contextlib
import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import psutil
import pytest
from s3fs import S3FileSystem

from marin_assets import (
    ResourceConfig,
    TokenizedCache,
    storage,
    tokenized,
)
from marin_assets.artifacts.store.record import content_mismatches
from marin_assets.cli.gc import gc
from marin_assets.errors import Interrupted
from marin_assets.orchestration.building.attempt import AttemptRun
from marin_assets.orchestration.building.events import Notice
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.steps.stored_types import STORED_TYPES
from marin_assets.storage import clients, uploads
from marin_assets.training.offline_runs import RunCopy
from marin_assets_tests.artifacts.conftest import command, quick_workers  # noqa: F401
from marin_assets_tests.cluster.rig import servers
from marin_assets_tests.cluster.rig.traffic import counting_proxy
from marin_assets_tests.support import large_files as large
from marin_assets_tests.support.large_files import SIZE, LargeFiles, content, large_files
from marin_assets_tests.support.project import VERSION, wait_until
from marin_assets_tests.support.text import jsonl, sentences

pytestmark = pytest.mark.cluster

RELEASES = Path(__file__).parents[1] / "releases"
WRITES = ("upload", "copy", "start", "complete", "abort", "delete")


@contextlib.contextmanager
def through(url, monkeypatch):
    """Clients in this process keep the address that they started with."""
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        S3FileSystem.clear_instance_cache()
        yield
    S3FileSystem.clear_instance_cache()


@pytest.fixture
def traffic(bucket, minio, monkeypatch):
    with counting_proxy(minio["AWS_ENDPOINT_URL"]) as (url, counted), through(url, monkeypatch):
        yield counted


@pytest.fixture
def hooks(quick_workers, monkeypatch):  # noqa: F811
    monkeypatch.setitem(STORED_TYPES, "LargeFiles", LargeFiles)
    monkeypatch.setattr(LargeFiles, "__module__", "marin_assets.steps")
    monkeypatch.setattr(large, "HOOKS", [])
    return large.HOOKS


def stop(job):
    raise Interrupted


def long_documents(count, seed):
    texts = sentences(2000, seed)
    return [" ".join(texts[(number * 7 + more * more) % 2000] for more in range(40)) for number in range(count)]


def uploads_in_progress(prefix):
    found = storage.filesystem(prefix).call_s3("list_multipart_uploads", Bucket="store").get("Uploads", [])
    return [each["Key"] for each in found if each["Key"].startswith(prefix.removeprefix("s3://store/"))]


def assert_sound(folder):
    """It holds what its record says and nothing else, and nothing large is left beside that."""
    record = folder.record()
    assert not content_mismatches(record.files, folder.path)
    assert folder.sizes().keys() == record.files.keys()
    assert storage.children(folder.private()) == ["attempts", "placed.json"]
    assert not uploads_in_progress(folder.path)


def assert_has_seed(folder, seed):
    assert_sound(folder)
    assert list(folder.record().files) == ["data.bin", "manifest.json", "state/1.bin"]
    for name in ("data.bin", "state/1.bin"):
        assert storage.read_bytes(storage.join(folder.path, name)) == content(seed, name)


def shares_of_payload(traffic, folder):
    """The bytes uploaded, and those downloaded or copied, over the artifact's size."""
    under, size = f"/{folder.name}/{folder.version}/", folder.record().size
    shares = traffic.bytes("upload", under=under) / size, traffic.bytes("download", "copy", under=under) / size
    print(f"{folder}: {size:,} bytes, {shares[0]:.2%} uploaded, {shares[1]:.2%} read back or copied")
    return shares


def test_a_sharded_cache_is_written_once_across_a_restart_and_a_commit_that_is_cut_short(
    project, traffic, small_tokenizer, monkeypatch
):
    project.write("train.jsonl", jsonl(training := long_documents(2000, 0)))
    project.write("valid.jsonl", jsonl([*long_documents(1100, 1), *training[:3]]))
    options = {"validation": "valid.jsonl", "resources": ResourceConfig.with_cpu(replicas=2)}
    folder = project.folder(handle := tokenized("tokenized/a", "train.jsonl", small_tokenizer, VERSION, **options))
    held, release = traffic.hold(
        lambda request: request.operation == "upload" and request.key.endswith("validation/00000-00000.tokens"),
        then_refuse=True,
    )

    def has_finished_train():
        log = storage.locate(folder.last_attempt().work, ".progress/train/00000.json")
        return log and storage.read_json(log)["finished"]

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(project.try_build, handle)
        wait_until(lambda: held.is_set() and has_finished_train())
        assert len(uploads_in_progress(folder.path)) == 1
        traffic.intercept = lambda request: request.key.endswith(f"{VERSION}/cache.json")
        for process in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "marin_assets.compute.worker" in " ".join(process.cmdline()):
                    process.kill()
        release.set()
        assert "refused" in run.result().failed[handle.name]
    traffic.intercept = lambda request: False
    assert project.plan(handle)[handle.name].action == "resume"
    project.build(handle)

    assert [attempt.status for attempt in folder.attempts()] == ["interrupted", "failed", "succeeded"]
    written, moved = shares_of_payload(traffic, folder)
    assert written < 1.05
    assert moved < 0.05
    tokens = [each for each in traffic.requests if each.key.endswith(".tokens") and each.bytes]
    sizes = [file["size"] for name, file in folder.record().files.items() if name.endswith(".tokens")]
    assert [each.bytes for each in tokens if each.operation != "download"] == sizes
    assert_sound(folder)
    assert "3 of 1,103 validation documents" in folder.record().checks["validation_held_out"]["message"]
    assert TokenizedCache.open(folder.path).text(1999) == training[1999]


def test_a_restart_copies_no_large_file(project, traffic, hooks):
    hooks += [stop, stop]
    folder = project.folder(handle := large_files(VERSION))
    for _ in range(2):
        project.error(handle)
    assert traffic.bytes("copy") < 100
    project.build(handle)
    assert traffic.bytes("upload") // SIZE == 3
    assert traffic.bytes("copy") // SIZE == 1  # The temporary file that stayed.
    assert_has_seed(folder, 0)


@pytest.mark.parametrize(
    ("name", "operation", "is_coordinator_killed"),
    [
        ("data.bin", "start", False),
        ("data.bin", "complete", True),
        ("another.bin", "complete", False),
    ],
)
def test_a_late_write_by_a_lost_worker_is_never_served(
    project, traffic, hooks, monkeypatch, name, operation, is_coordinator_killed
):
    """Its request is already on its way, and arrives after a later attempt has committed."""
    folder, outputs, releases, errors = project.folder(handle := large_files(VERSION)), [], [], []

    def write_late():
        try:
            storage.write_bytes(storage.join(outputs[0], name), content("late", name))
        except OSError as error:
            errors.append(error)

    def get_lost(job):
        held, release = traffic.hold(lambda request: request.operation == operation and request.key.endswith(name))
        releases.append(release)
        outputs.append(job.output)
        lost.start()
        assert held.wait(60)
        raise Interrupted

    lost = threading.Thread(target=write_late)
    hooks.append(get_lost)
    with monkeypatch.context() as patch:
        if is_coordinator_killed:
            patch.setattr(AttemptRun, "_record_failure", lambda *arguments: None)
        project.error(handle)
    project.build(handle)
    releases[0].set()
    lost.join()
    assert len(errors) == 1
    write_late()
    storage.remove(outputs[0])
    assert_has_seed(folder, 0)


def test_a_lost_worker_cannot_delete_what_a_later_attempt_took_over(project, traffic, hooks):
    outputs = []

    def clean_up_late(job):
        (link,) = storage.links.find_all(storage.join(job.output, "state/1.bin"))
        storage.links.remove([link.in_attempt(outputs[0].removesuffix("/work"))])  # It had listed its files before.

    hooks += [lambda job: outputs.append(job.output) or stop(job), clean_up_late]
    project.error(handle := large_files(VERSION))
    project.build(handle)
    assert_has_seed(project.folder(handle), 0)


def test_an_upload_that_something_else_replaced_is_not_committed(project, traffic, hooks):
    folder = project.folder(handle := large_files(VERSION))
    hooks.append(lambda job: storage.write_bytes(storage.join(folder.path, "data.bin"), content("other", "")))
    assert "changed after the step had written it: data.bin" in project.error(handle)
    project.build(handle)
    assert_has_seed(folder, 0)


def test_a_builder_that_is_cut_off_at_any_write_leaves_a_store_that_recovers(project, traffic, hooks, monkeypatch):
    """From a restart's first write to the last of its commit. With `STORE_TEST_SEEDS` it tries every one."""
    prefix = project.store.prefix
    for allowed in itertools.count(0, 1 if os.environ.get("STORE_TEST_SEEDS") else 19):
        monkeypatch.setenv("MARIN_PREFIX", f"{prefix}/{allowed}")
        folder, writes = project.folder(handle := large_files(VERSION)), itertools.count()
        hooks[:] = [stop]
        project.error(handle)
        traffic.intercept = lambda request, writes=writes, allowed=allowed: (
            request.operation in WRITES and "/large/2026.06.28/" in request.key and next(writes) >= allowed
        )
        project.try_build(handle)
        traffic.intercept = lambda request: False
        assert not (record := folder.record()) or not content_mismatches(record.files, folder.path)
        project.build(handle)
        assert not content_mismatches(folder.record().files, folder.path)
        assert list(folder.sizes()) == ["data.bin", "manifest.json", "state/1.bin"]
        assert traffic.bytes("upload", under=f"/{allowed}/large/{VERSION}/data.bin") == SIZE
        if next(writes) <= allowed:
            break
    assert allowed > 30


def test_an_edit_keeps_uploaded_work_and_an_undone_one_gets_its_result_back(project, traffic, hooks):
    folder = project.folder(large_files("dev"))
    project.build(large_files("dev", 1))
    hooks.append(stop)
    project.error(large_files("dev", 2))
    assert project.build(large_files("dev", 1)).built == []
    assert not content_mismatches(folder.record().files, folder.path)
    hooks.append(stop)
    project.error(large_files("dev", 3))
    traffic.requests.clear()
    project.build(large_files("dev", 2))
    assert traffic.bytes("upload") < SIZE
    assert_has_seed(folder, 2)


@pytest.fixture
def work(traffic, bucket):
    """The work folder of an attempt that may upload in place."""
    uploads.Grant([], None).give(attempt := storage.join(bucket, "a/dev/.marin/attempts/1"))
    return storage.join(attempt, "work")


@pytest.mark.parametrize("is_on_its_way", [False, True])
def test_a_paused_coordinator_keeps_no_file_of_a_later_recipe(work, traffic, is_on_its_way):
    storage.write_bytes(source := storage.join(work, "data.bin"), content(1, ""))
    kept, in_place = source.replace("/work/", "/kept/"), storage.links.find(source).target
    held, release = traffic.hold(lambda request: is_on_its_way and request.operation == "copy")
    with ThreadPoolExecutor(1) as pool:
        if is_on_its_way:
            copying = pool.submit(storage.copy_file, source, kept)
            assert held.wait(60)
        storage.write_bytes(in_place, content(2, ""))
        release.set()
        with pytest.raises(OSError):
            copying.result() if is_on_its_way else storage.copy_file(source, kept)
    assert not storage.exists(kept)


def test_a_file_that_changes_while_it_is_uploaded_gets_no_hash(work, traffic, tmp_path):
    (source := tmp_path / "data.bin").write_bytes(content(1, ""))
    os.utime(source, (0, 0))
    traffic.intercept = lambda request: request.operation == "start" and not source.write_bytes(content(2, ""))
    with pytest.raises(OSError, match="changed while it was being uploaded"):
        storage.copy_file(str(source), storage.join(work, "data.bin"))
    assert not storage.list_files(work)


def test_an_offline_wandb_run_outlasts_an_upload_that_is_cut_short(work, traffic, tmp_path):
    (log := tmp_path / "offline-run" / "run.wandb").parent.mkdir()
    log.write_bytes(content(1, ""))
    copy = RunCopy(str(log), work)
    copy._copy()
    log.write_bytes(content(1, "") * 2)
    traffic.intercept = lambda request: request.operation == "complete"
    copy.close()
    assert storage.read_bytes(storage.join(copy.path, log.name)) == content(1, "")


def test_gc_aborts_what_a_killed_worker_was_uploading(project, traffic, hooks, command, monkeypatch):  # noqa: F811
    def die_in_an_upload(job):
        traffic.intercept = lambda request: request.operation in ("complete", "abort")
        storage.write_bytes(storage.join(job.output, "another.bin"), content(0, ""))

    hooks.append(die_in_an_upload)
    with monkeypatch.context() as patch:
        patch.setattr(AttemptRun, "_record_failure", lambda *arguments: None)
        project.error(handle := large_files(VERSION))
    traffic.intercept = lambda request: False
    assert "abandoned uploads  262" in command(gc, "--attempts")
    assert len(uploads_in_progress(project.store.prefix)) == 1
    command(gc, "--attempts", "--delete")
    assert not uploads_in_progress(project.store.prefix)
    traffic.requests.clear()
    project.build(handle)
    assert traffic.bytes("upload") < SIZE
    assert_has_seed(project.folder(handle), 0)


def test_a_store_that_cannot_abort_uploads_gets_copies(project, traffic, hooks):
    traffic.intercept = lambda request: request.operation == "abort"
    run = project.build(handle := large_files(VERSION))
    assert any(isinstance(event, Notice) and "s3:AbortMultipartUpload" in event.text for event in run.events)
    assert [traffic.bytes(operation) // SIZE for operation in ("upload", "copy", "download")] == [3, 2, 0]
    assert_has_seed(project.folder(handle), 0)


def test_uploads_in_several_parts_survive_lost_answers(project, bucket, minio, hooks, monkeypatch):
    monkeypatch.setattr(uploads, "_PART_BYTES", 5 << 20)
    whole = b"".join(content(number, "") for number in range(44))
    hooks.append(lambda job: storage.write_bytes(storage.join(job.output, "parts.bin"), whole, is_temporary=True))
    call_s3, completed = clients.call_s3, []

    def complete_twice(path, operation, **arguments):
        if operation == "complete_multipart_upload" and "/.locks/" not in path:
            completed.append(call_s3(path, operation, **arguments))
        return call_s3(path, operation, **arguments)

    monkeypatch.setattr(uploads, "call_s3", complete_twice)
    project.build(handle := large_files(VERSION))
    assert sum(each["ETag"].endswith('-3"') for each in completed) == 2
    assert storage.read_bytes(storage.join(project.folder(handle).path, "parts.bin")) == whole
    assert_sound(project.folder(handle))


def test_on_cloud_storage_nothing_is_read_back_to_be_hashed(project, hooks, monkeypatch):
    hooks.append(stop)
    with servers.gcs_emulator(enforces_conditions=True) as variables:
        for name, value in {**variables, "MARIN_PREFIX": "gs://store/marin"}.items():
            monkeypatch.setenv(name, value)
        for protocol in ("gs", "gcs"):  # This process has read fsspec's variables already.
            monkeypatch.setitem(fsspec.config.conf, protocol, json.loads(variables["FSSPEC_GCS"]))
        with monkeypatch.context() as patch:
            patch.setattr(storage, "sha256", lambda path: pytest.fail(f"{path} was read"))
            project.error(handle := large_files(VERSION))
            project.build(handle)
        assert not content_mismatches((folder := project.folder(handle)).record().files, folder.path)


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("release", ["0.2-s3-copies", "0.2-s3-links"])
def test_an_unfinished_cache_of_either_layout_resumes(project, bucket, traffic, release):
    shutil.copytree(RELEASES / release, project.root, dirs_exist_ok=True)
    for name in storage.list_files(stored := str(project.root / "objects")):
        path, data = storage.join(bucket, name), Path(stored, name).read_bytes()
        if "/.marin/" in name:
            clients.request(path, "pipe_file", data)
        else:  # Its link goes by the ETag of a multipart upload.
            upload = {"UploadId": clients.call_s3(path, "create_multipart_upload")["UploadId"]}
            part = {
                "PartNumber": 1,
                "ETag": clients.call_s3(path, "upload_part", Body=data, PartNumber=1, **upload)["ETag"],
            }
            clients.call_s3(path, "complete_multipart_upload", MultipartUpload={"Parts": [part]}, **upload)
    traffic.requests.clear()
    (handle,) = load_experiments(["experiment.py"])
    project.build(handle)
    assert traffic.bytes("upload", under="train/00000-00000.tokens") == 0
    assert project.folder(handle).record().digest == (project.root / "digest.txt").read_text().strip()
    assert_sound(project.folder(handle))
