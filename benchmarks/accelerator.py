"""Tokens/s and MFU of `llama_150m` and `llama_1b` on this machine's GPUs or TPU, through the real training loop."""

import argparse
import statistics
import tempfile

import jax
import numpy as np

import marin_assets
from marin_assets.lm.estimates import training_flops_per_token
from marin_assets.lm.forward import Batch
from marin_assets.training.config import TrainerConfig
from marin_assets.training.hooks import Hooks
from marin_assets.training.loop import train
from marin_assets.training.metrics import read_metrics
from marin_assets.training.objective import NextToken
from marin_assets.training.runtime import choose_runtime, describe_devices, peak_flops
from marin_assets.training.step import Trainer

VOCAB_SIZE = 128_256
DOCUMENT_TOKENS = 600
SEQUENCES_PER_DEVICE = {"llama_150m": 64, "llama_1b": 8, "llama_nano": 1}


def measure(name: str, steps: int) -> str:
    model = getattr(marin_assets, name)
    config = TrainerConfig(
        model=model,
        vocab_size=VOCAB_SIZE,
        optimizer=marin_assets.AdamConfig(),
        batch_size=SEQUENCES_PER_DEVICE[name] * jax.device_count(),
        seq_len=model.max_seq_len,
        num_train_steps=steps,
        precision="bf16",
    )

    def batches(number: int, rows: list[int]) -> Batch:
        generator, shape = np.random.default_rng(number), (len(rows), config.seq_len)
        inputs, targets = generator.integers(VOCAB_SIZE, size=(2, *shape), dtype=np.int32)
        segments = np.cumsum(generator.random(shape) < 1 / DOCUMENT_TOKENS, axis=1, dtype=np.int32)
        return Batch(inputs, targets, segments, np.ones(shape, np.float32))

    runtime = choose_runtime(config)
    with tempfile.TemporaryDirectory() as folder:
        hooks = Hooks(evaluation_at=lambda step: None)
        train(Trainer(config, NextToken(batches, config.seq_len), runtime), folder, hooks)
        speed = statistics.median(row["tokens_per_second"] for row in read_metrics(folder)[2:])
    mfu = speed * training_flops_per_token(model, VOCAB_SIZE, config.seq_len) / peak_flops(runtime)
    return f"| `{name}` | {describe_devices(runtime)} | {runtime.attention} | {speed:,.0f} | {mfu:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SEQUENCES_PER_DEVICE)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    if jax.default_backend() == "cpu" and not arguments.models:
        raise SystemExit("JAX finds no accelerator. `--models llama_nano` tries this script on the CPU.")
    rows = [measure(name, arguments.steps) for name in arguments.models or ["llama_150m", "llama_1b"]]
    print("| Model | Devices | Attention | Tokens/s | MFU |\n|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
