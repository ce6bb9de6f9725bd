"""Speech recognition as language modelling: Grug learns to continue a clip's Mimi codes with its transcript.

On a CPU this is a smoke test of one step on 20 clips, so its transcripts are noise.
"""

import os
import sys

from marin_assets import (
    AdamConfig,
    ArtifactStep,
    GrugConfig,
    MarinError,
    ResourceConfig,
    StepRunner,
    encode_audio,
    hf_download,
    split_documents,
    tokenized,
    train_lm,
    train_tokenizer,
    transcribe,
)

DATA_VERSION = "2026.12.25"
MODEL = GrugConfig(max_seq_len=4096, hidden_dim=128, intermediate_dim=448, num_heads=2, num_kv_heads=2, num_layers=4)
DEVICES = {
    "cpu": ResourceConfig.with_cpu(),
    "gpu": ResourceConfig.with_gpu(cpu=8, ram="32g"),
    "tpu": ResourceConfig.with_tpu("v6e-4", cpu=8, ram="32g"),
}


def setting(name: str, default: int) -> int:
    if not (text := os.environ.get(name) or str(default)).isdecimal():
        raise MarinError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def clips(split: str, sample_count: int | None, resources: ResourceConfig) -> ArtifactStep:
    name = f"librispeech-{split}" + "-sample" * bool(sample_count)
    raw = hf_download(
        name=f"raw/{name}",
        hf_id="openslr/librispeech_asr",
        revision="71cacbfb7e2354c4226d01e70d77d5fca3d04ba1",
        urls_glob=f"clean/{split}/*.parquet",
        sample_count=sample_count,
        version=DATA_VERSION,
    )
    return encode_audio(f"encoded/{name}", raw, DATA_VERSION, model="kyutai/mimi", codebooks=8, resources=resources)


def build() -> ArtifactStep:
    if (accelerator := os.environ.get("ACCELERATOR") or "cpu") not in DEVICES:
        raise MarinError(f"ACCELERATOR must be cpu, gpu or tpu, not {accelerator!r}")
    is_smoke = accelerator == "cpu"
    steps = setting("SPEECH_ASR_STEPS", 1 if is_smoke else 2000)
    vocabulary = setting("SPEECH_BPE_VOCAB", 2048 if is_smoke else 16_384)
    data = "librispeech" + "-sample" * is_smoke + f"-bpe{vocabulary}"

    if is_smoke:
        encoded = clips("validation", 20, DEVICES["cpu"])
        split = split_documents("encoded/librispeech-sample-split", encoded, DATA_VERSION, validation=0.3)
        training, held_out = split / "train", split / "validation"
    else:
        # Mimi runs in PyTorch, which has no use for a TPU.
        encoding = DEVICES["gpu"] if accelerator == "gpu" else ResourceConfig.with_cpu(cpu=8, ram="16g")
        encoded = clips("train.100", None, encoding)
        training, held_out = encoded / "data", clips("validation", None, encoding) / "data"
    tokenizer = train_tokenizer(
        name=f"tokenizers/{data}",
        source=training,
        text_key="transcript",
        vocab_size=vocabulary,
        added_tokens=encoded / "audio.tokens",
        version=DATA_VERSION,
    )
    tokens = tokenized(f"tokenized/{data}", training, tokenizer, DATA_VERSION, validation=held_out)
    name, precision = f"{data}-{accelerator}-{steps}-steps", "f32" if is_smoke else "bf16"
    checkpoint = train_lm(
        name=f"checkpoints/{name}",
        version="dev",
        model=MODEL,
        optimizer=AdamConfig(learning_rate=6e-4, warmup=200, decay=0.2),
        z_loss_weight=1e-4,
        datasets={tokens: 1.0},
        batch_size=8 if is_smoke else 128,
        num_train_steps=steps,
        max_eval_batches=1 if is_smoke else 8,
        precision=precision,
        wandb=not is_smoke,
        run_id=os.environ.get("GRUG_RUN_ID") or None,
        resources=DEVICES[accelerator],
    )
    return transcribe(
        name=f"evals/{name}",
        version="dev",
        model=checkpoint,
        clips=held_out,
        max_tokens=32 if is_smoke else 256,
        precision=precision,
        resources=DEVICES[accelerator],
    )


if __name__ == "__main__":
    try:
        print(*StepRunner().run([build()]))
    except MarinError as error:
        sys.exit(f"error: {error}")
