"""Run by test_sharding.py in a process of its own, because JAX fixes its number of devices when it starts."""

import dataclasses
import json
import sys

import jax

from marin_assets import CustomModel, MeshConfig, MuonConfig, llama_8b
from marin_assets.training.memory import estimate_memory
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
}
MODELS = {
    "llama": {"model": dataclasses.replace(FAMILIES["qwen2"], num_heads=8, num_layers=1), "z_loss_weight": 1e-3},
    "sparse": {
        "model": dataclasses.replace(FAMILIES["deepseek"], num_layers=2),
        "optimizer": MuonConfig(),
        "microbatch_size": 8,
    },
    "custom": {"model": CustomModel(examples.Bigram)},
    "layers": {"model": CustomModel(examples.Attender), "freeze": ["embedding"]},
    "gemma3": {"model": dataclasses.replace(FAMILIES["gemma3"], num_layers=2), "freeze": ["embedding"]},
    "gpt2": {"model": dataclasses.replace(FAMILIES["gpt2"], num_layers=1, hidden_dim=16), "microbatch_size": 8},
}


def losses(model, meshes):
    results = {}
    for name in meshes:
        mesh, devices, slices = MESHES[name.removesuffix("+objective")]
        function = examples.cross_entropy if name.endswith("+objective") else None
        config = trainer_config(batch_size=16, num_train_steps=5, mesh=mesh, remat=name == "slices", **MODELS[model])
        runtime = choose_runtime(config, jax.devices()[:devices], slices, log=lambda text: None)
        state, rows = run_steps(config, runtime, function=function)
        leaves = jax.tree.leaves(state)
        share = sum(leaf.addressable_shards[0].data.size for leaf in leaves) / sum(leaf.size for leaf in leaves)
        results[name] = {"curve": [row[key] for row in rows for key in ("loss", "grad_norm")], "share": share}
    return results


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
    estimate = estimate_memory(config, llama_8b, 128_256, platform="cpu", mesh_shape=(1, 1, 16, 4), remat=True)
    tpu = dataclasses.replace(runtime, platform="tpu", attention="splash")
    return {
        "state": memory.argument_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
        "estimate": estimate.total,
        "allocated": sum(array.nbytes for array in jax.live_arrays()),
        "tpu_kernels": lowered_step(config, tpu).as_text().count("tpu_custom_call"),
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64 if sys.argv[1] == "8b" else 8)
    print(json.dumps(large_model() if sys.argv[1] == "8b" else losses(sys.argv[1], sys.argv[2:])))
