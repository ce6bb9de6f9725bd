"""Leases where `flock` is local or missing, listings are late, and writes land after their timeout."""

import errno
import os
import subprocess
import sys
import time

import pytest

from marin_assets.artifacts.store import lease_token
from marin_assets.artifacts.store.lease import DiskLease, LeaseLost
from marin_assets_tests.support.project import wait_until


@pytest.fixture
def lease(tmp_path, monkeypatch):
    """Opens the same lease each time. None has a heartbeat."""
    monkeypatch.setenv("MARIN_LEASE_SECONDS", "3")
    monkeypatch.setattr(DiskLease, "_beat", lambda self: None)
    opened = []
    yield lambda: opened.append(DiskLease(str(tmp_path / ".locks" / "a.lock"))) or opened[-1]
    for each in opened:
        each.release()


def fail(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


def hold_and_die(path, statement="pass"):
    code = "import os, sys; from marin_assets.artifacts.store.lease import DiskLease; lease = DiskLease(sys.argv[1])"
    subprocess.run([sys.executable, "-c", f"{code}; lease.try_acquire(); {statement}; os._exit(0)", path], check=True)


@pytest.mark.parametrize("flock", [lambda *_: None, fail(errno.ENOSYS)], ids=["localflock", "noflock"])
def test_without_file_locks_a_lease_passes_on_only_when_it_has_expired(lease, monkeypatch, flock):
    monkeypatch.setattr("fcntl.flock", flock)
    first, second = lease(), lease()
    assert first.try_acquire() and not second.try_acquire()
    first.confirm()
    wait_until(second.try_acquire)
    with pytest.raises(LeaseLost):
        first.confirm()
    second.confirm()


def test_a_late_listing_cannot_take_a_lease_that_is_held(lease, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    earlier, first = DiskLease(lease().path), lease()
    assert earlier.try_acquire()
    earlier.release()
    for remembered in (lease_token.read_versioned(first.path), lease_token.Versioned()):
        assert first.is_lost() is False or first.try_acquire()
        with monkeypatch.context() as patch:
            patch.setattr(lease_token, "read_versioned", lambda path, seen=remembered: seen)
            assert not lease().try_acquire()
        first.confirm()


def test_a_holder_that_died_here_frees_its_lease_at_once_unless_it_had_workers_elsewhere(lease):
    hold_and_die(lease().path)
    successor = DiskLease(lease().path)
    assert successor.try_acquire()
    successor.release()
    hold_and_die(lease().path, "lease.cover_remote_workers()")
    assert not lease().try_acquire()


def test_another_machine_waits_until_it_sees_what_the_last_holder_wrote(lease, monkeypatch):
    first = DiskLease(lease().path)
    assert first.try_acquire()
    before = time.time()
    first.release()
    monkeypatch.setattr(lease_token, "_machine_marks", lambda lock: ["0", "1"])
    wait_until(lease().try_acquire)
    assert time.time() - before > 2.9


def test_a_heartbeat_that_lands_late_loses_nothing_even_if_the_store_is_then_down(lease, monkeypatch):
    held, swap, read, seen = lease(), lease_token.swap, lease_token.read_versioned, []
    assert held.try_acquire()
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(lease_token, "swap", lambda *arguments: (swap(*arguments), fail(errno.ETIMEDOUT)()))
        held.confirm()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(lease_token, "read_versioned", fail(errno.EIO))
        held.confirm()
    assert not held.is_lost()
    monkeypatch.setattr(lease_token, "read_versioned", lambda path: (seen.append(held.is_lost()), read(path))[1])
    held.confirm()
    assert seen == [False]
