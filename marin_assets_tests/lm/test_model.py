import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from marin_assets.lm.config import AdamConfig, llama_30m, llama_nano
from marin_assets.lm.hf import load_hf, save_hf
from marin_assets.lm.model import Llama
from marin_assets.lm.optimizer import build_optimizer, learning_rate_schedule
from marin_assets.lm.sampling import generate
from marin_assets_tests.lm.examples import TINY, VOCAB, assert_trees_close


@pytest.mark.parametrize(("config", "count"), [(llama_nano, 8_241_312), (llama_30m, 33_784_960)])
def test_presets_have_marins_parameter_counts(config, count):
    shapes = jax.eval_shape(lambda: Llama(config, 128_256, jax.random.key(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


def test_attention_is_causal_and_stays_inside_a_document():
    model = Llama(dataclasses.replace(TINY, max_seq_len=600), VOCAB, jax.random.key(0))
    tokens = np.random.default_rng(0).integers(VOCAB, size=(1, 600))
    hidden = jax.jit(Llama.__call__)
    packed = hidden(model, tokens, (np.arange(600)[None] >= 200).astype(np.int32))
    for start, end in [(0, 150), (200, 600)]:
        alone = hidden(model, tokens[:, start:end], np.zeros((1, end - start), np.int32))
        np.testing.assert_allclose(packed[:, start:end], alone, atol=2e-4)


def test_transformers_gives_our_logits_and_our_greedy_text(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    model = Llama(dataclasses.replace(TINY, max_seq_len=300, rope_theta=500_000), VOCAB, jax.random.key(0))
    generator = np.random.default_rng(0)
    model = jax.tree.map(lambda x: x + generator.normal(0, 0.2, x.shape).astype(np.float32), model)
    save_hf(model, str(tmp_path), bos_id=None, eos_id=0)
    theirs, problems = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    tokens = generator.integers(VOCAB, size=(2, 300))
    np.testing.assert_allclose(model.logits(tokens), theirs(torch.tensor(tokens)).logits.detach(), atol=1e-4)
    expected = theirs.generate(torch.tensor([[5, 6]]), max_new_tokens=12, do_sample=False)[0, 2:].tolist()
    assert generate(model, [5, 6], max_tokens=12, temperature=0, seed=0, stop_id=0) == [id_ for id_ in expected if id_]
    assert_trees_close(load_hf(str(tmp_path)), model, rtol=0)


def test_norm_gains_and_embeddings_get_no_weight_decay_although_layers_are_stacked():
    model = Llama(TINY, VOCAB, jax.random.key(0))
    optimizer = build_optimizer(AdamConfig(learning_rate=1.0, weight_decay=0.5, warmup=0), steps=10)
    updates, _ = optimizer.update(jax.tree.map(jnp.zeros_like, model), optimizer.init(model), model)
    after = optax.apply_updates(model, updates)
    assert after.blocks.mlp_norm.ndim == 2
    for pick in (
        lambda m: m.blocks.mlp_norm,
        lambda m: m.blocks.attention_norm,
        lambda m: m.final_norm,
        lambda m: m.embedding,
    ):
        np.testing.assert_array_equal(pick(after), pick(model))
    np.testing.assert_allclose(after.blocks.up, model.blocks.up / 2)
    np.testing.assert_allclose(after.head, model.head / 2)


def test_the_default_schedule_warms_up_for_one_percent_and_ends_at_a_tenth():
    rates = learning_rate_schedule(AdamConfig(learning_rate=1.0), 1000)
    assert [float(rates(step)) for step in (0, 10, 505, 1000)] == pytest.approx([1 / 11, 1, 0.55, 0.1])
