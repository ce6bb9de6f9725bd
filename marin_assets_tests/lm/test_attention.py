"""The accelerators' kernels, as far as a CPU can check them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets import Gemma3Config, llama_150m
from marin_assets.lm.attention import (
    AttentionCall,
    choose_attention,
    compile_kernel,
    cudnn_attention,
    splash_attention,
    xla_attention,
)
from marin_assets.lm.sharding import Runtime
from marin_assets_tests.lm.examples import assert_trees_close, lowered_step, trainer_config

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU and TEST_JAX_PLATFORMS=cuda,cpu")


@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [
        pytest.param(partial(splash_attention, interpret=True), jnp.float32, 2e-4, id="splash, interpreted"),
        pytest.param(partial(cudnn_attention, implementation="xla"), jnp.float32, 2e-4, id="cudnn's call, through xla"),
        pytest.param(cudnn_attention, jnp.bfloat16, 0.15, id="cudnn", marks=on_gpu),
    ],
)
@pytest.mark.parametrize("window", [None, 50])
def test_a_fused_kernel_gives_the_output_and_gradients_of_plain_attention(kernel, dtype, tolerance, window):
    generator = np.random.default_rng(0)
    arrays = [
        jnp.asarray(generator.normal(size=(2, 384, *shape)), dtype) for shape in [(4, 24), (2, 24), (2, 16), (4, 16)]
    ]
    segments = jnp.asarray(np.cumsum(generator.random((2, 384)) < 0.01, axis=1), jnp.int32)

    def output_and_gradients(function):
        output, pull_back = jax.vjp(lambda *heads: function(*heads, segments, window), *arrays[:3])
        return [array.astype(jnp.float32) for array in (output, *pull_back(arrays[3]))]

    with jax.numpy_rank_promotion("allow"):
        actual, expected = (jax.jit(partial(output_and_gradients, function))() for function in (kernel, xla_attention))
    assert_trees_close(actual, expected, atol=tolerance)


@pytest.mark.parametrize("model", [llama_150m, Gemma3Config(1024, 256, 512, 2, 1, 6, sliding_window=256)])
def test_a_whole_step_with_splash_attention_lowers_for_a_tpu(model):
    config = trainer_config(model=model, seq_len=1024, precision="bf16")
    runtime = Runtime(platform="tpu", precision="bf16", attention="splash", remat=True)
    with jax.numpy_rank_promotion("allow"):
        program = lowered_step(config, runtime).as_text()
    assert program.count("tpu_custom_call") >= 3


@pytest.mark.parametrize(
    ("platform", "precision", "length", "kernel", "reason"),
    [
        ("cpu", "bf16", 128, "xla", "CPU"),
        ("gpu", "bf16", 128, "cudnn", "fused"),
        ("gpu", "f32", 128, "xla", "bf16"),
        ("tpu", "f32", 128, "splash", "fused"),
        ("tpu", "bf16", 100, "xla", "multiple of 128"),
    ],
)
def test_the_choice_of_kernel(platform, precision, length, kernel, reason):
    chosen, why = choose_attention(platform, precision, length, probe=lambda name: None)
    assert (chosen, reason in why) == (kernel, True)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="cuDNN would work")
def test_a_kernel_that_does_not_compile_gives_way_and_says_why():
    kernel, reason = choose_attention(
        "gpu", "bf16", 128, lambda name: compile_kernel(name, AttentionCall(128, 64, 64, jnp.bfloat16))
    )
    assert (kernel, reason.startswith("cudnn failed")) == ("xla", True)
