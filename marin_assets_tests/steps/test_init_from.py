import dataclasses
import shutil

import pytest

from marin_assets import AdamConfig, CustomModel, CustomOptimizer, tokenized
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.lm.hf.weights import load_hf
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.lm import examples
from marin_assets_tests.steps.test_train import MODEL, checkpoint
from marin_assets_tests.support.project import VERSION

FROZEN = {"optimizer": AdamConfig(learning_rate=1e-30), "num_train_steps": 1, "model": None, "seq_len": 128}


@pytest.fixture
def pretrained(project, small_tokenizer):
    """A Qwen that transformers saved in shards, with more rows than its tokenizer has tokens."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=384, num_hidden_layers=1, max_position_embeddings=128, **sizes)
    transformers.Qwen2ForCausalLM(config).save_pretrained("pretrained", max_shard_size="8KB")
    shutil.copytree(small_tokenizer, "pretrained", dirs_exist_ok=True)
    return project.root / "pretrained"


@pytest.mark.slow
def test_from_a_hub_id_a_folder_and_a_handle(project, cache, hub, pretrained):
    hub.commit_folder("org/model", pretrained, kind="model")
    from_hub = checkpoint({cache: 1}, "hub", init_from="org/model", **FROZEN)
    others = [
        checkpoint({cache: 1}, name, init_from=origin, **FROZEN)
        for name, origin in [("a", pretrained), ("b", from_hub)]
    ]
    project.build(*others)
    for handle in (from_hub, *others):
        examples.assert_trees_close(load_hf(f"{project.path(handle)}/hf"), load_hf(str(pretrained)), atol=1e-20)
    next(pretrained.glob("*.safetensors")).write_bytes(b"changed")
    assert ".safetensors changed" in project.error(others[0])


def test_an_origin_that_does_not_suit_the_run_is_refused(project, cache, gpt2, pretrained):
    other = tokenized("tokenized/b", "train.jsonl", gpt2, VERSION)
    assert "not tokenized with the tokenizer of" in project.error(
        checkpoint({other: 1}, init_from=pretrained, **FROZEN)
    )
    assert "model is a LlamaConfig" in project.error(checkpoint({cache: 1}, init_from=pretrained, model=MODEL))
    wider = dataclasses.replace(load_hf(str(pretrained)).config, intermediate_dim=32)
    assert "model.intermediate_dim is 32" in project.error(checkpoint({cache: 1}, init_from=pretrained, model=wider))


@pytest.mark.slow
def test_a_users_model_and_optimizer_train_in_stages_sample_and_go_on(project, cache, small_tokenizer):
    project.write("other.txt", "zzz zzz zzz\n" * 200)
    other = tokenized("tokenized/b", "other.txt", small_tokenizer, VERSION)
    settings = {"model": CustomModel(examples.Bigram, {"width": 16}), "seq_len": 32}
    optimizer = CustomOptimizer(examples.fading_lion, {"rate": 0.03})
    stages = [(0, {cache: 1}), (0.5, {other: 1})]
    first = checkpoint(stages, optimizer=optimizer, num_train_steps=None, num_train_epochs=2, **settings)
    second = checkpoint({other: 1}, "next", init_from=first, num_train_steps=1, **settings)
    project.build(second)
    windows = sum(-(-project.folder(handle).record().summary["train_tokens"] // 32) for handle in (cache, other))
    losses = [row["loss"] for row in read_metrics(str(project.path(first)))]
    switch = round(len(losses) / 2)
    assert len(losses) == -(-2 * windows // 4)
    assert losses[switch] > losses[switch - 1] + 2
    assert project.folder(second).record().summary["first_loss"] == pytest.approx(losses[-1], abs=0.1)
    assert Tokenizer.from_folder(str(project.path(first))).vocab_size == 320
    assert set(project.cli_json("sample", "next", "--prompt", "z", "--temperature", 0)[0]["text"]) <= set("z ")
