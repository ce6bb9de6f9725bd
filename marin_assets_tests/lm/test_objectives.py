"""The loop with other objectives than next-token loss, and with frozen weights."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets import CustomModel, MarinError, MuonConfig
from marin_assets.accelerators import Hardware
from marin_assets.errors import Interrupted
from marin_assets.lm.any_model import create_model, weights_of
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.lm.forward import ForwardPass
from marin_assets.lm.sharding import Runtime
from marin_assets.training.loop import Hooks, train
from marin_assets.training.memory import estimate_memory
from marin_assets.training.metrics import read_metrics
from marin_assets.training.objective import Loss, Objective
from marin_assets.training.parallelism import Parallelism
from marin_assets.training.step import Trainer
from marin_assets_tests.lm import examples
from marin_assets_tests.lm.examples import (
    SPARSE,
    TINY,
    VOCAB,
    assert_trees_close,
    lowered_step,
    make_trainer,
    random_batch,
    random_model,
    run_steps,
    trainer_config,
)

ONE_LAYER = dataclasses.replace(TINY, num_layers=1)
ONE_SPARSE_LAYER = dataclasses.replace(SPARSE, num_layers=1, num_dense_layers=0, balance_loss_weight=0.1)


def uneven_batch(number, rows=range(4)):
    """Its rows have 1, 15, 0 and 16 tokens that count."""
    weights = (np.arange(16)[None] < np.array([[1], [15], [0], [16]])).astype(np.float32)
    return random_batch(number, rows)._replace(weights=weights[list(rows)])


def cross_entropy_from_logits(model, batch):
    return -jnp.take_along_axis(jax.nn.log_softmax(model.logits(batch)), batch.targets[..., None], axis=-1)[..., 0]


@pytest.mark.parametrize(
    ("model", "z_loss_weight", "ways"),
    [
        (ONE_LAYER, None, [(examples.cross_entropy, 1), (examples.cross_entropy, 4), (cross_entropy_from_logits, 2)]),
        pytest.param(ONE_SPARSE_LAYER, 1e-2, [(examples.cross_entropy, 2)], marks=pytest.mark.slow),
        (CustomModel(examples.Table), 1e-2, [(examples.cross_entropy, 2)]),
    ],
    ids=["dense", "sparse", "own logits"],
)
def test_cross_entropy_as_a_custom_objective_gives_the_built_in_run(model, z_loss_weight, ways):
    config = trainer_config(model=model, z_loss_weight=z_loss_weight)
    state, expected = run_steps(config, Runtime(), uneven_batch)
    for function, size in ways:
        changed = dataclasses.replace(config, microbatch_size=size)
        actual_state, actual = run_steps(changed, Runtime(), uneven_batch, function=function)
        for row, same_row in zip(expected, actual, strict=True):
            assert {name: same_row[name] for name in row} == pytest.approx(row, rel=1e-5)
        assert_trees_close(actual_state.model, state.model, atol=1e-4)


def test_the_loss_and_metrics_are_means_over_the_tokens_that_count():
    def function(model, batch, *, offset):
        values = jnp.where(batch.weights == 1, batch.targets + offset, jnp.nan)
        return values, {"is_even": batch.targets % 2 == 0, "unused": model.log_probs(batch)}

    config = trainer_config(model=CustomModel(examples.Bigram), microbatch_size=1, num_train_steps=1)
    _, (row,) = run_steps(config, Runtime(), uneven_batch, function=function, arguments={"offset": 0.5})
    targets = uneven_batch(0).targets[uneven_batch(0).weights == 1]
    assert (row["loss"], row["is_even"]) == pytest.approx((targets.mean() + 0.5, np.mean(targets % 2 == 0)))
    assert (row["grad_norm"], row["unused"]) == pytest.approx((0, -np.log(VOCAB)), abs=0.05)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, batch: -model.log_probs(batch).mean(), r"a loss of shape \(\), not one value for each token"),
        (lambda model, batch: None, "a loss of type NoneType"),
        (lambda model, batch: (batch.weights, {"x": batch.weights[0]}), r"the metric 'x' of shape \(16,\)"),
        (lambda model, batch: (batch.weights, {"loss": batch.weights}), "cannot log a metric called 'loss'"),
        (lambda model, batch: (batch.weights, {"bits_per_byte": batch.weights}), "called 'bits_per_byte'"),
    ],
)
def test_a_function_that_returns_something_else_is_explained(function, message):
    with pytest.raises(MarinError, match=message):
        run_steps(trainer_config(model=CustomModel(examples.Table)), Runtime(), function=function)


def test_a_student_approaches_a_teacher_that_is_no_constant_of_the_compiled_step():
    teacher = random_model(dataclasses.replace(ONE_LAYER, intermediate_dim=4096), scale=0.1)
    config = trainer_config(model=CustomModel(examples.Bigram), num_train_steps=40)
    objective = {"function": examples.distil, "constants": {"teacher": teacher}}
    _, rows = run_steps(config, Runtime(), **objective)
    assert rows[-1]["loss"] < 0.9 * rows[0]["loss"]
    trainer = make_trainer(config, **objective)
    assert len(trainer.lower(trainer.state_shapes()).as_text()) < sum(x.nbytes for x in jax.tree.leaves(teacher)) / 2


@pytest.mark.parametrize("size", [VOCAB - 1, VOCAB + 31])
def test_a_teacher_may_pad_its_vocabulary_otherwise(size):
    config = trainer_config(model=CustomModel(examples.Table), num_train_steps=1)
    teacher = create_model(config.model, size, jax.random.key(0))
    _, (row,) = run_steps(config, Runtime(), function=examples.distil, constants={"teacher": teacher})
    assert row["loss"] == pytest.approx(np.log(VOCAB / min(size, VOCAB)), abs=1e-5), "both are uniform"


def test_a_logged_value_that_is_no_number_is_left_out_and_ends_no_run(tmp_path):
    def function(model, batch):
        return -model.log_probs(batch), {"broken": batch.weights * jnp.nan, "fine": batch.weights}

    train(make_trainer(trainer_config(model=CustomModel(examples.Table)), function=function), str(tmp_path))
    assert [("broken" in row, row["fine"]) for row in read_metrics(str(tmp_path))] == [(False, 1)] * 8


@pytest.mark.slow
def test_frozen_weights_keep_their_bits_and_have_no_optimizer_state():
    freeze = ["embedding", "head", "sparse.attention", "*.router_bias", "*.shared.[gu]*"]
    config = trainer_config(model=ONE_SPARSE_LAYER, optimizer=MuonConfig(), freeze=freeze, num_train_steps=3)
    state, _ = run_steps(config, Runtime(), model=random_model(config.model))
    before, after = weights_of(random_model(config.model)), weights_of(state.model)
    moved = {path for path in before if not np.array_equal(before[path], after[path])}
    experts = {f"sparse.mlp.{name}" for name in ("router", "routed.gate", "routed.up", "routed.down", "shared.down")}
    assert moved == {"final_norm", "sparse.attention_norm", "sparse.mlp_norm", *experts}
    assert {
        path[-1].key
        for path, leaf in jax.tree.leaves_with_path(state.optimizer)
        if leaf.ndim and hasattr(path[-1], "key")
    } == moved


def test_freezing_saves_the_memory_of_gradients_and_moments():
    model = dataclasses.replace(ONE_LAYER, hidden_dim=64)
    configs = [trainer_config(model=model, vocab_size=20_000, freeze=freeze) for freeze in ([], ["embedding", "head"])]
    frozen_bytes = 2 * 20_000 * 64 * 4
    compiled = [lowered_step(config, Runtime()).compile().memory_analysis() for config in configs]
    assert compiled[0].argument_size_in_bytes - compiled[1].argument_size_in_bytes == 2 * frozen_bytes
    assert compiled[1].temp_size_in_bytes < compiled[0].temp_size_in_bytes
    estimates = [estimate_memory(config, Hardware("cpu", 1, 1), Parallelism(MeshShape(), False)) for config in configs]
    assert estimates[0].state - estimates[1].state == 3 * frozen_bytes


def test_a_glob_that_matches_nothing_or_everything_is_refused():
    with pytest.raises(
        MarinError, match=r"'embed' matches no weight\. The model has dense\.attention\.key, .*, head\."
    ):
        trainer_config(freeze=["head", "embed"])
    with pytest.raises(MarinError, match=r"'order' matches no weight\. The model has embedding, head, mlp\.layers\.0"):
        run_steps(trainer_config(model=CustomModel(examples.Bigram), freeze="order"), Runtime())
    with pytest.raises(MarinError, match="leaves no weight to train"):
        trainer_config(freeze="*")


class Pairs(NamedTuple):
    tokens: jax.Array
    weights: jax.Array


class PreferGivenOverOwn(Objective):
    """What preference tuning and RL need: pairs as rows, a loss for each, and text from the current weights."""

    def row_shapes(self):
        return Pairs(jax.ShapeDtypeStruct((2, 16), "int32"), jax.ShapeDtypeStruct((), "float32"))

    def read(self, number, rows):
        return random_batch(number % 2, rows).inputs

    def prepare(self, number, data, model):
        own = ForwardPass(model, data, 0 * data, Runtime()).logits().argmax(axis=-1).astype("int32")
        pairs = Pairs(jnp.stack([data, own], axis=1), jnp.ones(len(data)))
        return jax.device_put(pairs, Runtime().sharding()), {"own_mean": own.mean()}

    def trained(self, paths):
        return ["head"]

    def loss(self, model, batch, shares, constants, runtime):
        tokens = batch.tokens.reshape(-1, 16)
        forward = ForwardPass(model, tokens, 0 * tokens, runtime)
        given, own = forward.log_probs(jnp.roll(tokens, -1, axis=1)).sum(axis=1).reshape(-1, 2).T
        return Loss(shares @ -jax.nn.log_sigmoid(given - own), {"margin": shares @ (given - own)}, forward.auxiliary)


def test_an_objective_with_batches_of_its_own_gets_microbatches_metrics_and_exact_resuming(tmp_path):
    def run(name, microbatch_size, **hooks):
        config = trainer_config(model=CustomModel(examples.Bigram), microbatch_size=microbatch_size)
        model = train(Trainer(config, PreferGivenOverOwn(), Runtime()), str(tmp_path / name), Hooks(**hooks))
        rows = read_metrics(str(tmp_path / name))
        return weights_of(model), [[row[key] for key in ("loss", "margin", "own_mean")] for row in rows]

    unbroken, stops = run("unbroken", 1), iter([False, False, True])
    with pytest.raises(Interrupted, match="saved at step 3"):
        run("stopped", 1, should_stop=lambda: next(stops))
    assert_trees_close(run("stopped", 1), unbroken, rtol=0)
    assert_trees_close(run("whole", 4), unbroken, rtol=1e-4, atol=1e-5)
    assert unbroken[1][0][2] != unbroken[1][2][2], "the same data met other weights"
