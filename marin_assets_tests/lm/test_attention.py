"""The accelerators' kernels, as far as a CPU can check them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets import Gemma3Config, llama_150m
from marin_assets.lm.attention import AttentionCall, attend_in, blockwise_attention, cudnn_attention, looped_attention
from marin_assets.lm.gpu import attention as flash
from marin_assets.lm.kernel_choice import choose_attention
from marin_assets.lm.mask import Layout
from marin_assets.lm.sharding import Runtime
from marin_assets_tests.lm.examples import assert_trees_close, lowered_step, trainer_config

HAS_GPU = jax.default_backend() == "gpu"
on_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU and TEST_JAX_PLATFORMS=cuda,cpu")
flash_attention = partial(flash.flash_attention, interpret=not HAS_GPU)


def splash_attention(query, key, value, layout, window):
    return attend_in(layout, query, key, value, window, Runtime(platform="tpu", attention="splash", interprets=True))


def documents(length):
    starts = np.random.default_rng(1).random((2, length)) < 0.01
    return Layout.of_documents(jnp.asarray(np.cumsum(starts, axis=1), jnp.int32))


def renumbered(length):
    """A user's model may number its documents in any order, and use a number again."""
    return Layout.of_documents(jnp.array([5, -2, 5, 0, 9, 1, -2, 0])[documents(length).segments % 8])


def trees(length):
    """Two prompts with three answers each, and padding."""
    prompt, answer = np.arange(40), 40 + np.arange(30)
    ends = np.repeat([130, 70, 100, 130], [40, 30, 30, 30])
    rows = np.tile(np.concatenate([prompt, answer, answer, answer]), 2), np.concatenate([ends, 130 + ends])
    return Layout.of_trees(*(jnp.asarray(np.tile(np.pad(row, (0, length - 260)), (2, 1))) for row in rows))


@pytest.mark.parametrize(
    ("kernel", "layout", "length", "window", "dtype"),
    [
        (splash_attention, documents, 384, None, "float32"),
        (splash_attention, documents, 384, 50, "float32"),
        (partial(cudnn_attention, implementation="xla"), documents, 384, 50, "float32"),
        pytest.param(cudnn_attention, documents, 384, 50, "bfloat16", marks=on_gpu),
        (flash_attention, documents, 384, None, "float32"),
        (flash_attention, documents, 301, 65, "float32"),
        (flash_attention, documents, 256, 66, "bfloat16"),
        (flash_attention, renumbered, 384, None, "float32"),
        (flash_attention, trees, 330, 45, "float32"),
        (looped_attention, trees, 330, 45, "float32"),
    ],
)
def test_a_kernel_gives_the_output_and_gradients_of_plain_attention(kernel, layout, length, window, dtype):
    generator, layout = np.random.default_rng(0), layout(length)
    arrays = [
        jnp.asarray(generator.normal(size=(2, length, *shape)), dtype) for shape in [(4, 24), (2, 24), (2, 16), (4, 16)]
    ]
    is_token = True if layout.last_segments is None else (layout.last_segments >= 0)[..., None, None]

    def output_and_gradients(function):
        output, pull_back = jax.vjp(
            lambda *heads: jnp.where(is_token, function(*heads, layout, window), 0), *arrays[:3]
        )
        return [array.astype(jnp.float32) for array in (output, *pull_back(arrays[3]))]

    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        actual, expected = (jax.jit(partial(output_and_gradients, each))() for each in (kernel, blockwise_attention))
    assert_trees_close(actual, expected, atol=2e-4 if dtype == "float32" else 0.15)


def test_the_gpu_kernel_visits_no_block_of_another_document_or_outside_the_window():
    layout = Layout.of_documents(jnp.repeat(jnp.arange(2), jnp.array([128, 384]))[None])
    whole, windowed = (jax.tree.map(np.ndarray.tolist, jax.device_get(flash._reach(layout, 64, w))) for w in (None, 65))
    assert whole == ([[0, 0, 2, 2, 2, 2, 2, 2]], [[2, 2, 8, 8, 8, 8, 8, 8]])
    assert windowed == ([[0, 0, 2, 2, 3, 4, 5, 6]], [[2, 2, 4, 5, 6, 7, 8, 8]])


@pytest.mark.parametrize("model", [llama_150m, Gemma3Config(1024, 256, 512, 2, 1, 6, sliding_window=256)])
def test_a_whole_step_with_splash_attention_lowers_for_a_tpu(model):
    config = trainer_config(model=model, seq_len=1024, precision="bf16")
    runtime = Runtime(platform="tpu", precision="bf16", attention="splash", remat=True)
    with jax.numpy_rank_promotion("allow"):
        program = lowered_step(config, runtime).as_text()
    assert program.count("tpu_custom_call") >= 3


def choice(platform, length=128, interprets=True):
    runtime = Runtime(platform=platform, precision="bf16", interprets=interprets)
    with jax.numpy_rank_promotion("allow"):
        runtime, words = choose_attention(runtime, [AttentionCall(length, 16, 16, jnp.bfloat16)])
    assert words.startswith(runtime.attention)
    return words


def test_the_choice_of_kernel():
    assert choice("cpu") == "xla"
    assert choice("gpu", 100) == "flash (fused)"
    assert choice("tpu") == "splash (fused)"
    assert "multiple of 128" in choice("tpu", 100)


@pytest.mark.skipif(HAS_GPU, reason="cuDNN would work")
def test_a_kernel_that_computes_something_else_or_does_not_compile_gives_way_and_says_why(monkeypatch):
    monkeypatch.setattr(flash, "attention_mask", lambda queries, keys, _: queries.positions[:, None] >= keys.positions)
    words = choice("gpu")
    assert words.startswith("xla (flash failed: ArithmeticError: its results differ from the plain computation's by")
    assert "; cudnn failed" in words
