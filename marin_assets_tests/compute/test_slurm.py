"""What is asked of Slurm and what its answers mean, for the cases that the test cluster cannot bring about."""

import os
import time
import types

import pytest

from marin_assets import ResourceConfig
from marin_assets.artifacts.graph.recipe import Recipe
from marin_assets.compute.config_file import read_config
from marin_assets.compute.job_request import OutOfTime, WorkerKilled, WorkerLost
from marin_assets.compute.mailbox import DiskMailbox, Message
from marin_assets.compute.shared_disk import is_visible, take_snapshot
from marin_assets.compute.slurm import commands, sizing
from marin_assets.compute.slurm.backend import Slurm
from marin_assets.compute.slurm.commands import SlurmJob
from marin_assets.compute.slurm.diagnosis import JobWatch
from marin_assets.errors import MarinError
from marin_assets.orchestration.building.restarts import Restarts
from marin_assets.orchestration.deployment.slurm_runs import RunFolder, SlurmRuns

SINFO = """cpu*|2-00:00:00|64|256000|(null)
gpu|4:00:00|96|1000000|gpu:h100:8(S:0-1),shard:h100:16
gpu|4:00:00|32|200000|gpu:rtx4090:2,gpu:a100_80gb:2
plain|infinite|16|64000|gpu:4
"""
H100 = ResourceConfig.with_gpu("H100", 4)


def cluster(tmp_path, keys):
    (tmp_path / "file").write_text(f"clusters:\n  lab:\n    backend: slurm\n    {keys}")
    return read_config(str(tmp_path / "file")).clusters["lab"]


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("1:30", 2), ("12:00:00", 720), ("2-0", 2880), ("1-01:30", 1530), ("010", 10)]
)
def test_a_time_limit_means_what_it_does_to_slurm_and_not_to_yaml(tmp_path, text, minutes):
    assert cluster(tmp_path, f"time_limit: {text}").time_limit == minutes


@pytest.mark.parametrize(
    "text", ["[--qos=high, --exclusive]", "--qos=high --exclusive", "{qos: high, exclusive: true}"]
)
def test_options_are_a_list_a_line_or_a_section(tmp_path, text):
    assert cluster(tmp_path, f"options: {text}").options == ("--qos=high", "--exclusive")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("time_limit: 4h", "time_limit must be minutes"),
        ("options: [--time=5]", "set `time_limit` instead"),
        ("options: [--requeue]", "must not have --requeue"),
        ("options: [-N2]", "a long option of sbatch"),
        ("image: x", "`image` is not a key here"),
    ],
)
def test_a_wrong_key_is_named(tmp_path, keys, message):
    with pytest.raises(MarinError, match=message):
        cluster(tmp_path, keys)


@pytest.mark.parametrize(
    ("partition", "resources", "given", "expected"),
    [
        (None, ResourceConfig(), "--gres=gpu:8 --qos=gpu", "--qos=gpu --cpus-per-task=1 --mem=4096M"),
        (None, ResourceConfig(cpu=0.5, ram="1g"), "--mem-per-cpu=2G", "--cpus-per-task=1 --mem=1024M"),
        ("cpu,gpu", H100, "", "--gpus-per-node=h100:4 --cpus-per-task=36 --mem=375000M"),
        ("gpu", H100, "--gres=gpu:x:4 --cpus-per-gpu=2 --mem=0", "--gres=gpu:x:4 --cpus-per-gpu=2 --mem=0"),
        ("gpu", ResourceConfig.with_gpu("RTX4090"), "--mem=0", "--mem=0 --gpus-per-node=rtx4090:1 --cpus-per-task=6"),
        ("plain", H100, "", "--gpus-per-node=4 --cpus-per-task=12 --mem=48000M"),
    ],
)
def test_resources_become_options(monkeypatch, partition, resources, given, expected):
    monkeypatch.setattr(sizing, "run_command", lambda *_: SINFO)
    assert " ".join(sizing.size_options(resources, given.split(), sizing.node_kinds(partition))) == expected


