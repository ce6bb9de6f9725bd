"""The rules of the machine's queue, without any worker."""

import contextlib
import fcntl
import json
import os
import stat
import tempfile

import pytest

from marin_assets import ResourceConfig, adopt, evaluate, tokenized
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.placement import Compute
from marin_assets_tests.support.steps import write

cpu, gpu, tpu = ResourceConfig.with_cpu, ResourceConfig.with_gpu, ResourceConfig.with_tpu
TWO, FOUR = ["nvidia0", "nvidia1"], ["nvidia0", "nvidia1", "nvidia2", "nvidia3"]
CLAIM = {"step": "x", "process": 1, "cores": 2, "memory": 1 << 40, "accelerators": [], "is_waiting": False}


def plain(resources, name="a"):
    return write(name=name, version="dev", resources=resources)


def greedy(resources, name="a"):
    return evaluate(name, "some/model", ["piqa"], "dev", resources=resources)


def sharded(resources):
    return tokenized("a", "a.txt", "./tokenizer", "dev", resources=resources)


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def join(machine, warnings):
    with contextlib.ExitStack() as stack:

        def join(name, resources, kind=plain):
            reservation = Compute().reservation(kind(resources, name), warnings.append)
            stack.callback(reservation.release)
            reservation.try_acquire()
            return reservation

        yield join


@pytest.mark.parametrize(
    ("devices", "kind", "resources", "demand", "accelerators"),
    [
        ([], plain, cpu(), (1, 0, 0, 0), 1),
        ([], plain, cpu(cpu=100, ram="1t"), (2, 8 << 30, 0, 0), 1),
        (TWO, greedy, cpu(), (2, 0, 0, 0), 2),
        (TWO, greedy, gpu(), (1, 0, 1, 0), 2),
        (TWO, greedy, gpu(cpu=2), (2, 0, 1, 0), 2),
        (TWO, greedy, gpu(count=8), (2, 0, 2, 0), 2),
        (FOUR, greedy, gpu(count=3), (1.5, 0, 3, 0), 4),
        (FOUR, sharded, gpu(count=2, replicas=5), (2, 0, 4, 0), 4),
        (["dxg"], greedy, gpu(), (2, 0, 1, 0), 1),
        (["accel0", "accel1"], greedy, tpu("v6e-4"), (2, 0, 1, 0), 1),
    ],
)
def test_what_a_step_demands(machine, devices, kind, resources, demand, accelerators):
    machine(*devices)
    assert Compute().demand(kind(resources)) == demand
    assert Compute().limits()[:3] == (2, 8 << 30, accelerators)


@pytest.mark.parametrize("count", [3, 7, 9, 11])
def test_as_many_greedy_steps_fit_as_there_are_gpus(machine, count):
    machine(*(f"nvidia{index}" for index in range(count)))
    assert 1.98 < sum([Compute().demand(greedy(gpu()))[0]] * count) <= 2


@pytest.mark.parametrize(("devices", "count", "workers"), [(FOUR, 1, 4), (FOUR, 2, 2), (FOUR, 8, 1), (["dxg"], 1, 1)])
def test_no_more_shards_start_than_there_are_gpus_for(machine, devices, count, workers):
    machine(*devices)
    assert Compute().workers(sharded(gpu(count=count, replicas=9))) == workers


def test_light_and_remote_steps_reserve_nothing(machine):
    assert Compute().reservation(adopt("a", "a.txt", "dev"), print) is None
    remote = Compute(Cluster(name="main", backend="kubernetes", image="image", context="context", namespace="marin"))
    assert (remote.reservation(plain(cpu()), print), remote.demand(plain(cpu()))) == (None, (0, 0, 0, 1))


def test_a_step_that_wants_all_cores_is_not_overtaken(join, reservations):
    first, big, late = join("first", cpu()), join("big", cpu(cpu=2)), join("late", cpu())
    here = f"(process {os.getpid()})"
    assert late.obstacle == f"waiting for cores, in use by first {here}, in line behind big {here}"
    first.release()
    assert [late.try_acquire(), big.try_acquire(), late.try_acquire()] == [False, True, False]
    big.release()
    assert late.try_acquire()
    late.release()
    assert os.listdir(reservations) == []


def test_a_step_goes_ahead_if_it_delays_nobody(join):
    join("first", cpu(cpu=0.5, ram="5g"))
    assert join("second", cpu(cpu=0.5, ram="5g")).obstacle.startswith("waiting for memory, in use by first")
    assert join("third", cpu()).try_acquire()


