from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets.lm import loss
from marin_assets.lm.sharding import Runtime
from marin_assets_tests.lm.examples import (
    SPARSE,
    TINY,
    assert_trees_close,
    make_trainer,
    random_batch,
    random_model,
    trainer_config,
)


def cross_entropy(hidden, head, targets, weights, z_loss_weight=0.0):
    return loss.cross_entropy(loss.Terms(z_loss_weight), Runtime(), hidden, head, targets, weights)


def plain_loss(hidden, head, targets, weights, z_loss_weight):
    logits = hidden @ head.T
    log_total = jax.nn.logsumexp(logits, axis=-1)
    return jnp.sum(weights * (log_total - logits[jnp.arange(len(targets)), targets] + z_loss_weight * log_total**2))


@pytest.mark.parametrize(
    ("tokens", "vocab", "z_loss_weight", "scale"), [(5, 11, 0.0, 1), (300, 5003, 0.01, 1), (256, 97, 1e-4, 30)]
)
def test_the_chunked_loss_and_its_gradients_are_those_of_full_logits(tokens, vocab, z_loss_weight, scale):
    generator = np.random.default_rng(0)
    hidden, head = (jnp.asarray(generator.normal(size=(rows, 8)), jnp.float32) for rows in (tokens, vocab))
    weights = jnp.asarray(generator.integers(3, size=tokens) / tokens, jnp.float32)
    rest = (jnp.asarray(generator.integers(vocab, size=tokens)), weights, z_loss_weight)
    actual, expected = (
        jax.jit(jax.value_and_grad(lambda hidden, head, function=function: 3 * function(hidden, head, *rest), (0, 1)))(
            scale * hidden, head
        )
        for function in (cross_entropy, plain_loss)
    )
    assert_trees_close(actual, expected, rtol=1e-4, atol=2e-6 * scale)
    assert 3 * cross_entropy(scale * hidden, head, *rest) == pytest.approx(float(expected[0]), rel=1e-5)


def focal(log_probs):
    return jnp.sum(jnp.sin(jnp.arange(len(log_probs))) * (1 - jnp.exp(log_probs)) ** 2 * log_probs) / len(log_probs)


@pytest.mark.parametrize(("tokens", "vocab", "scale", "trained"), [(300, 5003, 1, (0, 1)), (256, 97, 30, (0,))])
def test_log_probs_and_the_gradients_of_any_function_of_them_are_those_of_full_logits(tokens, vocab, scale, trained):
    generator = np.random.default_rng(0)
    hidden, head = (jnp.asarray(generator.normal(size=(rows, 8)), jnp.float32) for rows in (tokens, vocab))
    targets = jnp.asarray(generator.integers(vocab, size=tokens))

    def result(log_probs):
        def value(hidden, head):
            return focal(values := log_probs(hidden, head)), values

        return jax.jit(jax.grad(value, trained, has_aux=True))(scale * hidden, head)

    actual = result(lambda hidden, head: loss.log_probs(Runtime(), hidden, head, targets))
    expected = result(lambda hidden, head: jax.nn.log_softmax(hidden @ head.T)[jnp.arange(tokens), targets])
    assert_trees_close(actual, expected, rtol=1e-4, atol=2e-6 * scale)


def test_a_certain_target_has_no_log_probability_above_zero():
    head = jnp.asarray(np.random.default_rng(0).normal(size=(512, 64)), jnp.float32)
    values = jax.jit(loss.log_probs, static_argnums=0)(Runtime(), 1.3 * head, head, jnp.arange(512))
    assert -1e-3 < values.min() <= values.max() <= 0


def focal_loss(hidden, head, targets, weights):
    return focal(weights * loss.log_probs(Runtime(), hidden, head, targets))


@pytest.mark.parametrize("function", [cross_entropy, focal_loss])
def test_a_frozen_head_costs_no_gradient(function):
    shapes = [((64, 8), jnp.float32), ((5003, 8), jnp.float32), ((64,), jnp.int32), ((64,), jnp.float32)]
    programs = (
        jax.make_jaxpr(jax.grad(function, trained))(*(jnp.zeros(*s) for s in shapes)) for trained in ((0, 1), 0)
    )
    assert [":f32[5003,8] = dot_general" in str(program) for program in programs] == [True, False]


@pytest.mark.parametrize("function", [cross_entropy, focal_loss])
def test_memory_does_not_grow_with_vocabulary_times_tokens(function):
    def temporary_bytes(tokens):
        shapes = [
            ((tokens, 8), jnp.float32),
            ((50_000, 8), jnp.float32),
            ((tokens,), jnp.int32),
            ((tokens,), jnp.float32),
        ]
        lowered = jax.jit(jax.grad(function, (0, 1))).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32_768) < 1.2 * temporary_bytes(2048)


@pytest.mark.parametrize("config", [TINY, SPARSE], ids=["dense", "sparse"])
def test_microbatches_with_1_15_and_0_scored_tokens_give_the_gradient_of_the_whole_batch(config):
    weights = (np.arange(16)[None] < np.array([[1], [15], [0]])).astype(np.float32)
    batch, model = random_batch(0, rows=range(3))._replace(weights=weights), random_model(config)
    trainers = (make_trainer(trainer_config(model=config, batch_size=3, microbatch_size=size)) for size in (3, 1))
    whole, in_parts = (
        jax.jit(partial(trainer.loss_and_gradient, constants=None))(model, batch) for trainer in trainers
    )
    assert_trees_close(in_parts, whole, rtol=1e-3, atol=2e-6)