@pytest.mark.parametrize(
    ("job", "output", "kind", "message"),
    [
        ({"state": "NODE_FAIL"}, "", WorkerLost, "lost a node"),
        ({"state": "BOOT_FAIL"}, "", WorkerLost, "did not boot"),
        ({"state": "TIMEOUT"}, "", OutOfTime, "time limit"),
        ({"state": "OUT_OF_MEMORY"}, "", MarinError, "Ask for more with ram="),
        ({"state": "DEADLINE"}, "", MarinError, "--deadline"),
        ({"state": "FAILED", "wait_status": 137 << 8}, "", WorkerKilled, "was killed"),
        ({"state": "FAILED", "wait_status": 9}, "slurmstepd: error: Detected 1 oom_kill event", MarinError, "memory"),
        ({"state": "FAILED", "wait_status": 76 << 8}, "", WorkerLost, "lost touch"),
        ({"state": "FAILED", "wait_status": 127 << 8}, "python: not found", MarinError, "127.*\n.*not found"),
        ({"state": "PENDING", "reason": "QOSMaxWallDurationPerJobLimit"}, "", MarinError, "can never start"),
        ({"state": "PENDING", "reason": "QOSMaxJobsPerUserLimit"}, "", None, ""),
        ({"state": "PENDING", "reason": "PartitionTimeLimit", "partition": "short"}, "", MarinError, "never start"),
        ({"state": "PENDING", "reason": "PartitionTimeLimit", "partition": "long,short"}, "", None, ""),
        ({"state": "PENDING", "reason": "InvalidAccount", "account": "closed"}, "", MarinError, "never start"),
        ({"state": "PENDING", "reason": "InvalidAccount"}, "", None, ""),
        ({"state": "COMPLETING"}, "", None, ""),
    ],
)
def test_only_what_a_new_job_could_mend_is_restarted(tmp_path, job, output, kind, message):
    (tmp_path / "name-7.out").write_text(output)
    queue = types.SimpleNamespace(jobs=lambda since: {("7", 0): SlurmJob(id="7", tags={}, **job)})
    watch = JobWatch(queue, None, str(tmp_path / "name"))
    watch.add("7", range(1), is_array=False)
    errors = list(watch.probe([0]).values())
    assert list(map(type, errors)) == [kind] * bool(kind)
    for error in errors:
        with pytest.raises(MarinError, match=message):
            raise error


@pytest.mark.parametrize("status", ["19200", "75:0"])
def test_an_exit_status_is_read_in_both_of_slurms_forms(monkeypatch, status):
    monkeypatch.setattr(commands, "run_command", lambda *_: f"7|N/A|FAILED|{status}|a|(null)|None|main|(null)|\n")
    (job,) = commands.own_jobs()
    assert (job.wait_status, job.partition, job.account) == (75 << 8, "main", "")


def test_the_accounting_database_names_who_cancelled(monkeypatch):
    monkeypatch.setattr(commands, "run_command", lambda *_: "CANCELLED by 1000|0:15\n")
    assert commands.recorded_job("7") == SlurmJob(id="7", state="CANCELLED", wait_status=15, tags={})


def test_a_step_gets_a_new_job_only_while_it_makes_progress(tmp_path):
    attempt, restarts, loss = (
        types.SimpleNamespace(work=str(tmp_path)),
        Restarts(100, Recipe()),
        OutOfTime("time is up"),
    )
    for number in range(3):
        (tmp_path / "state").write_text("x" * number)
        assert restarts.take(loss, attempt) == f"time is up (restart {number + 1} of at most 100)"
    restarts.take(loss, attempt)
    with pytest.raises(MarinError, match="twice in a row without progress"):
        restarts.take(loss, attempt)
    with pytest.raises(MarinError, match="cannot resume"):
        Restarts(100, types.SimpleNamespace(resumable=False)).take(loss, attempt)