@pytest.mark.parametrize(("affinity", "fits"), [([2, 3], True), ([1, 2], False)])
def test_cores_count_only_where_affinities_overlap(join, monkeypatch, affinity, fits):
    monkeypatch.setattr("marin_assets.compute.placement.own_affinity", lambda: [0, 1])
    join("first", cpu(cpu=2))
    monkeypatch.setattr("marin_assets.compute.placement.own_affinity", lambda: affinity)
    assert join("second", cpu(cpu=2)).try_acquire() == fits


def test_gpus_are_given_out_one_by_one_and_in_turn(join, machine):
    machine(*FOUR)
    one, two, three, late = (join(f"s{n}", gpu(count=count, cpu=0.1)) for n, count in enumerate([1, 2, 2, 1]))
    assert [each.accelerators for each in (one, two, three, late)] == [("0",), ("1", "2"), (), ()]
    one.release()
    assert [late.try_acquire(), three.try_acquire(), three.accelerators] == [False, True, ("0", "3")]
    two.release()
    assert (late.try_acquire(), late.accelerators) == (True, ("1",))


@pytest.mark.parametrize(
    ("first", "second", "given"),
    [
        ("0", "1", ("1",)),
        ("1", "1, 0", ("0",)),
        ("1", "1,-1,0", ()),
        ("1", "1,7", ()),
        ("GPU-aa11", "GPU-aa,GPU-bb", ("GPU-bb",)),
        ("GPU-aa11", "0,1", ()),
    ],
)
def test_only_the_gpus_that_the_user_lists_are_given_out(join, machine, monkeypatch, first, second, given):
    machine(*TWO)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)
    assert join("first", gpu(), greedy).accelerators == (first,)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", second)
    assert join("second", gpu(), greedy).accelerators == given


@pytest.mark.parametrize(("device", "resources"), [("dxg", gpu()), ("accel0", tpu("v6e-4"))])
def test_what_cannot_be_counted_goes_to_one_step_at_a_time(join, machine, device, resources):
    machine(device)
    assert join("first", resources).try_acquire()
    assert join("second", resources).obstacle.startswith("waiting for accelerators, in use by first")


@pytest.mark.parametrize(
    ("content", "counts"),
    [
        ({}, True),
        ({"of_a_later_release": 1}, True),
        *((damage, False) for damage in (b"", b"\xff\n", b"[]\n", b"{}\n", b'{"step":', b"[" * 9999 + b"\n")),
        *(({"cores": value}, False) for value in ("2", None, float("nan"), 10**400)),
        *((damage, False) for damage in ({"step": "\x1b[2J"}, {"affinity": [[]]}, {"accelerators": 1})),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_only_a_sound_file_holds_up_a_step(join, reservations, content, counts):
    reservations.mkdir()
    if isinstance(content, dict):
        content = json.dumps(CLAIM | {"affinity": list(range(4096))} | content).encode() + b"\n"
    with (reservations / f"{'0' * 32}.claim").open("wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(content)
        assert join("a", cpu()).try_acquire() != counts


def test_foreign_files_and_a_lock_that_is_never_released_stop_nothing(join, reservations, warnings, monkeypatch):
    monkeypatch.setattr("marin_assets.compute.reservations._FOLDER_LOCK_SECONDS", 0.01)
    (reservations / f"{'0' * 32}.claim").mkdir(parents=True)
    os.mkfifo(reservations / f"{'1' * 32}.claim")
    (reservations / "notes.txt").write_text("mine")
    (reservations / f"{'2' * 32}.claim").symlink_to("notes.txt")
    descriptor = os.open(reservations, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert [join(name, cpu(cpu=2)).try_acquire() for name in "ab"] == [True, False]
    os.close(descriptor)
    assert ((reservations / "notes.txt").read_text(), warnings) == ("mine", [])


@pytest.mark.parametrize(("temporary", "second"), [("", ("1",)), ("file", ("0",))])
def test_a_folder_that_cannot_be_used_is_a_warning(join, machine, warnings, tmp_path, monkeypatch, temporary, second):
    machine(*TWO, "file")
    monkeypatch.setenv("MARIN_RESERVATIONS", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / temporary))
    assert [join(name, gpu()).accelerators for name in "ab"] == [("0",), second]
    assert f"the folder {tmp_path}/file cannot be used (Not a directory)" in warnings[0]


def test_the_default_folder_is_open_to_all_users(join, tmp_path, monkeypatch):
    monkeypatch.delenv("MARIN_RESERVATIONS")
    monkeypatch.setattr("marin_assets.compute.reservations._DEFAULT_FOLDER", str(folder := tmp_path / "shared"))
    before = os.umask(0o077)
    try:
        join("a", cpu())
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o1777, 0o644]
