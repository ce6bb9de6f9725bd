"""Large runs, through XLA's real compilers. docs/devices.md has the figures, which `-s` prints."""

import functools
import json
import subprocess
import sys

import pytest

from marin_assets_tests.accelerators.conftest import GIB, assert_all_fit, needs_gpu_compiler, needs_tpu_compiler
from marin_assets_tests.support.project import CHECKOUT

pytestmark = [pytest.mark.slow, needs_gpu_compiler]


@functools.cache
def figures(name):
    command = [sys.executable, "-m", "marin_assets_tests.accelerators.programs", name]
    process = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-3000:]
    found = json.loads(process.stdout.splitlines()[-1])
    print(
        name,
        {
            key: f"{value / GIB:.3f} GiB" if type(value) is int and value > 9999 else value
            for key, value in found.items()
        },
    )
    if name != "token":
        assert found["estimate"] == pytest.approx(found["memory"], rel=0.25)
    return found


def test_a_sparse_model_of_16b_fits_one_host():
    assert figures("sparse")["kernels"] == ["flash", "grouped"]
    assert figures("sparse")["memory"] <= 60 * GIB


def test_on_32_hosts_only_gradients_cross_hosts_they_overlap_with_products_and_muon_adds_little():
    adam, muon = figures("adam"), figures("muon")
    assert 8_030_261_248 * 2 / 8 < adam["cross_host"] <= 6 * GIB
    assert adam["overlaps"] and min(adam["overlaps"]) >= 1
    assert adam["traffic"] < muon["traffic"] <= 2 * adam["traffic"]
    assert muon["cross_host"] == pytest.approx(adam["cross_host"], rel=0.01)


def test_a_generated_token_moves_no_weights():
    assert figures("token")["traffic"] <= 0.05 * GIB


@pytest.mark.parametrize("name", ["long", "new-axes"])
def test_no_array_grows_as_the_square_of_a_long_context(name):
    assert figures(name)["squares"] == 0
    assert figures(name)["memory"] < 60 * GIB


def test_an_8b_model_is_post_trained_on_one_host(compiled):
    entries = compiled("runs.py", RUNS="sft lora dpo grpo")
    assert list(entries) == ["sft", "lora", "dpo", "grpo"]
    assert_all_fit(entries)
    assert all("memory_per_device" in entries[name]["estimate"] for name in ("lora", "dpo", "grpo"))
    assert entries["grpo"]["token_collective_bytes"] < 0.1 * GIB


@pytest.mark.parametrize("accelerator", ["gpu", pytest.param("tpu", marks=needs_tpu_compiler)])
def test_the_large_recipes_fit(compiled, accelerator):
    entries = compiled("dclm_1b_1x", "marin_8b", ACCELERATOR=accelerator)
    assert len(entries) == 2
    assert_all_fit(entries)


@needs_tpu_compiler
def test_a_sparse_model_with_every_new_axis_fits_two_tpu_slices(compiled):
    assert_all_fit(compiled("runs.py", RUNS="tpu"))


def test_plan_says_in_words_what_does_not_fit_or_compile_or_cannot_be_known_yet(project, small_tokenizer):
    project.write("text.txt", "Some text.")
    code = f"""
        from marin_assets import *

        def broken(model, batch):
            return model.log_probs(batch).sum()

        def weighted(model, batch, *, table):
            return -model.log_probs(batch)

        def build():
            text = tokenized("text", "text.txt", {str(small_tokenizer)!r}, "dev")
            tiny = dict(model=LlamaConfig(64, 16, 16, 1, 1, 1), datasets={{text: 1}}, num_train_steps=1, batch_size=2)
            gpu = dict(resources=ResourceConfig.with_gpu("RTX4090"), precision="bf16")
            large = dict(model=LlamaConfig(64, 16, 1 << 17, 1, 1, 1), batch_size=1024)
            return [
                train_lm("cpu", "dev", **tiny),
                train_lm("any", "dev", **tiny, resources=ResourceConfig.with_gpu()),
                train_lm("large", "dev", **tiny | large, **gpu),
                train_lm("broken", "dev", **tiny, **gpu, objective=CustomObjective(broken)),
                train_lm("later", "dev", **tiny, **gpu, objective=CustomObjective(weighted, dict(table=text))),
            ]
    """
    project.write("exp.py", code)
    output = project.cli("plan", "exp.py", "--compile", status=1)
    print(output)
    said = {part.partition("@")[0].removeprefix("users/tester/"): part for part in output.split("build    ")}
    assert "not compiled: it runs on a CPU" in said["cpu"]
    assert "its kind of GPU is left open" in said["any"] and "compiled for an H100" in said["any"]
    assert "warning" not in said["any"]
    assert said["large"].count("it will not fit into the 21 GiB") == 1 and "compiled: a chip holds" in said["large"]
    assert "it does not compile" in said["broken"] and "broken returned a loss of shape ()" in said["broken"]
    assert "not compiled: its code reads text" in said["later"]
    assert not (project.root / "store").exists()
