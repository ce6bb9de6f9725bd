"""Clips spoken by espeak-ng, in LibriSpeech's layout, and a small Mimi."""

import io
import shutil
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import soxr

RATE = 16_000


def speak(text):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng on the PATH")
    wave = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wave))
    return soxr.resample(samples, rate, RATE) * 0.8


def saved(samples, rate=RATE, kind="FLAC", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def librispeech(texts):
    rows = [
        {"id": f"19-198-{number:04d}", "audio": {"bytes": saved(speak(text)), "path": "a.flac"}, "text": text.upper()}
        for number, text in enumerate(texts)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def save_small_mimi(folder):
    import torch
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(0)
    widths = dict.fromkeys(
        ["hidden_size", "upsample_groups", "codebook_dim", "vector_quantization_hidden_dimension"], 16
    )
    sizes = {"num_filters": 4, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = MimiModel(MimiConfig(**widths, **sizes, num_hidden_layers=1, num_quantizers=8, codebook_size=64))
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):
            buffer.normal_(std=0.01)
    model.save_pretrained(folder)
    return folder
