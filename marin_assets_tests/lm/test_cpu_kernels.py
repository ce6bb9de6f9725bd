"""Our CPU kernels against XLA, at sizes that leave every kind of remainder."""

import dataclasses
import os
import platform
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets import LoraConfig
from marin_assets.lm.attention import attend_in
from marin_assets.lm.cpu.build import compiler_command
from marin_assets.lm.cpu.operations import Place, matmul
from marin_assets.lm.mask import Layout
from marin_assets.lm.sharding import Runtime
from marin_assets_tests.lm.examples import (
    FAMILIES,
    assert_trees_close,
    kernel_runtime,
    make_trainer,
    random_batch,
    random_model,
    trainer_config,
)
from marin_assets_tests.support.project import CHECKOUT

KERNEL_TESTS = [
    os.path.abspath(__file__),
    os.path.abspath(os.path.join(__file__, "../test_fused_head.py")),
    *("-k", "products or attention or (remainders and z-loss and not alone) or extreme or same_bits"),
]


@pytest.fixture
def fast():
    return kernel_runtime(lean=True)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 1, 1),
        (1, 577, 208),
        (23, 50, 1040),
        (24, 17, 9),
        (25, 1600, 70),
        (384, 768, 64),
        (800, 3, 129),
        (96, 800, 7),
        (49, 1, 16),
        (1603, 77, 80),
        (130, 131, 208),
    ],
)
def test_products_are_numpys_and_a_row_has_the_same_bits_alone(fast, rows, depth, columns):
    a, stack, start = normal(0, rows, depth), normal(1, 3, depth, columns), normal(2, rows, columns)
    plain = np.asarray(matmul(a, stack, Place(2)))
    np.testing.assert_allclose(plain, a.astype(float) @ stack[2], atol=3e-4)
    np.testing.assert_allclose(matmul(a, stack, Place(2), start=start), plain + start, atol=3e-4)
    np.testing.assert_array_equal(matmul(a.T.copy(), stack, Place(2), a_transposed=True), plain)
    np.testing.assert_array_equal(matmul(a, stack.swapaxes(1, 2).copy(), Place(2), b_transposed=True), plain)
    np.testing.assert_array_equal(matmul(a[-1:], stack[2]), plain[-1:])
    narrow = stack.astype(jnp.bfloat16)
    widened = matmul(a, narrow.astype(np.float32), Place(2))
    np.testing.assert_array_equal(matmul(a, narrow, Place(2)), widened)
    np.testing.assert_array_equal(matmul(a, narrow.swapaxes(1, 2).copy(), Place(2), b_transposed=True), widened)
    for used in (0, rows // 2):
        np.testing.assert_array_equal(matmul(a, stack, Place(2, used)), plain * (np.arange(rows) < used)[:, None])
        np.testing.assert_allclose(
            matmul(a, start, Place(0, used), a_transposed=True), a[:used].T @ start[:used], atol=3e-4
        )


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "size", "value_size", "window", "scale"),
    [(1, 1, 1, 2, 2, None, 1), (64, 6, 2, 16, 16, None, 1), (200, 4, 2, 10, 6, None, 30), (301, 2, 2, 70, 80, 7, 1)],
)
def test_attention_and_its_gradients(fast, length, heads, kv_heads, size, value_size, window, scale):
    shapes = [(heads, size), (kv_heads, size), (kv_heads, value_size), (heads, value_size)]
    query, key, value, upstream = (normal(seed, 2, length, *shape) for seed, shape in enumerate(shapes))
    layout = Layout.of_documents(jnp.cumsum(normal(5, 2, length) > 2.2, axis=1))

    def both(runtime):
        output, backward = jax.vjp(lambda *heads: attend_in(layout, *heads, window, runtime), scale * query, key, value)
        return output, backward(upstream)

    assert_trees_close(*(jax.jit(both, static_argnums=0)(each) for each in (fast, Runtime())), atol=2e-5 * scale**2)


def test_attention_passes_on_a_nan(fast):
    query, layout = normal(0, 1, 5, 1, 4), Layout.of_documents(jnp.zeros((1, 5), int))
    broken = query.copy()
    broken[0, 3] = np.nan
    assert np.isnan(attend_in(layout, broken, query, query, None, fast)).any(axis=(0, 2, 3)).tolist() == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("family", "lora"),
    [("gpt2", LoraConfig()), ("gemma3", None), ("deepseek", None), ("qwen3-moe", LoraConfig(rank=3))],
)
def test_a_step_has_the_plain_loss_and_gradient(fast, family, lora):
    config, batch = trainer_config(model=FAMILIES[family], microbatch_size=2, lora=lora), random_batch(0)
    trainer = make_trainer(config)
    model = trainer.initial_state(trainer.state_shapes(), random_model(config.model, 0.2)).model
    model = model.with_adapter(jax.tree.map(lambda weight: weight + 0.1, model.adapter))
    plain, tuned = (
        jax.jit(dataclasses.replace(trainer, runtime=each).loss_and_gradient)(model, batch, None)
        for each in (Runtime(), fast)
    )
    assert_trees_close(tuned, plain, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("machine", "variable", "expected"),
    [
        ("x86_64", "", "c++ -march=native"),
        ("x86_64", "ccache g++", "ccache g++ -march=native"),
        ("x86_64", "g++ -march=haswell", "g++ -march=haswell"),
        ("arm64", "", "c++"),
    ],
)
def test_naming_a_compiler_does_not_give_up_the_machines_vectors(monkeypatch, machine, variable, expected):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setenv("CXX", variable)
    assert compiler_command() == expected.split()


def test_without_a_compiler_xla_does_the_work_and_a_warning_says_so(project, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    code = """if True:
        from marin_assets import llama_150m
        from marin_assets.lm.cpu.build import Runtime, with_kernels
        print(with_kernels(Runtime(), llama_150m).kernels)
    """
    output = project.command(sys.executable, "-c", code)
    assert "without a C++ compiler" in output and "no-such-compiler" in output and "False" in output


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are instructions of x86")
@pytest.mark.parametrize("instructions", ["x86-64", "haswell -mtune=znver2"])
def test_narrower_vectors(project, monkeypatch, instructions):
    monkeypatch.setenv("CXX", f"c++ -march={instructions}")
    project.command("pytest", "-q", *KERNEL_TESTS, cwd=CHECKOUT)
