"""The fused output head against the plain formula in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

from marin_assets.lm.cpu.head import fused_head
from marin_assets.lm.loss import Terms, cross_entropy, log_probs
from marin_assets.lm.sharding import Runtime
from marin_assets_tests.lm.examples import assert_trees_close, kernel_runtime


@pytest.fixture
def fast():
    return kernel_runtime()


def problem(tokens, vocab, width, scale=1.0):
    random = np.random.default_rng(tokens)
    hidden, head = (random.normal(size=(rows, width)).astype(np.float32) for rows in (tokens, vocab))
    weights = random.normal(size=tokens).astype(np.float32) * (np.arange(tokens) % 5 != 3)
    return hidden, head * np.float32(scale / width**0.5), random.integers(0, vocab, tokens, np.int32), weights


def exact(terms, hidden, head, targets, weights):
    hidden, head, weights = hidden.astype(float), head.astype(float), np.where(targets < 0, 0.0, weights)
    logits, tokens = hidden @ head.T, np.arange(len(hidden))
    log_total = logsumexp(logits, axis=1)
    loss = weights @ (terms.likelihood * (log_total - logits[tokens, targets]) + terms.z_loss * log_total**2)
    slopes = np.exp(logits - log_total[:, None]) * (terms.likelihood + 2 * terms.z_loss * log_total)[:, None]
    slopes[tokens, targets] -= terms.likelihood
    slopes *= weights[:, None]
    return loss, slopes @ head, slopes.T @ hidden


def assert_exact(runtime, terms, arrays, tolerance):
    both = jax.value_and_grad(lambda *arrays: cross_entropy(terms, runtime, *arrays), (0, 1))
    loss, gradients = jax.jit(both)(*arrays)
    forward = jax.jit(lambda *arrays: cross_entropy(terms, runtime, *arrays))(*arrays)
    expected = exact(terms, *arrays)
    for found, wanted in zip((forward, loss, *gradients), (expected[0], *expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * max(np.abs(wanted).max(), 1))


@pytest.mark.parametrize("terms", [Terms(), Terms(0.01), Terms(0.5, 0.0)], ids=["plain", "z-loss", "z-loss alone"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 5, 3), (97, 385, 16), (250, 1031, 70), (192, 6151, 128)], ids=str)
def test_the_loss_and_its_gradients_at_sizes_that_leave_remainders(fast, sizes, terms):
    assert_exact(fast, terms, problem(*sizes), 1e-5)


@pytest.mark.parametrize("scale", [12, 100, 3000])
def test_extreme_logits(fast, scale):
    """Every third target is the likeliest token. At the first scale, only some of the others are hopeless."""
    hidden, head, targets, weights = problem(200, 700, 24, scale)
    targets[::3] = (hidden @ head.T).argmax(axis=1)[::3]
    assert_exact(fast, Terms(1e-4), (hidden, head, targets, weights), 1e-6 * scale)


@pytest.mark.parametrize("offset", [-500, 500])
def test_logits_that_all_lie_far_from_zero(fast, offset):
    hidden, head, targets, weights = problem(50, 400, 8)
    hidden[:, 0], head[:, 0] = 1, offset
    assert_exact(fast, Terms(), (hidden, head, targets, np.abs(weights)), 1e-3)


@pytest.mark.parametrize("scored", [0, 1, 96, 130])
def test_masked_tokens_are_left_out_even_if_they_hold_no_numbers(fast, scored):
    hidden, head, targets, weights = problem(230, 400, 20)
    targets[np.random.default_rng(0).permutation(230)[scored:]] = -1
    assert_exact(dataclasses.replace(fast, skips_targets=True), Terms(0.01), (hidden, head, targets, weights), 1e-5)
    broken = np.where(targets[:, None] < 0, np.nan, hidden)
    clean, found = (fused_head(each, head, targets, weights, trains_head=True) for each in (hidden, broken))
    jax.tree.map(np.testing.assert_array_equal, found, clean)
    assert not found.log_totals[targets < 0].any()


def test_a_token_has_the_same_bits_whatever_is_beside_it_or_asked_for(fast):
    hidden, head, targets, weights = problem(150, 900, 40, scale=12)
    whole = fused_head(hidden, head, targets, weights, trains_head=True)
    part = fused_head(hidden[101:104], head, targets[101:104], weights[101:104])
    for among_all, alone in zip(whole[:3], part[:3], strict=True):
        np.testing.assert_array_equal(among_all[101:104], alone)
    np.testing.assert_array_equal(fused_head(hidden, head, targets).log_totals, whole.log_totals)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 1], ids=["hidden", "head"])
def test_what_is_no_number_reaches_the_loss(fast, place, value):
    arrays = problem(20, 300, 8)
    arrays[place][1, 2] = value
    assert not np.isfinite(cross_entropy(Terms(), fast, *arrays))


def test_log_probs_are_xlas_under_any_loss_and_under_vmap(fast):
    hidden, head, targets, _ = problem(60, 401, 10, scale=3)
    targets[0] = -1

    def focal(hidden, head, runtime):
        rows = hidden.reshape(2, 30, -1), jnp.asarray(targets).reshape(2, 30)
        logs = jax.vmap(lambda hidden, targets: log_probs(runtime, hidden, head, targets))(*rows)
        return -jnp.mean((1 - jnp.exp(logs)) ** 2 * logs)

    for trained in [(0, 1), 0]:
        both = jax.jit(jax.value_and_grad(focal, trained), static_argnums=2)
        assert_trees_close(both(hidden, head, fast), both(hidden, head, Runtime()), rtol=1e-4, atol=1e-6)
