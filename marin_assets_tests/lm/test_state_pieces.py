"""Who writes which part of a state, and how much of it a process holds at once."""

import collections
import threading
import tracemalloc
import types
from concurrent.futures import Future
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets import storage
from marin_assets.training import bucket_states, saved_states, state_pieces
from marin_assets.training.bucket_states import BucketStates
from marin_assets_tests.lm.test_saved_states import attempt

PART = 1 << 16


class Device(NamedTuple):
    id: int
    process_index: int


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(bucket_states, "_PART_BYTES", PART)
    monkeypatch.setattr(bucket_states, "_UPLOADS", 2)
    monkeypatch.setattr(bucket_states, "_BLOCK_PARTS", 4)
    monkeypatch.setattr(bucket_states, "HOST_BYTES", 8 * PART)


def test_32_replicas_write_equal_shares_and_every_element_once():
    def split_within_hosts(*shape):
        width = shape[-1] // 8
        columns = [slice(chip * width, (chip + 1) * width) for chip in range(8)]
        indices = {Device(n, n // 8): (*[slice(None)] * (len(shape) - 1), columns[n % 8]) for n in range(256)}
        sharding = types.SimpleNamespace(devices_indices_map=lambda shape: indices)
        return types.SimpleNamespace(shape=shape, dtype=np.dtype("float32"), sharding=sharding)

    arrays = {"up": split_within_hosts(3, 4096, 14336), "head": split_within_hosts(5001, 4096)}
    pieces, loads = list(state_pieces.share_out(arrays, 1 << 26)), collections.Counter()
    written = np.zeros(arrays["head"].shape, np.uint8)
    for piece in pieces:
        loads[piece.device.process_index] += piece.nbytes
        assert piece.box[-1][0] * 8 // arrays[piece.name].shape[-1] == piece.device.id % 8
        if piece.name == "head":
            written[tuple(slice(*axis) for axis in piece.box)] += 1
    assert (written == 1).all()
    assert loads.total() == 4 * (3 * 4096 * 14336 + 5001 * 4096)
    assert len(loads) == 32
    assert max(loads.values()) < 1.1 * min(loads.values())


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("is_cpu", [True, False])
def test_a_shard_of_many_times_the_budget_is_saved_and_restored_within_it(tmp_path, monkeypatch, is_cpu):
    monkeypatch.setattr(state_pieces, "_shares_host_memory", lambda device: is_cpu)
    large = np.arange(2 * 1024 * 1024, dtype=np.float32).reshape(2, 1024, 1024)
    arrays = jax.device_put({"large": large, "step": np.int32(7), "narrow": np.ones((3, 5), jnp.bfloat16)})
    states, peaks = BucketStates(str(tmp_path)), []
    for step in (1, 2):  # The first compiles.
        tracemalloc.start() if step == 2 else None
        states.start_save(step, arrays)({})
        restored = states.restore(step, arrays)
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert PART < peaks[1] < 2 * bucket_states.HOST_BYTES < large.nbytes / 4  # The rest is the list of pieces.
    for name, array in arrays.items():
        np.testing.assert_array_equal(restored[name], array, strict=True)


@pytest.mark.usefixtures("small_parts")
def test_training_waits_for_uploads_only_once_the_budget_is_full(tmp_path, monkeypatch):
    may_upload, copied, waits = threading.Event(), [], []
    write, fetch, result = storage.write_bytes, bucket_states.fetch, Future.result
    monkeypatch.setattr(storage, "write_bytes", lambda *call, **more: may_upload.wait(60) and write(*call, **more))
    monkeypatch.setattr(bucket_states, "fetch", lambda array, piece: copied.append(piece) or fetch(array, piece))
    monkeypatch.setattr(Future, "result", lambda self: waits.append(len(copied)) or may_upload.set() or result(self))
    states = BucketStates(str(tmp_path))
    finish = states.start_save(1, {"a": jax.device_put(np.ones((5, PART), np.uint8))})
    assert (waits, storage.list_files(str(tmp_path))) == ([], {})
    finish({})
    for each in (may_upload, copied, waits):
        each.clear()
    finish = states.start_save(2, {"a": jax.device_put(np.ones((8, PART), np.uint8))})
    assert (waits, states.is_whole(2)) == ([5, 6, 7], False)
    finish({})
    assert states.is_whole(1) and states.is_whole(2)


@pytest.mark.usefixtures("small_parts")
def test_a_released_state_with_one_huge_piece_is_read_in_ranges(tmp_path, monkeypatch):
    values, states = np.arange(2 * 1024 * 1024, dtype=np.float32).reshape(2, 1024, 1024), BucketStates(str(tmp_path))
    piece = {"name": "a", "box": [[0, 2], [0, 1024], [0, 1024]], "dtype": "float32", "file": "0-0.bin"}
    storage.write_bytes(states.path(1, "0-0.bin"), b"head" + values.tobytes())
    listing = {"format": 1, "processes": 1, "pieces": [piece | {"bytes": [4, 4 + values.nbytes]}]}
    storage.write_json(states.path(1, "0.json"), listing)
    sizes, read = [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda *arguments: sizes.append(len(got := read(*arguments))) or got)
    np.testing.assert_array_equal(states.restore(1, {"a": jax.device_put(values)})["a"], values)
    assert max(sizes) == PART


def test_an_optimizers_random_key_is_saved_too(tmp_path):
    states, arrays = BucketStates(str(tmp_path)), {"key": jax.random.key(7, impl="rbg")}
    states.start_save(1, arrays)({})
    assert states.restore(1, arrays)["key"] == arrays["key"]


def test_on_a_disk_a_state_over_the_budget_is_saved_in_pieces_unless_the_run_began_with_orbax(tmp_path, monkeypatch):
    attempt(str(tmp_path / "begun"), stop_at=1)
    monkeypatch.setattr(saved_states, "HOST_BYTES", 100)
    assert attempt(str(tmp_path / "begun")).steps[0] == 2
    attempt(str(tmp_path / "new"))
    assert [storage.children(str(tmp_path / name / "state")) for name in ("begun", "new")] == [["8"], ["step-8"]]


ON_FOUR_DEVICES = """
    import jax, numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    from marin_assets.training import bucket_states

    jax.config.update("jax_num_cpu_devices", 4)
    bucket_states._PART_BYTES, states = 256, bucket_states.BucketStates("state")
    mesh, values = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), np.arange(2304).reshape(3, 12, 64).astype("f")
    states.start_save(1, {"x": jax.device_put(values, NamedSharding(mesh, P(None, None, "b")))})({})
    for spec in (P(), P(None, "a"), P(None, "b", "a")):
        like = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=NamedSharding(mesh, spec))
        shards = states.restore(1, {"x": like})["x"].addressable_shards
        print("right", sum(np.array_equal(shard.data, values[shard.index]) for shard in shards))
"""


def test_a_replicated_state_is_restored_on_every_device_of_any_layout(project):
    assert project.command("python", project.write("restore.py", ON_FOUR_DEVICES)).count("right 4") == 3
