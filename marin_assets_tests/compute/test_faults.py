"""The watchdog's deadlines, which failures are restarted, and how often."""

import signal
import types

import pytest

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Recipe
from marin_assets.compute.faults import fatal_message, fault_of, fault_of_exit
from marin_assets.compute.job_request import DeviceFault
from marin_assets.compute.protocol import WorkerResult
from marin_assets.compute.watchdog import Watchdog, hang_seconds
from marin_assets.errors import MarinError
from marin_assets.orchestration.building.restarts import Restarts
from marin_assets.orchestration.building.workers import _most_telling
from marin_assets.training.activities import Activity

JaxRuntimeError = type("JaxRuntimeError", (RuntimeError,), {})
STEP, SAVE = Activity.STEP, Activity.SAVE


def watch(*activities, seconds=10, sleep=0):
    """Each is an activity and its seconds. Returns the watchdog's verdict."""
    clock = types.SimpleNamespace(now=0)
    watchdog = Watchdog(seconds, lambda: clock.now)
    for step, (activity, duration) in enumerate(activities, 1):
        watchdog.note(activity, step)
        clock.now += sleep
        for _ in range(duration):
            clock.now += 1
            if watchdog.has_expired():
                return watchdog.verdict.removesuffix(" seconds (see MARIN_HANG_SECONDS)")
    return None


@pytest.mark.parametrize(
    ("activities", "verdict"),
    [
        ([(STEP, 1), (STEP, 11)], "step 2 hung for 10"),
        ([(STEP, 30), (STEP, 20), (STEP, 999)], "step 3 hung for 300"),
        ([(STEP, 30), *[(STEP, 1)] * 100, (STEP, 11)], "step 102 hung for 10"),
        ([(STEP, 1), (Activity.COMPILATION, 700), (STEP, 700), (Activity.VALIDATION, 700), (SAVE, 700)], None),
        ([(Activity.COMPILATION, 999)], "the compilation at step 1 hung for 720"),
        ([(SAVE, 1), (STEP, 1), (SAVE, 999)], "the save at step 3 hung for 120"),
        ([(SAVE, 1), (STEP, 1), (SAVE, 1), (STEP, 100)], None),
        ([(Activity.SAMPLING, 50), (STEP, 1), (Activity.SAMPLING, 999)], "the sampling at step 3 hung for 500"),
        ([(Activity.SAMPLING, 1), (STEP, 1), (SAVE, 1), (Activity.SAMPLING, 100)], None),
        ([(STEP, 1), (Activity.DONE, 999)], None),
    ],
)
def test_a_deadline_follows_what_the_same_activity_took_before(activities, verdict):
    assert watch(*activities) == verdict


def test_neither_a_sleep_nor_a_watchdog_that_is_off_ends_a_run():
    assert watch((STEP, 1), (STEP, 5), (STEP, 5), sleep=30_000) is None
    assert watch((STEP, 1), (STEP, 999), seconds=0) is None


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("MARIN_HANG_SECONDS", "5m")
    with pytest.raises(MarinError, match="MARIN_HANG_SECONDS must be a whole number of seconds, or 0"):
        hang_seconds()


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (JaxRuntimeError("INTERNAL: CUDA error: CUDA_ERROR_ECC_UNCORRECTABLE"), "device"),
        (JaxRuntimeError("INTERNAL: Core halted unexpectedly"), "device"),
        (JaxRuntimeError("INTERNAL: Core halted unexpectedly: no compiler metadata was provided"), "device"),
        (JaxRuntimeError("UNAVAILABLE: Socket closed"), "device"),
        (JaxRuntimeError("INTERNAL: NCCL operation ncclGroupEnd() failed: remote process exited"), "peer"),
        (ValueError("UNKNOWN: Gloo all-reduce failed: Connection reset by peer"), "peer"),
        (JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory on TPU"), None),
        (JaxRuntimeError("INTERNAL: Failed to launch: CUDA_ERROR_OUT_OF_MEMORY"), None),
        (JaxRuntimeError("INTERNAL: Mosaic failed to compile TPU kernel"), None),
        (JaxRuntimeError("INTERNAL: CpuCallback error calling callback: Traceback: no TPU"), None),
        (JaxRuntimeError("INVALID_ARGUMENT: wrong shape for NCCL"), None),
        (ValueError("UNAVAILABLE: my reward's server"), None),
        (ValueError("UNKNOWN word: barrier"), None),
        (RuntimeError("NCCL"), None),
        (MarinError("training diverged"), None),
    ],
)
def test_only_the_runtimes_own_failures_are_faults(error, fault):
    assert fault_of(error) == fault


def test_a_worker_that_left_no_result_is_a_fault_if_the_runtime_ended_it():
    words = fatal_message("F0102 03:04:05.678901   42 client.h:80] Terminating: the JAX distributed service failed")
    assert fault_of_exit(1, words, is_fatal=True) == "peer"
    assert fault_of_exit(-signal.SIGSEGV, "", is_fatal=False) == "device"
    assert fault_of_exit(-signal.SIGBUS, "warning: going on without the compilation cache", is_fatal=False) == "device"
    assert fault_of_exit(-signal.SIGABRT, "what():  std::bad_alloc", is_fatal=False) is None
    assert fault_of_exit(1, "", is_fatal=False) is fault_of_exit(-signal.SIGKILL, "", is_fatal=False) is None


def test_the_cause_is_reported_and_not_what_it_did_to_the_other_ranks():
    own, device, peer = (
        WorkerResult(status="failed", error=str(each), fault=each) for each in (None, "device", "peer")
    )
    assert _most_telling([peer, device, own], {}) is own
    assert _most_telling([peer], {3: own}) is own
    assert _most_telling([peer], {-signal.SIGABRT: device}) is device
    assert _most_telling([peer], {-signal.SIGKILL: own}) is peer


def test_only_a_newer_saved_state_renews_the_restarts_after_faults(tmp_path):
    attempt, fault = types.SimpleNamespace(work=str(tmp_path), log="the/log"), DeviceFault("an ECC error.")
    restarts = Restarts(100, Recipe())
    for step in (5, 10):
        (tmp_path / "state" / str(step)).mkdir(parents=True)
        (tmp_path / "state" / str(step) / "file").touch()
        causes = [restarts.take(fault, attempt) for _ in range(3)]
        assert causes == [f"an ECC error. (restart {number} of at most 3)" for number in (1, 2, 3)]
    with pytest.raises(MarinError, match=r"an ECC error.\n.* 3 restarts in a row saved no progress.*\nLog: the/log"):
        restarts.take(fault, attempt)
    with pytest.raises(MarinError, match="max_restarts=0 is used up"):
        Restarts(0, Recipe()).take(fault, attempt)


def test_a_state_that_not_every_host_has_written_is_no_progress(tmp_path):
    attempt, restarts = types.SimpleNamespace(work=str(tmp_path), log=""), Restarts(100, Recipe())

    def restart_after(name):
        storage.write_json(f"{tmp_path}/state/step-5/{name}", {"processes": 2})
        return restarts.take(DeviceFault("a hang"), attempt).removeprefix("a hang (restart ")[0]

    assert list(map(restart_after, ["0-0.bin", "0.json", "1.json"])) == ["1", "2", "1"]
