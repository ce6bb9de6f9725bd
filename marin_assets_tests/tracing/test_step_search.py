import pytest

from marin_assets.steps.tracing.step_search import steps_taking
from marin_assets.training.data_schedule import DataPlan, Fork, schedule_data
from marin_assets.training.data_settings import RunLength


def plan(**changes):
    settings = {
        "length": RunLength(num_train_steps=60),
        "mixtures": [(0, {"a": 3, "b": 1}), (25, {"a": 1, "b": 1})],
        "batch_sizes": [(0, 3), (0.5, 5)],
        "sizes": {"a": 70, "b": 11},
        "seed": 1,
    }
    return DataPlan(**settings | changes)


PARENT = schedule_data(plan())
OTHER_DATA = plan(mixtures=[(0, {"a": 1, "c": 1})], sizes={"a": 70, "b": 11, "c": 30}, seed=2)


@pytest.mark.parametrize(
    "schedule",
    [
        PARENT,
        schedule_data(plan(blocks={"a": 20}), Fork(schedule_data(plan(blocks={"a": 20})), 10, [11, 31])),
        schedule_data(plan(length=RunLength(num_train_epochs=2.5), ends_with_epoch=True)),
        schedule_data(OTHER_DATA, Fork(schedule_data(plan(), Fork(PARENT, 10, [11, 12, 31])), 20, [21, 40])),
    ],
)
def test_the_shuffle_backwards_finds_the_steps_that_took_each_row(schedule):
    taken = [schedule.rows(number) for number in range(schedule.steps)]
    for name, size in schedule.plan.sizes.items():
        for last_step in (15, schedule.steps):
            for index in range(size):
                expected = [step for step, rows in enumerate(taken[:last_step], 1) if (name, index) in rows]
                assert steps_taking(schedule, {name: {index}}, last_step) == expected
    assert steps_taking(schedule, {"b": range(11)}, 9) == [n + 1 for n in range(9) if "b" in dict(taken[n])]
