"""The kernels for experts, in Pallas's interpreter or on a GPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets.lm.dispatch import grouped_product
from marin_assets.lm.sharding import Runtime
from marin_assets_tests.lm.examples import FAMILIES, assert_trees_close, lowered_step, trainer_config


@pytest.mark.parametrize(
    ("kernel", "rows", "inputs", "outputs", "sizes"),
    [
        ("grouped", 600, 96, 48, [130, 0, 1, 469]),
        ("grouped", 37, 20, 7, [0, 16, 3, 0, 9, 0]),
        ("grouped", 32, 16, 16, [0, 0]),
        ("megablox", 300, 136, 48, [130, 0, 1, 160]),
    ],
)
def test_a_kernel_gives_the_output_and_gradients_of_the_plain_product(kernel, rows, inputs, outputs, sizes):
    generator, is_used = np.random.default_rng(0), (np.arange(rows) < sum(sizes))[:, None]
    x, weights, upstream = (
        jnp.asarray(generator.normal(size=shape), jnp.float32)
        for shape in [(rows, inputs), (len(sizes), inputs, outputs), (rows, outputs)]
    )
    runtime = Runtime(experts=kernel, interprets=kernel == "megablox" or jax.default_backend() != "gpu")

    def results(function, unused):
        given = jnp.where(is_used, x, unused)
        output, pull_back = jax.vjp(function, given, weights)
        of_x, of_weights = pull_back(jnp.where(is_used, upstream, unused))
        return jnp.where(is_used, output, 0), jnp.where(is_used, of_x, 0), of_weights

    def plain(x, weights):
        groups = np.repeat(np.arange(len(sizes) + 1), [*sizes, rows - sum(sizes)]) % len(sizes)
        return jnp.einsum("ri,rio->ro", x, weights[groups], precision="highest")

    with jax.numpy_rank_promotion("allow"):
        actual = jax.jit(lambda: results(lambda *both: grouped_product(*both, jnp.array(sizes), runtime), jnp.nan))()
    assert_trees_close(actual, jax.jit(lambda: results(plain, 0))(), atol=2e-4)


def test_a_sparse_step_lowers_for_a_tpu_without_a_dense_product():
    model = dataclasses.replace(FAMILIES["deepseek"], hidden_dim=512, expert_dim=640, num_layers=2)
    runtime = Runtime(platform="tpu", precision="bf16", experts="megablox", remat=True)
    with jax.numpy_rank_promotion("allow"):
        program = lowered_step(trainer_config(model=model, precision="bf16"), runtime).as_text()
    assert program.count("tpu_custom_call") >= 3 and "ragged_dot" not in program
