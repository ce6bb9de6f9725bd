import dataclasses
import sys

import jax
import numpy as np
import pytest

import marin_assets
from marin_assets import AdamConfig, CustomModel, CustomOptimizer, MarinError
from marin_assets.lm.any_model import model_shapes, weights_of
from marin_assets.lm.config.weight_shapes import weight_shapes
from marin_assets.lm.estimates import count_parameters, training_flops_per_token
from marin_assets.lm.sharding import Runtime
from marin_assets_tests.lm import examples
from marin_assets_tests.lm.examples import (
    FAMILIES,
    SPARSE,
    TINY,
    VOCAB,
    random_batch,
    random_model,
    run_steps,
    trainer_config,
)

PRESETS = {
    "llama_nano": 8_241_312,
    "llama_30m": 33_784_960,
    "llama_75m": 73_273_600,
    "llama_150m": 154_147_328,
    "llama_300m": 299_649_792,
    "llama_1b": 2_136_049_664,
    "llama_8b": 8_030_261_248,
}


def test_presets_have_the_published_parameter_counts_and_flops():
    assert {name: count_parameters(getattr(marin_assets, name), 128_256) for name in PRESETS} == PRESETS
    assert 786_432_000 * training_flops_per_token(marin_assets.llama_30m, 128_256, 1024) == 8.6953760391168e16
    assert 3_145_728_000 * training_flops_per_token(marin_assets.llama_75m, 128_256, 1024) == 8.43291058765824e17


@pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)
def test_the_estimate_counts_the_parameters_that_the_model_has(config):
    leaves = jax.tree.leaves(model := model_shapes(config, VOCAB, Runtime()))
    assert {path: weight.shape for path, weight in weights_of(model).items()} == weight_shapes(config, VOCAB)
    assert sum(leaf.size for leaf in leaves) == count_parameters(config, VOCAB)


def test_a_sliding_window_saves_the_flops_of_the_keys_beyond_it():
    windowed, full = (dataclasses.replace(FAMILIES["gemma3"], sliding_window=size) for size in (9, 300))
    saved = training_flops_per_token(full, VOCAB, 100) - training_flops_per_token(windowed, VOCAB, 100)
    sliding_layers, heads, size = 3, 4, 8
    assert saved == 3 * sliding_layers * (100 - 9) * heads * (4 * size + 3)


@pytest.mark.parametrize("config", [TINY, dataclasses.replace(FAMILIES["gpt2"], max_seq_len=400), FAMILIES["mistral"]])
def test_attention_is_causal_and_stays_inside_a_document(config):
    model, tokens = random_model(config, scale=0.2), np.random.default_rng(0).integers(VOCAB, size=(1, 600))
    hidden = jax.jit(lambda tokens, segments: model(tokens, segments, Runtime())[0])
    packed = hidden(tokens, (np.arange(600)[None] >= 200).astype(np.int32))
    for start, end in [(0, 150), (200, 600)]:
        alone = hidden(tokens[:, start:end], np.zeros((1, end - start), np.int32))
        np.testing.assert_allclose(packed[:, start:end], alone, atol=2e-4)


@pytest.mark.slow
def test_rematerialization_changes_nothing_and_bf16_little():
    def run(**options):
        state, rows = run_steps(
            trainer_config(model=dataclasses.replace(SPARSE, num_layers=1, num_dense_layers=0), num_train_steps=4),
            Runtime(**options),
            lambda _, r: random_batch(0, r),
        )
        assert {leaf.dtype.name for leaf in jax.tree.leaves(state.model)} == {"float32"}
        return [row["loss"] for row in rows]

    plain, narrow = run(), run(precision="bf16")
    assert plain[-1] < plain[0] - 0.3
    assert run(remat=True) == pytest.approx(plain, abs=1e-5)
    assert narrow == pytest.approx(plain, abs=0.05)
    assert narrow != plain


@pytest.mark.slow
def test_the_routing_bias_evens_out_the_experts():
    def overloads(rate):
        model = dataclasses.replace(SPARSE, num_layers=2, balance_rate=rate)
        config = trainer_config(
            model=model,
            optimizer=AdamConfig(learning_rate=1e-9),
            batch_size=32,
            microbatch_size=16,
            num_train_steps=150,
        )
        _, rows = run_steps(config, Runtime(), model=random_model(model))
        return np.mean([row["expert_overload"] for row in rows[-10:]])

    assert overloads(0.01) < 1.3 < 1.5 < overloads(0.0)


@pytest.mark.parametrize("model", [CustomModel(examples.Bigram, {"width": 16}), CustomModel(examples.Table)])
def test_a_users_model_and_optimizer_learn(model):
    optimizer = CustomOptimizer(examples.fading_lion, {"rate": 0.1})
    config = trainer_config(model=model, optimizer=optimizer, num_train_steps=20)
    _, rows = run_steps(config, Runtime(), lambda _, rows: random_batch(0, rows))
    assert rows[0]["loss"] == pytest.approx(np.log(VOCAB), abs=0.05)
    assert rows[-1]["loss"] < rows[0]["loss"] - 1


def small_table(vocab_size, key):
    return examples.Table(5, key)


def test_a_users_model_of_the_wrong_shape_is_explained():
    with pytest.raises(MarinError, match=r"returned \(4, 16, 5\) where \(4, 16, 97\) was expected"):
        run_steps(trainer_config(model=CustomModel(small_table)), Runtime())


def test_training_needs_only_jax_and_its_libraries(project):
    code = """
        import sys
        import marin_assets.training.runtime, marin_assets.training.loop
        import marin_assets.inference.sampling, marin_assets.inference.scoring
        print({"dagster", "tokenizers", "pyarrow", "huggingface_hub", "safetensors", "wandb"} & set(sys.modules))
    """
    assert project.command(sys.executable, project.write("load.py", code)) == "set()\n"
