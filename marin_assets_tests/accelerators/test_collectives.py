"""Reading collectives from the text of a compiled program."""

import pytest

from marin_assets.training.dry_run.collectives import Collective, find_collectives

HOSTS = [0, 0, 0, 0, 1, 1, 1, 1]


def program(*lines, **computations):
    bodies = {f"%{name} (p: f32[]) -> f32[]": body for name, body in computations.items()} | {"ENTRY %main": lines}
    start = "  %x = bf16[4,8]{1,0} parameter(0)\n  "
    return "\n".join(f"{head} {{\n{start}" + "\n  ".join(body) + "\n}\n" for head, body in bodies.items())


@pytest.mark.parametrize(
    ("groups", "crosses"),
    [
        ("{{0,1,2,3},{4,5,6,7}}", False),
        ("{{0,4},{1,5},{2,6},{3,7}}", True),
        ("{}", True),
        ("[2,4]<=[8]", False),
        ("[4,2]<=[2,4]T(1,0)", True),
        ("mesh['a'=2,'b'=4] {'b'}", False),
        ("mesh['a'=2,'b'=4] {'a'}", True),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a'}", False),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", True),
        ("mesh['a'=8] {'a':(2)4}", False),
        ("mesh['a'=8] {'a':(1)2}", True),
    ],
)
def test_each_way_to_name_the_devices(groups, crosses):
    line = f"%y = bf16[4,8]{{1,0}} all-reduce(%x), channel_id=1, replica_groups={groups}, to_apply=%add"
    assert find_collectives(program(line), HOSTS) == [Collective("all-reduce", 64, crosses)]


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("bf16[16,8]{1,0} all-gather(%x)", 256),
        ("(bf16[4,8]{1,0}, bf16[16,8]{1,0}) all-gather-start(%x)", 256),
        ("bf16[4,8]{1,0} all-reduce-start(%x)", 64),
        ("((bf16[4,8]{1,0}), bf16[4,8]{1,0}) all-reduce-start(%x)", 64),
        ("(bf16[1,8]{1,0}, bf16[1,8]{1,0}) reduce-scatter(%x, %x)", 128),
    ],
)
def test_each_counts_its_whole_array_once(line, size):
    assert [each.size for each in find_collectives(program(f"%y = {line}"), HOSTS)] == [size]


def test_loops_multiply_and_of_alternatives_the_largest_counts():
    once = ["%y = bf16[4,8]{1,0} all-to-all(%x)"]
    counted = '%a = f32[] while(%x), condition=%c, body=%once, backend_config={"known_trip_count":{"n":"3"}}'
    open_loops = [f"%{name} = f32[] while(%x), condition=%c, body=%{name}" for name in ("once", "thrice")]
    branches = "%b = f32[] conditional(%x, %x, %x), branch_computations={%once, %thrice}"
    text = program(counted, branches, *open_loops, once=once, thrice=[counted])
    assert sum(each.size for each in find_collectives(text, HOSTS, microbatches=5)) == 64 * (3 + 3 + 5 * 3)
