"""Against transformers and PyTorch themselves."""

import dataclasses
import json
import math

import jax
import numpy as np
import pytest

from marin_assets import AdamConfig, MarinError
from marin_assets.lm.hf.config import from_hf_config, to_hf_config
from marin_assets.lm.hf.weights import load_hf, save_hf
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime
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

TOKENS = np.random.default_rng(0).integers(VOCAB, size=(2, 300))
our_logits = jax.jit(Transformer.logits)


def their_logits(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor(tokens)).logits.float().numpy()


def exported(model, folder, **options):
    from transformers import AutoModelForCausalLM

    save_hf(model, str(folder), bos_id=None, eos_id=0, **options)
    theirs, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    return theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_both_directions_give_the_logits_of_transformers(tmp_path, family):
    import torch
    from transformers import AutoModelForCausalLM

    model = random_model(FAMILIES[family])
    theirs = exported(model, tmp_path / "ours", shard_bytes=8000)
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 2
    np.testing.assert_allclose(our_logits(model, TOKENS), their_logits(theirs), atol=1e-4)
    assert_trees_close(load_hf(str(tmp_path / "ours")), model, rtol=0)

    torch.manual_seed(0)
    fresh = AutoModelForCausalLM.from_config(theirs.config)
    for name, tensor in fresh.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.4)
        tensor.copy_(tensor.bfloat16())
    expected = their_logits(fresh)
    fresh.bfloat16().save_pretrained(tmp_path / "theirs", max_shard_size="4KB")
    np.testing.assert_allclose(our_logits(load_hf(str(tmp_path / "theirs")), TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    "dropped", [("rope_parameters", "dtype"), ("rope_theta", "rope_scaling", "torch_dtype")], ids=["4", "5"]
)
def test_the_keys_of_each_transformers_version_suffice_by_themselves(tmp_path, dropped):
    from transformers import AutoConfig

    stored = {key: value for key, value in to_hf_config(FAMILIES["llama3"]).items() if key not in dropped}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == {
        "rope_type": "llama3",
        "rope_theta": 500_000,
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 256,
    }
    assert from_hf_config(stored, "it") == FAMILIES["llama3"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "of type 'gpt2'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"hidden_size": None}, "incomplete"),
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"intermediate_size": 32}, r"has the shape \(24, 16\)"),
        ({}, "cut short"),
    ],
)
def test_a_model_that_would_load_wrongly_is_refused(tmp_path, change, message):
    save_hf(random_model(TINY), str(tmp_path), bos_id=None, eos_id=0)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    weights.write_bytes(weights.read_bytes()[: None if change else -1])
    with pytest.raises(MarinError, match=message):
        load_hf(str(tmp_path))


def test_twenty_steps_follow_pytorchs_loss_curve(tmp_path):
    import torch

    config = dataclasses.replace(TINY, hidden_dim=32)
    optimizer = AdamConfig(learning_rate=1e-2, warmup=4)
    model = random_model(config, scale=0.2)
    theirs = exported(model, tmp_path).train()
    decayed = {name: "embed" not in name and "norm" not in name for name, _ in theirs.named_parameters()}
    groups = [
        {
            "params": [p for name, p in theirs.named_parameters() if decayed[name] == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    adam, expected = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), eps=1e-8), []
    for step in range(20):
        for group in adam.param_groups:
            group["lr"] = 1e-2 * ((step + 1) / 5 if step < 4 else 0.55 + 0.45 * math.cos(math.pi * (step - 4) / 16))
        inputs, targets, segments, _ = (torch.tensor(array) for array in random_batch(step % 3))
        is_visible = (segments[:, :, None] == segments[:, None, :]).tril()[:, None]
        logits = theirs(inputs, attention_mask=is_visible).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())
        loss = loss + 1e-3 * logits.logsumexp(-1).square().mean()
        adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adam.step()
        expected.append(loss.item())
    settings = trainer_config(
        model=config, optimizer=optimizer, num_train_steps=20, z_loss_weight=1e-3, microbatch_size=2
    )
    _, rows = run_steps(settings, Runtime(), lambda step, rows: random_batch(step % 3, rows), model)
    assert expected[-1] < expected[0] - 2
    assert [row["loss"] for row in rows] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_real_smollm2():
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors"])
    text = (
        "A language model is trained to predict the next word. Given enough text, it learns grammar, facts and style."
    )
    tokens = np.array([AutoTokenizer.from_pretrained(folder).encode(text)])
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours, expected = our_logits(load_hf(folder), tokens), their_logits(theirs, tokens)
    np.testing.assert_allclose(ours[:, 1:], expected[:, 1:], rtol=0, atol=1e-4)
    # The first position is this model's attention sink, with activations in the tens of thousands. There, f32 rounding
    # moves transformers itself by more than 1e-4, so the yardstick is its own error against f64.
    exact = their_logits(theirs.double(), tokens)[:, 0]
    assert np.abs(ours[:, 0] - exact).max() <= max(1e-4, 2 * np.abs(expected[:, 0] - exact).max())
