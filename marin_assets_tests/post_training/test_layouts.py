"""Adapters, prefix trees, the sparse head and the shared cache, against the plain computation in every family."""

import dataclasses
import random

import jax
import numpy as np
import pytest

from marin_assets import LoraConfig
from marin_assets.inference.decoding import open_decoder
from marin_assets.inference.model_files import ModelFiles
from marin_assets.inference.packing import Scored
from marin_assets.lm import loss
from marin_assets.lm.forward import SequencePass
from marin_assets.lm.hf.peft import save_adapter
from marin_assets.lm.lora import Adapter
from marin_assets.lm.sharding import Runtime
from marin_assets.training.export import as_peft
from marin_assets.training.init_from import StartingModel
from marin_assets.training.sequence_rows import RowLayout, tree_size
from marin_assets_tests.lm.examples import (
    FAMILIES,
    TINY,
    VOCAB,
    assert_trees_close,
    random_batch,
    random_model,
    run_steps,
    trainer_config,
)
from marin_assets_tests.lm.test_hf import exported
from marin_assets_tests.post_training.examples import logits


def plain_log_probs(model, length=64):
    function = jax.jit(lambda tokens: jax.nn.log_softmax(model.logits(tokens[None])[0]))
    return lambda tokens: np.asarray(function(np.pad(tokens, (0, length - len(tokens)))))[: len(tokens)]


def random_pairs(generator, count, longest):
    def tokens():
        return generator.choices(range(1, 4), k=generator.randint(1, longest))

    def answer(prompt):
        mask = (True, *(generator.random() < 0.8 for _ in tokens()))
        return Scored(prompt + generator.choices(range(1, 4), k=len(mask)), len(prompt), mask)

    return [[answer(prompt), answer(prompt)] for prompt in ([5, 6, *tokens()] for _ in range(count))]


def scored_in(sequence):
    return sequence.given + np.flatnonzero(sequence.mask)


def layout_for(pairs, config, attention, microbatch_size=None):
    config = trainer_config(model=config, batch_size=len(pairs), seq_len=256, microbatch_size=microbatch_size)
    sizes = {
        "longest": max(len(side.tokens) for pair in pairs for side in pair),
        "largest_tree": max(map(tree_size, pairs)),
    }
    return RowLayout.choose(config, Runtime(attention=attention), members=2, step_tokens=10_000, **sizes)


