"""Against transformers and PyTorch themselves."""

import dataclasses
import json
import math
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from marin_assets import AdamConfig, CustomOptimizer, LlamaConfig, MarinError, generate
from marin_assets.artifacts.graph.recipe import KnownFiles
from marin_assets.inference.config import SamplingSettings
from marin_assets.inference.language_model import LanguageModel
from marin_assets.inference.model_files import ModelFiles
from marin_assets.lm.any_model import weights_of
from marin_assets.lm.hf.config import from_hf_config, to_hf_config
from marin_assets.lm.hf.weights import load_hf, save_hf
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime
from marin_assets.steps.sources.model_corrections import EXPORTED_FAMILY
from marin_assets_tests.lm.examples import (
    FAMILIES,
    TINY,
    VOCAB,
    assert_trees_close,
    plain_descent,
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
        is_gain = re.search(r"(norm|ln_.)\.weight", name) and family != "gemma3"
        tensor.normal_(1.0 if is_gain else 0.0, 0.4)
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
        ({"model_type": "mamba"}, "of type 'mamba'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types="),
        ({"tie_word_embeddings": True}, "a head that is not its embedding"),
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


SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 300, "vocab_size": VOCAB, "initializer_range": 0.4}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
YARN = {"type": "yarn", "factor": 3.0, "original_max_position_embeddings": 100}
WRITTEN_BY_OTHERS = {
    "no window": {"model_type": "mistral", "sliding_window": None},
    "listed layers": {"model_type": "gemma3_text", "sliding_window": 5, "head_dim": 8}
    | {"layer_types": ["full_attention", "sliding_attention"], "rope_scaling": YARN | {"rope_type": "yarn"}},
    "every second layer sparse": {"model_type": "qwen3_moe", "decoder_sparse_step": 2, **EXPERTS},
    "yarn added by hand": {"model_type": "qwen2", "rope_parameters": {"rope_type": "default"}, "rope_theta": 1e3}
    | {"rope_scaling": YARN | {"truncate": False, "attention_factor": 1.2, "beta_fast": 4}, "num_attention_heads": 2},
}