def test_a_message_that_is_half_there_waits_for_its_other_half(tmp_path):
    (tmp_path / "messages").mkdir()
    (path := tmp_path / "messages" / "0").touch()
    mailbox, message = DiskMailbox(str(tmp_path)), Message(rank=0, boot="a", number=1, lines=["é\n"])
    mailbox._offsets = [0]
    mailbox.post(message)
    whole = path.read_bytes()
    for part in (whole[:20], whole[:20] + bytes(10) + whole[30:]):
        path.write_bytes(part)
        assert mailbox.collect() == []
    path.write_bytes(whole)
    assert [mailbox.collect(), mailbox.collect()] == [[message], []]


def test_a_view_is_current_unless_it_lacks_something_that_the_other_side_saw(tmp_path):
    (tmp_path / "a").write_text("a")
    snapshot, path = take_snapshot([str(tmp_path)]), str(tmp_path / "a")
    changed, size = snapshot[path]
    assert is_visible(snapshot) and is_visible(snapshot | {path: [changed - 1, 0]})
    for later in ({path: [changed + 1, size]}, {path: [changed, size + 1]}, {f"{path}.new": [changed, 0]}):
        assert not is_visible(snapshot | later)
    os.remove(path)
    assert is_visible(snapshot | {str(tmp_path): [0, 0]})


def test_a_new_holder_cancels_the_jobs_of_earlier_ones_and_no_others(tmp_path, monkeypatch):
    def job(name, lease, holder):
        tags = {"managed-by": "marin-assets", "lease": lease, "holder": holder}
        return SlurmJob(id="7", state="SUSPENDED", name=name, tags=tags)

    jobs, events = [job("left", "a", "dead"), job("own", "a", "me"), job("other", "b", "someone")], []
    monkeypatch.setattr(commands, "own_jobs", lambda name="": [] if name else jobs)
    monkeypatch.setattr(commands, "cancel", events.append)
    lease = types.SimpleNamespace(path="a", holder="me", confirm=lambda: events.append("confirmed"))
    launch = types.SimpleNamespace(request=types.SimpleNamespace(lease=lease, notify=print))
    Slurm(cluster(tmp_path, ""))._cancel_predecessors(launch)
    assert events == ["confirmed", "left"]


def test_the_last_rank_may_take_any_time_longer_than_the_first(tmp_path):
    assert "--wait=0" in Slurm(cluster(tmp_path, ""))._script(types.SimpleNamespace(arguments=[]), False).split()


def submitted_runs(tmp_path, keys=""):
    store = types.SimpleNamespace(cache=str(tmp_path), user="me")
    return SlurmRuns(store, types.SimpleNamespace(cluster=cluster(tmp_path, keys)))


def test_a_coordinator_that_would_be_pending_for_ever_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "run_command", lambda *_: SINFO)
    with pytest.raises(MarinError, match="coordinator's `time_limit` is over its partition's, which is 2880 minutes"):
        submitted_runs(tmp_path, "coordinator: {time_limit: 3-0}")._sizing()


def test_a_run_that_succeeds_while_the_queue_is_read_has_not_failed(tmp_path, monkeypatch):
    (tmp_path / "log").touch()
    folder = RunFolder(str(tmp_path))
    for name in ("status.json", "stop"):
        (tmp_path / name).touch()
    monkeypatch.setattr(commands, "own_jobs", lambda: folder.set_status(status="success", log_bytes=0) or [])
    assert submitted_runs(tmp_path)._status(folder) == "success"


def test_a_submitted_run_has_not_ended_before_all_of_its_log_is_seen(tmp_path):
    folder = RunFolder(str(tmp_path))
    (tmp_path / "status.json").touch()
    (tmp_path / "log").write_text("half")
    folder.set_status(status="success", ended=time.time(), log_bytes=5)
    assert folder.outcome() is None
    (tmp_path / "log").write_text("whole")
    assert folder.outcome() == "success"