@pytest.mark.parametrize("seed", range(20))
def test_every_prediction_sees_exactly_its_own_prefix(seed):
    pairs = random_pairs(random.Random(seed), 48, [1, 5, 60][seed % 3])
    layout = layout_for(pairs, TINY, "splash" if seed % 5 == 0 else "xla", microbatch_size=4)
    arranged = layout.arrange(pairs)
    assert sorted(number for row in arranged for number in row) == list(range(48))
    filled = sum(map(bool, arranged))
    assert sum(any(arranged[start::12]) for start in range(12)) == -(-filled // 4)
    rows = [[side for number in row for side in pairs[number]] for row in arranged]
    for row, *lanes in zip(rows, *layout.fill(rows), strict=True):
        found = []
        for tokens, positions, ends, *predictions in zip(*lanes, strict=True):
            for source, target, owner in (each for each in zip(*predictions, strict=True) if each[1] >= 0):
                visible = tokens[: source + 1][ends[: source + 1] > source].tolist()
                assert positions[source] == len(visible) - 1
                found.append((owner, [*visible, target]))
        wanted = [(n, side.tokens[: index + 1]) for n, side in enumerate(row) for index in scored_in(side)]
        assert sorted(found) == sorted(wanted)
        assert len(row) <= layout.capacity


@pytest.mark.parametrize(
    ("family", "attention"), [("gemma3", "xla"), ("gpt2", "xla"), ("deepseek", "xla"), ("gpt2", "cudnn")]
)
def test_sequences_get_their_plain_log_probabilities(family, attention):
    model, pairs = random_model(FAMILIES[family]), random_pairs(random.Random(0), 4, 12)
    layout, plain = layout_for(pairs, model.config, attention), plain_log_probs(model)
    rows = [[side for number in row for side in pairs[number]] for row in layout.arrange(pairs) if row]

    @jax.jit
    def sums(sequences):
        forward = SequencePass(model, sequences, layout.are_trees, Runtime())
        return forward.sums(forward.log_probs(forward.targets), layout.capacity)

    for row, found in zip(rows, sums(layout.fill(rows)), strict=True):
        expected = [sum(plain(side.tokens)[i - 1, side.tokens[i]] for i in scored_in(side)) for side in row]
        np.testing.assert_allclose(found, np.pad(expected, (0, len(found) - len(row))), rtol=1e-4)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_head_that_skips_targets_has_the_gradients_of_one_that_weighs_them_by_zero(share):
    generator = np.random.default_rng(0)
    hidden, head = (generator.normal(size=(count, 8)).astype(np.float32) for count in (1100, 50))
    targets, weights = (
        generator.integers(50, size=1100),
        generator.random(1100, np.float32) * (generator.random(1100) < share),
    )

    def both(hidden, head, targets, runtime):
        weighted = loss.cross_entropy(loss.Terms(1e-2), runtime, hidden, head, targets, weights)
        return weighted + (weights * loss.log_probs(runtime, hidden, head, targets) ** 2).sum()

    gradient = jax.jit(jax.value_and_grad(both, argnums=(0, 1)), static_argnums=3)
    sparse = gradient(hidden, head, np.where(weights > 0, targets, -1), Runtime(skips_targets=True))
    assert_trees_close(sparse, gradient(hidden, head, targets, Runtime()), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("family", ["llama-tied", "qwen2", "gpt2", "olmo2", "gemma3", "qwen3-moe", "deepseek"])
def test_an_adapter_is_the_same_function_apart_merged_and_in_peft(tmp_path, family):
    import peft

    base, generator = random_model(FAMILIES[family]), np.random.default_rng(1)
    adapter = Adapter.create(base.config, LoraConfig(rank=3, alpha=5), base.token_tables, (3, 9), jax.random.key(0))
    tokens, run = np.arange(1, 40)[None], jax.jit(lambda model, tokens: model.logits(tokens))
    np.testing.assert_array_equal(run(base.with_adapter(adapter), tokens), run(base, tokens))
    model = base.with_adapter(jax.tree.map(lambda x: generator.normal(0, 0.2, x.shape).astype(np.float32), adapter))
    model = jax.tree.map(jax.numpy.asarray, model)
    np.testing.assert_allclose(run(model.merged(), tokens), run(model, tokens), atol=2e-4)
    theirs = exported(base, tmp_path)
    save_adapter(
        as_peft(model, StartingModel(ModelFiles.in_folder(str(tmp_path), "base"), "base")), str(tmp_path / "adapter")
    )
    np.testing.assert_allclose(
        logits(peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")), run(model, tokens), atol=3e-4
    )


@pytest.mark.parametrize(("family", "kernels"), [("gemma3", "off"), ("gemma3", "on"), ("deepseek", "on")])
def test_rows_that_come_and_go_see_only_their_own_tokens(monkeypatch, family, kernels):
    monkeypatch.setenv("MARIN_CPU_KERNELS", kernels)
    model, generator = random_model(FAMILIES[family]), random.Random(0)
    decoder, plain, rows = open_decoder(model, Runtime(), 300), plain_log_probs(model, 300), []
    for _ in range(12):
        keep = generator.sample(range(len(rows)), len(rows) * 2 // 3)
        start = generator.choices(range(VOCAB), k=generator.randint(1, 200))
        prompts = [
            start[: generator.randint(1, len(start))] + generator.choices(range(3), k=n) for n in (0, 0, 1, 50, 50)
        ]
        decoder.regroup(keep, prompts, 1)
        rows = [*(rows[index] for index in keep), *prompts]
        for _ in range(generator.randint(0, 3)):
            decoder.append(tokens := generator.choices(range(VOCAB), k=len(rows)))
            rows = [[*row, token] for row, token in zip(rows, tokens, strict=True)]
        found = jax.nn.log_softmax(decoder.logits)[: len(rows)]
        np.testing.assert_allclose(found, [plain(row)[-1] for row in rows], atol=1e-3)


def test_a_new_cache_is_placed_like_a_used_one_so_that_a_token_is_compiled_once():
    runtime = Runtime()
    model = jax.device_put(random_model(dataclasses.replace(TINY, num_layers=1)), runtime.sharding())
    decoder = open_decoder(model, runtime, 300)
    decoder.regroup([], [[1]], 1)
    new = decoder._cache.keys.committed, decoder._cache.keys.sharding
    decoder.append([2])
    assert (decoder._cache.keys.committed, decoder._cache.keys.sharding) == new


def test_a_group_keeps_its_prompt_once_and_the_cache_grows_when_it_is_full():
    model, prompt = random_model(dataclasses.replace(TINY, num_layers=1)), [*range(90)] * 2
    decoder = open_decoder(model, Runtime(), 300)
    decoder.regroup([], [prompt] * 32, 1)
    assert len({slot for row in decoder._rows for slot in row.slots}) == 179 + 32
    for number in range(70):
        decoder.append([(number + row) % VOCAB for row in range(32)])
    assert decoder._size == 4096
    expected = plain_log_probs(model, 300)(prompt + [(number + 31) % VOCAB for number in range(70)])[-1]
    np.testing.assert_allclose(jax.nn.log_softmax(decoder.logits)[31], expected, atol=1e-3)


def test_padding_moves_no_router():
    def padded(length):
        arrays = random_batch(0, length=8)._replace(segments=np.ones((4, 8), np.int32))
        batch = jax.tree.map(lambda array: np.pad(array, [(0, 0), (0, length - 8)]), arrays)
        config = trainer_config(model=FAMILIES["deepseek"], seq_len=length, num_train_steps=1, is_post_training=True)
        return run_steps(config, Runtime(), lambda number, rows: batch)

    (short, (first,)), (long, (second,)) = padded(8), padded(40)
    assert first == pytest.approx(second, rel=1e-5)
    np.testing.assert_array_equal(short.model.sparse.mlp.router_bias, long.model.sparse.mlp.router_bias)
