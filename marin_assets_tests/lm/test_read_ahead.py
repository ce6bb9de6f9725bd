import contextlib
import subprocess
import sys
import threading
import weakref

import jax
import numpy as np
import pytest

from marin_assets.errors import MarinError
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.lm.sharding import Runtime, make_mesh
from marin_assets.storage.daemon_pool import DaemonPool
from marin_assets.training import read_ahead
from marin_assets.training.objective import NextToken
from marin_assets.training.read_ahead import ReadAhead
from marin_assets_tests.support.project import wait_until

SEQ_LEN, ROW_BYTES, PATIENCE = 4, 64, 60


def loading(read, numbers, rows_of_step=lambda number: 2):
    def batches(number, rows):
        read(number)
        return np.full((len(rows), SEQ_LEN), number)

    runtime = Runtime(make_mesh(MeshShape(), jax.devices()[:1]), "cpu", "f32")
    return contextlib.closing(ReadAhead(NextToken(batches, SEQ_LEN), runtime, rows_of_step, numbers))


def test_each_step_gets_its_own_batch_and_nothing_past_the_last_is_read():
    asked = []
    with loading(asked.append, range(3, 80), lambda number: 2 if number < 50 else 4) as batches:
        found = [(int(batch[0, 0]), len(batch)) for batch in map(np.asarray, batches)]
    assert found == [(number, 2 if number < 50 else 4) for number in range(3, 80)]
    assert sorted(asked) == list(range(3, 80))


def test_several_batches_are_read_at_once():
    together = threading.Barrier(read_ahead.READERS, timeout=PATIENCE)
    with loading(lambda number: together.wait(), range(read_ahead.READERS)) as batches:
        assert len(list(batches)) == read_ahead.READERS


@pytest.mark.parametrize(("most_bytes", "depth"), [(1 << 30, 32), (11 * ROW_BYTES, 5), (1, 1)])
def test_the_depth_is_bounded_in_batches_and_bytes(monkeypatch, most_bytes, depth):
    monkeypatch.setattr(read_ahead, "MOST_BYTES", most_bytes)
    submitted, submit = [], read_ahead.DaemonPool.submit
    monkeypatch.setattr(read_ahead.DaemonPool, "submit", lambda *call: submitted.append(call) or submit(*call))
    with loading(lambda number: None, range(100)) as batches:
        assert len(submitted) == depth
        next(batches)
        assert len(submitted) == depth + 1


def test_an_error_waits_for_its_step():
    has_failed = threading.Event()

    def read(number):
        if number == 2:
            has_failed.set()
            raise MarinError("damaged")
        assert has_failed.wait(PATIENCE)

    with loading(read, range(5)) as batches:
        assert [int(np.asarray(next(batches))[0, 0]) for _ in range(2)] == [0, 1]
        with pytest.raises(MarinError, match="damaged"):
            next(batches)


def test_closing_waits_for_no_read_and_drops_the_queued_ones():
    asked, release, before = [], threading.Event(), set(threading.enumerate())
    with loading(lambda number: (asked.append(number), release.wait(PATIENCE)), range(100)):
        readers = [thread for thread in set(threading.enumerate()) - before if thread.name == "daemon-pool"]
    assert any(reader.is_alive() for reader in readers) or not asked
    release.set()
    for reader in readers:
        reader.join(PATIENCE)
    assert len(asked) <= read_ahead.READERS and not any(reader.is_alive() for reader in readers)


def test_a_process_ends_while_a_read_hangs():
    program = "import threading, marin_assets.storage.daemon_pool as d; d.DaemonPool(1).submit(threading.Event().wait)"
    assert subprocess.run([sys.executable, "-c", program], timeout=PATIENCE, check=False).returncode == 0


def test_a_reader_does_not_hold_on_to_a_batch_that_was_taken():
    with contextlib.closing(DaemonPool(1)) as pool:
        batch = weakref.ref(pool.submit(np.zeros, 3).result())
        wait_until(lambda: batch() is None)
