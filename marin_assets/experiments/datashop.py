"""Datashop: find documents that fit a rubric, and measure what training on them does. It needs the `curation` extra.

A language model labels a sample of the pool, a classifier learns those labels and scores all of it, and the best tenth
is kept. A checkpoint is then annealed on 70% base data and 30% of that candidate, beside a control on base data alone.

The labeller is a small model on this machine, which shows the method and scores poorly. For a real one, set
DATASHOP_ENDPOINT to an OpenAI-compatible URL and DATASHOP_MODEL to a model that it serves.
"""

import json
import os
import re
from pathlib import Path

from marin_assets import (
    AdamConfig,
    ArtifactStep,
    LlamaConfig,
    StepRunner,
    keep_top,
    label_documents,
    score_documents,
    step,
    sweep,
    tokenized,
    train_classifier,
    train_lm,
)
from marin_assets.experiments._python_text import PYTHON, VERSION, token_caches, trained_tokenizer
from marin_assets.experiments.curation import library_docstrings

RUBRIC = """
Rate how well this text would teach a beginner the Python language.
0: it explains nothing. 1: it only names what something does. 3: it explains one thing in whole sentences.
5: it explains a concept of the language clearly, with reasons or an example.
"""
MODEL = LlamaConfig(128, hidden_dim=64, intermediate_dim=192, num_heads=2, num_kv_heads=2, num_layers=2)


@step
def docstrings(output: str) -> None:
    """The docstrings of Python's standard library."""
    rows = ({"id": name, "text": text} for name, text in library_docstrings().items())
    Path(output, "pool.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def build() -> ArtifactStep:
    labeller = os.environ.get("DATASHOP_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
    endpoint = os.environ.get("DATASHOP_ENDPOINT") or None
    name = f"datashop/{PYTHON}-{re.sub(r'[^a-z0-9]+', '-', labeller.lower())[-40:].strip('-')}"

    pool = docstrings(name=f"raw/{PYTHON}-docstrings", version=VERSION)
    labels = label_documents(
        f"{name}/labels", pool, RUBRIC, labeller, VERSION, count=200, max_characters=500, endpoint=endpoint
    )
    classifier = train_classifier(f"{name}/classifier", labels, VERSION)
    best = keep_top(f"{name}/best", score_documents(f"{name}/scored", pool, classifier, VERSION), VERSION, share=0.1)
    candidate = tokenized(f"{name}/tokens", best, trained_tokenizer(), VERSION)

    # The base data is source code. What the rubric asks for should help with the language reference, which is held out.
    base, target = token_caches()["source"], token_caches()["docs"]
    pretrained = train_lm(
        name=f"datashop/{PYTHON}-base",
        version=VERSION,
        model=MODEL,
        optimizer=AdamConfig(learning_rate=6e-3, warmup=0.05, lr_schedule="constant"),
        datasets={base: 1.0},
        validation=[target],
        batch_size=8,
        num_train_steps=300,
    )
    annealed = train_lm(
        name=f"{name}/annealed",
        version=VERSION,
        model=MODEL,
        init_from=pretrained,
        optimizer=AdamConfig(learning_rate=6e-3, warmup=0, lr_schedule="linear", min_lr_ratio=0),
        datasets={base: 1.0},
        validation=[target],
        batch_size=8,
        num_train_steps=100,
        seed=1,
    )
    mixtures = {"control": {base: 1.0}, "candidate": {base: 0.7, candidate: 0.3}}
    return sweep(f"{name}/ablation", annealed, {"datasets": mixtures})


if __name__ == "__main__":
    StepRunner().run([build()])
