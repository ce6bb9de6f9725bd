"""The smaller shipped recipes for accelerators, and the estimate of memory over many kinds of run, by the compiler."""

import json

import pytest

from marin_assets_tests.accelerators.conftest import (
    assert_all_fit,
    compiled,  # noqa: F401
    needs_gpu_compiler,
    needs_tpu_compiler,
)

pytestmark = needs_gpu_compiler
SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "max_position_embeddings": 8192,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
VARIED = """
    import dataclasses
    from marin_assets import *
    from runs import SPARSE_16B, h100s, pretraining

    gpus, replace = ResourceConfig.with_gpu, dataclasses.replace
    GEMMA = Gemma3Config(8192, 2560, 10240, 8, 4, 34, head_dim=256, sliding_window=1024)
    EXPERTS = dict(num_experts=128, experts_per_token=8, expert_dim=768)
    QWEN = Qwen3MoeConfig(4096, 2048, 6144, 32, 4, 12, head_dim=128, **EXPERTS)
    LLAMA_70B = replace(llama_8b, hidden_dim=8192, intermediate_dim=28672, num_heads=64, num_layers=80)
    RUNS = [
        (h100s(1), 128, llama_8b, {}),
        (h100s(1), 64, llama_8b, dict(microbatch_size=8, ema_decay=0.99)),
        (h100s(1), 32, llama_8b, dict(mesh=MeshConfig(tensor=4))),
        (h100s(4), 8, llama_8b, dict(seq_len=131072, mesh=MeshConfig(sequence=8))),
        (h100s(32), 256, LLAMA_70B, {}),
        (h100s(1), 16, GEMMA, {}),
        (h100s(1), 32, SPARSE_16B, dict(mesh=MeshConfig(expert=8))),
        (gpus("A100-80G", 8), 16, QWEN, dict(optimizer=MuonConfig())),
        (gpus("A100", 4), 64, Gpt2Config(1024, 1024, 4096, 16, 16, 24), {}),
        (gpus("L40S", 4), 16, llama_1b, dict(freeze=["embedding", "*.attention.*"])),
        (gpus("A6000", 2), 8, llama_1b, dict(precision="f32")),
        (gpus("RTX4090", 2), 4, llama_1b, {}),
        (gpus("RTX5090"), 16, llama_300m, {}),
        (gpus("B200", 8), 64, llama_8b, {}),
    ]

    def build():
        return [pretraining(f"run-{number}", *run[:3], **run[3]) for number, run in enumerate(RUNS)][PART::2]
"""


@pytest.mark.parametrize(
    "devices",
    [["h100x1", "h100x8"], ["gb200x1", "gb200x4"], pytest.param(["v5litepod-16", "v6e-4"], marks=needs_tpu_compiler)],
)
def test_the_smoke_launcher_fits_each_of_its_devices(project, compiled, devices):  # noqa: F811
    code = f"""
        from marin_assets.experiments import train_tiny_model

        def build():
            return [train_tiny_model.build(data, on) for data in ("wikitext", "fineweb-edu") for on in {devices}]
    """
    project.write("launcher.py", code)
    assert_all_fit(compiled("launcher.py"))


@pytest.mark.parametrize("accelerator", ["gpu", pytest.param("tpu", marks=needs_tpu_compiler)])
@pytest.mark.parametrize("template", ["tiny-stories", "speech-asr", "chat"])
def test_a_template_fits(project, hub, compiled, template, accelerator, monkeypatch):  # noqa: F811
    hub.commit("HuggingFaceTB/SmolLM2-135M-Instruct", {"config.json": json.dumps(SMOLLM2).encode()}, kind="model")
    project.cli("new", "mine", "--template", template)
    monkeypatch.chdir(project.root / "mine")
    assert_all_fit(compiled("launch.py", ACCELERATOR=accelerator))


@pytest.mark.parametrize("part", [0, 1])
def test_the_estimate_is_within_a_quarter_of_the_compiler(project, compiled, part):  # noqa: F811
    project.write("varied.py", VARIED.replace("PART", str(part)))
    assert_all_fit(compiled("varied.py"))
