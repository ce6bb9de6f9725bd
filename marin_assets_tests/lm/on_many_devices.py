"""Run by test_sharding.py in a process of its own, because JAX fixes its number of devices when it starts."""

import dataclasses
import json
import sys

import jax
import numpy as np

from marin_assets import CustomModel, LoraConfig, MeshConfig, MuonConfig, llama_8b
from marin_assets.accelerators import Hardware
from marin_assets.inference.config import SamplingSettings
from marin_assets.inference.placement import generation_runtime
from marin_assets.inference.sampling import generate
from marin_assets.lm import loss
from marin_assets.lm.config.mesh import MeshShape
from marin_assets.lm.dispatch import apply_experts
from marin_assets.lm.estimates import count_parameters
from marin_assets.lm.sharding import Runtime, make_mesh
from marin_assets.training.memory import estimate_memory
from marin_assets.training.parallelism import Parallelism
from marin_assets.training.runtime import choose_runtime
from marin_assets_tests.lm import examples
from marin_assets_tests.lm.examples import FAMILIES, lowered_step, run_steps, trainer_config

MESHES = {
    "one": (MeshConfig(), 1, 1),
    "data": (MeshConfig(data=8), 8, 1),
    "fsdp": (MeshConfig(), 8, 1),
    "tensor": (MeshConfig(tensor=8), 8, 1),
    "all": (MeshConfig(data=2, tensor=2), 8, 1),
    "slices": (MeshConfig(tensor=2), 8, 2),
    "sequence": (MeshConfig(sequence=4), 8, 1),
    "sequence and tensor": (MeshConfig(sequence=2, tensor=2), 8, 2),
    "expert": (MeshConfig(expert=4), 8, 1),
    "expert and sequence": (MeshConfig(expert=2, sequence=2, tensor=2), 8, 1),
}
MODELS = {
    "llama": {"model": dataclasses.replace(FAMILIES["qwen2"], num_heads=8, num_layers=1), "z_loss_weight": 1e-3},
    "sparse": {
        "model": dataclasses.replace(FAMILIES["deepseek"], num_layers=2),
        "optimizer": MuonConfig(),
        "microbatch_size": 8,
    },
    "custom": {"model": CustomModel(examples.Bigram)},
    "layers": {"model": CustomModel(examples.Attender), "freeze": ["embedding"], "optimizer": MuonConfig()},
    "gemma3": {"model": dataclasses.replace(FAMILIES["gemma3"], num_layers=2), "freeze": ["embedding"]},
    "gpt2": {"model": dataclasses.replace(FAMILIES["gpt2"], num_layers=1, hidden_dim=16), "microbatch_size": 8},
}


def quiet(text):
    assert "failed" not in text, text


def losses(model, *meshes):
    """With `+gpu`, the devices take every path that GPUs would, with the kernels in the interpreter."""
    results = {}
    for name in meshes:
        mesh, devices, slices = MESHES[name.partition("+")[0]]
        function = examples.cross_entropy if "+objective" in name else None
        hardware = Hardware("gpu", devices, devices // slices, slices, memory=1 << 30) if "+gpu" in name else None
        config = trainer_config(batch_size=16, num_train_steps=5, mesh=mesh, remat=slices > 1, **MODELS[model])
        runtime = choose_runtime(config, jax.devices()[:devices], slices, quiet, hardware=hardware)
        state, rows = run_steps(config, runtime, function=function)
        leaves = jax.tree.leaves(state)
        share = sum(leaf.addressable_shards[0].data.size for leaf in leaves) / sum(leaf.size for leaf in leaves)
        results[name] = {"curve": [row[key] for row in rows for key in ("loss", "grad_norm")], "share": share}
    return results


def crowded_experts():
    """The largest error of the output and each gradient, when nearly all tokens want one device's experts."""
    generator = np.random.default_rng(0)
    shapes = (8, 6, 16), (8, 6, 2), (16, 16, 16), (16, 16, 16), (16, 16, 16)
    arrays = [generator.normal(size=shape, scale=0.3).astype("float32") for shape in shapes]
    chosen = np.broadcast_to(np.array([2, 3]), (8, 6, 2)).copy()
    chosen[0, :, 1] = 15

    def results(runtime):
        def total(x, weights, *experts):
            return jax.numpy.sin(apply_experts(x, chosen, weights, experts, runtime)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(total, range(5)))(*arrays))

    mesh = make_mesh(MeshShape(expert=8), jax.devices())
    split = results(Runtime(mesh, "gpu", experts="grouped", interprets=True))
    return [float(np.abs(np.asarray(a) - np.asarray(b)).max()) for a, b in zip(split, results(Runtime()), strict=True)]


def uneven_tokens():
    """The largest error of the loss and each gradient, when the devices along the sequence do not divide the tokens."""
    generator = np.random.default_rng(0)
    arrays = [generator.normal(size=shape).astype("float32") for shape in [(16, 12), (11, 12)]]
    targets, weights = generator.integers(-1, 11, size=16), generator.random(16, "float32")

    def results(runtime):
        runtime = dataclasses.replace(runtime, skips_targets=True)

        def total(*arrays):
            weighted = loss.cross_entropy(loss.Terms(0.1), runtime, *arrays, targets, weights)
            return weighted + weights @ loss.log_probs(runtime, *arrays, targets)

        return jax.tree.leaves(jax.jit(jax.value_and_grad(total, (0, 1)))(*arrays))

    split = results(Runtime(make_mesh(MeshShape(fsdp=2, sequence=3), jax.devices()[:6]), "gpu", interprets=True))
    return [float(np.abs(np.asarray(a) - np.asarray(b)).max()) for a, b in zip(split, results(Runtime()), strict=True)]


def generated():
    """From a model with an adapter, on one device and in groups of two."""
    model = dataclasses.replace(FAMILIES["qwen2"], num_layers=2)
    config = trainer_config(model=model, batch_size=8, num_train_steps=2, lora=LoraConfig(), adapted_tokens=(3,))
    hardware = Hardware("gpu", 8, 8, memory=20 * count_parameters(model, config.vocab_size))
    runtime = choose_runtime(config, jax.devices(), log=quiet, hardware=hardware)
    weights = run_steps(config, runtime)[0].model

    def tokens(weights, runtime):
        prompts, settings = [[3, 5, 7][: 1 + number % 3] for number in range(6)], SamplingSettings(max_tokens=6)
        return [row.tokens for row in generate(weights, prompts, runtime, settings, window=16, is_end=lambda _: False)]

    alone = tokens(jax.device_put(weights, jax.devices()[0]), Runtime())
    return {
        "one": alone,
        "eight": tokens(weights, runtime),
        "tensor": generation_runtime(weights, runtime).shards("heads"),
    }


def large_model():
    config = trainer_config(
        model=llama_8b,
        vocab_size=128_256,
        batch_size=64,
        seq_len=4096,
        precision="bf16",
        remat=True,
        mesh=MeshConfig(tensor=4),
    )
    runtime = choose_runtime(config, log=lambda text: None)
    memory = lowered_step(config, runtime).compile().memory_analysis()
    estimate = estimate_memory(config, runtime.hardware, Parallelism(MeshShape(fsdp=16, tensor=4), remat=True))
    tpu = dataclasses.replace(runtime, platform="tpu", attention="splash")
    return {
        "state": memory.argument_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
        "estimate": estimate.total,
        "allocated": sum(array.nbytes for array in jax.live_arrays()),
        "tpu_kernels": lowered_step(config, tpu).as_text().count("tpu_custom_call"),
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64 if sys.argv[1] == "large_model" else 8)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
