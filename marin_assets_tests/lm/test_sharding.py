import json
import subprocess
import sys

import pytest

from marin_assets_tests.support.project import CHECKOUT


def on_many_devices(*arguments):
    command = [sys.executable, "-m", "marin_assets_tests.lm.on_many_devices", *arguments]
    process = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    ("model", "shares"),
    [
        ("llama", {"data": 1, "fsdp": 0.15, "tensor": 0.75, "all": 0.45, "slices": 0.45, "fsdp+objective": 0.15}),
        ("llama", {"sequence+objective+gpu": 0.15, "sequence and tensor+gpu": 0.45}),
        ("layers", {"sequence and tensor+objective+gpu": 0.55}),
        ("gemma3", {"all+objective": 0.5, "sequence+gpu": 0.2}),
        ("gpt2", {"all+objective": 0.5}),
        ("sparse", {"all": 0.45, "expert+gpu": 0.2, "expert and sequence": 0.3}),
        ("custom", {"fsdp": 0.15, "all": 0.55}),
    ],
)
@pytest.mark.slow
def test_eight_devices_give_the_losses_of_one_and_each_holds_only_its_share(model, shares):
    results = on_many_devices("losses", model, "one", *shares)
    for name, share in shares.items():
        assert results[name]["curve"] == pytest.approx(results["one"]["curve"], rel=2e-5), name
        assert results[name]["share"] <= share, name


@pytest.mark.slow
def test_no_token_is_dropped_when_all_want_the_experts_of_one_device():
    assert max(on_many_devices("crowded_experts")) < 1e-5


@pytest.mark.slow
def test_a_pass_may_have_a_length_that_the_sequence_axis_does_not_divide():
    assert max(on_many_devices("uneven_tokens")) < 1e-5


@pytest.mark.slow
def test_weights_that_are_laid_out_for_generation_give_the_tokens_of_one_device():
    result = on_many_devices("generated")
    assert (result["eight"], result["tensor"]) == (result["one"], 2)


@pytest.mark.slow
def test_an_8b_step_compiles_for_64_devices_without_allocating():
    result = on_many_devices("large_model")
    print({name: f"{value / 2**30:.2f} GiB" for name, value in result.items() if value > 2**20})
    assert result["state"] == pytest.approx(12 * 8_030_261_248 / 64, rel=0.01)
    assert result["allocated"] < 2**20
    assert result["state"] + result["temporary"] < 16 * 2**30
    assert 0.5 < result["estimate"] / (result["state"] + result["temporary"]) < 2
    assert result["tpu_kernels"] >= 3
