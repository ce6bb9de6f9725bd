"""Experiments that the cluster tests write into a project, and ways to look at what became of them."""

import io
import tarfile

from marin_assets import storage
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences
from marin_assets_tests.support.wheels import make_wheel

TRAINING = """
    from marin_assets import AdamConfig, LlamaConfig, ResourceConfig, tokenized, train_lm

    def build():
        tokens = tokenized(
            "tokenized/a", "train.jsonl", "./tokenizer", "2026.06.28", validation="valid.jsonl", resources={tokenizing}
        )
        return train_lm(
            "checkpoints/{name}",
            "2026.06.28",
            model=LlamaConfig(
                max_seq_len=32, hidden_dim=32, intermediate_dim=64, num_heads=4, num_kv_heads=2, num_layers=2
            ),
            optimizer=AdamConfig(learning_rate=1e-2),
            datasets={{tokens: 1}},
            batch_size=8,
            seq_len=32,
            num_train_steps={steps},
            checkpoint_every=20,
            resources={training},
        )
"""

STEP = """
    import json, os, sys, time
    from pathlib import Path
    from marin_assets import ResourceConfig, step

    @step
    def work(output, *, argument):
        {body}

    def build():
        return work(name="raw/{name}", version="2026.06.28", argument={argument}, resources={resources})
"""


def write_training(project, tokenizer, name, training, tokenizing=None, steps=150):
    project.write("train.jsonl", jsonl(sentences(400)))
    project.write("valid.jsonl", jsonl(sentences(20, seed=1)))
    for file in tokenizer.iterdir():
        project.write(f"tokenizer/{file.name}", file.read_bytes())
    project.write(f"{name}.py", TRAINING.format(name=name, training=training, tokenizing=tokenizing, steps=steps))
    return f"{name}.py"


def write_step(project, body, resources, name="work", argument=None):
    project.write(f"{name}.py", STEP.format(name=name, body=body, resources=resources, argument=argument))
    return f"{name}.py"


def write_wheel(project):
    """A package that no index has."""
    return make_wheel(project.root / "wheels", "greeting", "1.0", {"greeting.py": "TEXT = 'hello from a dependency'"})


def folder(project, name):
    return project.store.folder(name, VERSION)


def losses(project, name):
    return [row["loss"] for row in read_metrics(folder(project, f"checkpoints/{name}").path)]


def has_saved(project, name):
    """Whether the running attempt has a whole training state: a later step shows that the save has ended."""
    attempt = folder(project, f"checkpoints/{name}").last_attempt()
    return attempt and len(read_metrics(attempt.work)) > 40


def everything_in(prefix):
    """All bytes in a store, with its bundles unpacked."""
    contents = []
    for name in storage.list_files(prefix):
        try:
            contents.append(content := storage.read_bytes(storage.join(prefix, name)))
        except FileNotFoundError:
            continue
        if name.endswith(".tar.gz"):
            with tarfile.open(fileobj=io.BytesIO(content)) as archive:
                contents += [entry.name.encode() + archive.extractfile(entry).read() for entry in archive]
    return b"\n".join(contents)