@pytest.mark.parametrize("case", WRITTEN_BY_OTHERS)
def test_a_config_with_few_keys_means_what_it_means_to_transformers(tmp_path, case):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    stored = json.dumps(SIZES | WRITTEN_BY_OTHERS[case])
    (tmp_path / "config.json").write_text(stored)
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    theirs.save_pretrained(tmp_path)
    in_full = load_hf(str(tmp_path))
    (tmp_path / "config.json").write_text(stored)
    assert load_hf(str(tmp_path)).config == in_full.config
    np.testing.assert_allclose(our_logits(in_full, TOKENS), their_logits(theirs), atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("version", [4, 5])
def test_every_config_comes_back_from_the_keys_of_either_version(family, version):
    dropped = (
        ("rope_parameters", "layer_types") if version == 4 else ("rope_theta", "rope_scaling", "rope_local_base_freq")
    )
    stored = {key: value for key, value in to_hf_config(FAMILIES[family]).items() if key not in dropped}
    assert from_hf_config(json.loads(json.dumps(stored)), "it") == FAMILIES[family]


def test_gemmas_layer_types_and_their_pattern_are_one_config():
    stored = {key: value for key, value in to_hf_config(FAMILIES["gemma3"]).items() if key != "sliding_window_pattern"}
    assert from_hf_config(stored, "it") == FAMILIES["gemma3"]


def test_a_tokenizer_may_have_special_tokens_that_the_model_lacks_until_one_is_used(tmp_path, small_tokenizer):
    from transformers import AutoTokenizer

    def files(token, is_special):
        tokenizer = AutoTokenizer.from_pretrained(small_tokenizer)
        tokenizer.add_tokens([token], special_tokens=is_special)
        tokenizer.save_pretrained(tmp_path)
        return ModelFiles.in_folder(str(tmp_path), "it")

    save_hf(Transformer(TINY, 320, jax.random.key(0)), str(tmp_path), bos_id=None, eos_id=0)
    model = LanguageModel.load(files("<image>", is_special=True), Runtime())
    assert model.tokenizer.vocab_size == 321
    with pytest.raises(MarinError, match="has the token 320, and the model knows only 320"):
        model.complete([[5, 320]], SamplingSettings())
    with pytest.raises(MarinError, match="has the token 320"):
        model.choose([[5]], [[320]])
    with pytest.raises(MarinError, match="knows 320 tokens, and its own tokenizer has 321"):
        files("ordinary", is_special=False).tokenizer()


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
@pytest.mark.parametrize("family", ["gpt2", "mistral", "olmo2", "gemma3", "qwen3-moe"])
def test_a_family_trains_on_the_gradient_that_pytorch_finds(tmp_path, family):
    import torch

    config = FAMILIES[family]
    config = dataclasses.replace(config, balance_loss_weight=0) if family == "qwen3-moe" else config
    model, batch = random_model(config, scale=0.3), random_batch(0)
    batch = batch._replace(segments=np.zeros_like(batch.segments))
    theirs = exported(model, tmp_path / "before")
    logits = theirs(torch.tensor(batch.inputs)).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(batch.targets).flatten().long()).backward()
    torch.optim.SGD(theirs.parameters(), lr=1).step()
    theirs.save_pretrained(tmp_path / "after")
    settings = trainer_config(
        model=config, optimizer=CustomOptimizer(plain_descent), num_train_steps=1, microbatch_size=2
    )
    state, _ = run_steps(settings, Runtime(remat=True), lambda step, rows: batch, model)
    assert_trees_close(weights_of(state.model), weights_of(load_hf(str(tmp_path / "after"))), atol=2e-5)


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


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "different"])
def test_a_tied_model_may_store_its_matrix_under_either_name(tmp_path, stored):
    from safetensors.numpy import load_file, save_file
    from transformers import AutoModelForCausalLM

    save_hf(random_model(dataclasses.replace(TINY, tie_word_embeddings=True)), str(tmp_path), bos_id=None, eos_id=0)
    tensors, embedding = load_file(path := tmp_path / "model.safetensors"), "model.embed_tokens.weight"
    if stored != "embedding":
        matrix = tensors.pop(embedding) if stored == "head" else tensors[embedding]
        tensors["lm_head.weight"] = matrix + (stored == "different")
    save_file(tensors, path, metadata={"format": "pt"})
    files = KnownFiles(list(map(str, tmp_path.iterdir())))
    corrections = generate("a", tmp_path, "a.txt", "dev").recipe.corrections_since(1, lambda: files)
    assert len(corrections) == (stored == "different")
    if not corrections:
        expected = their_logits(AutoModelForCausalLM.from_pretrained(tmp_path))
        np.testing.assert_allclose(our_logits(load_hf(str(tmp_path)), TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("parts", "model_type"),
    [
        ({"has_qk_norm": True}, "qwen3"),
        ({"has_qkv_bias": True}, "qwen2"),
        ({"init_scale": 0.02}, "llama"),
        ({"has_qk_norm": True, "has_qkv_bias": True}, None),
        ({"is_gated": False}, "arcee"),
    ],
)
def test_a_subclass_is_exported_as_the_family_whose_parts_it_has(tmp_path, parts, model_type):
    config = dataclasses.dataclass(frozen=True)(type("Mine", (LlamaConfig,), parts))(**vars(TINY))
    if model_type is None:
        with pytest.raises(MarinError, match="Mine has other parts than LlamaConfig"):
            trainer_config(model=config)
        return
    theirs = exported(model := random_model(config), tmp_path)
    assert theirs.config.model_type == model_type
    np.testing.assert_allclose(our_logits(model, TOKENS), their_logits(theirs), atol=1e-4)
    assert EXPORTED_FAMILY.can_affect(SimpleNamespace(model=config), KnownFiles([])) == (model_type != "llama")
