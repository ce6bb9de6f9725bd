"""Download TinyStories, tokenize it, and train Grug. On a CPU this is a smoke test of one step."""

import os
import sys

from marin_assets import (
    AdamConfig,
    ArtifactStep,
    MarinError,
    ResourceConfig,
    StepRunner,
    grug_30m,
    hf_download,
    marin_tokenizer,
    tokenized,
    train_lm,
)

DATA_VERSION = "2026.12.25"
DEVICES = {
    "cpu": ResourceConfig.with_cpu(),
    "gpu": ResourceConfig.with_gpu(cpu=8, ram="32g"),
    "tpu": ResourceConfig.with_tpu("v6e-4", cpu=8, ram="32g"),
}


def setting(name: str, default: int) -> int:
    if not (text := os.environ.get(name) or str(default)).isdecimal():
        raise MarinError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def build() -> ArtifactStep:
    if (accelerator := os.environ.get("ACCELERATOR") or "cpu") not in DEVICES:
        raise MarinError(f"ACCELERATOR must be cpu, gpu or tpu, not {accelerator!r}")
    is_smoke = accelerator == "cpu"
    data, steps = "tiny-stories" + "-sample" * is_smoke, setting("TINY_STORIES_STEPS", 1 if is_smoke else 2000)

    raw = hf_download(
        name=f"raw/{data}",
        hf_id="roneneldan/TinyStories",
        revision="f54c09fd23315a6f9c86f9dc80f725de7d8f9c64",
        urls_glob="data/*.parquet",
        sample_count=1000 if is_smoke else None,
        version=DATA_VERSION,
    )
    tokens = tokenized(
        name=f"tokenized/{data}",
        source=raw / "data/train-*",
        validation=raw / "data/validation-*",
        tokenizer=marin_tokenizer,
        version=DATA_VERSION,
    )
    return train_lm(
        name=f"checkpoints/tiny-stories-{accelerator}-{steps}-steps",
        version="dev",
        model=grug_30m,
        optimizer=AdamConfig(learning_rate=6e-4, warmup=200, decay=0.2),
        z_loss_weight=1e-4,
        datasets={tokens: 1.0},
        batch_size=8 if is_smoke else 128,
        num_train_steps=steps,
        max_eval_batches=1 if is_smoke else 8,
        precision="f32" if is_smoke else "bf16",
        wandb=not is_smoke,
        run_id=os.environ.get("GRUG_RUN_ID") or None,
        resources=DEVICES[accelerator],
    )


if __name__ == "__main__":
    try:
        print(*StepRunner().run([build()]))
    except MarinError as error:
        sys.exit(f"error: {error}")
