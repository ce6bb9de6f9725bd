"""What the store beside this file was built from. Neither may ever change.

It has the code hash of version 2, a classifier of format 2, an adopted folder with a hidden file, and states with
checksums: `stopped` was stopped partway, and then stopped again after an edit to its rate.
"""

import json
from pathlib import Path

from marin_assets import (
    AdamConfig,
    LlamaConfig,
    adopt,
    filter_documents,
    step,
    tokenized,
    train_classifier,
    train_lm,
    train_tokenizer,
)

VERSION = "2026.12.26"
SCORES = {"good.txt": 1, ".bad": 0}


@step
def scored(output, *, notes):
    texts = {Path(notes, name).read_text(encoding="utf-8").strip(): score for name, score in SCORES.items()}
    rows = ({"text": f"{text} {n}", "score": score} for n in range(40) for text, score in texts.items())
    Path(output, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def is_not_first(document):
    return not document["text"].endswith(" 0")


def build(rate=0.003):
    raw = scored(name="raw", version=VERSION, notes=adopt("notes", "notes", VERSION))
    kept = filter_documents("kept", raw, is_not_first, VERSION)
    tokens = tokenized("tokens", kept, train_tokenizer("tokenizer", kept, 264, VERSION), VERSION)
    shape = LlamaConfig(16, 8, 16, 2, 1, 2)
    shared = {"model": shape, "datasets": {tokens: 1}, "batch_size": 4, "num_train_steps": 120}
    return [
        train_classifier("classifier", kept, VERSION),
        train_lm("whole", VERSION, optimizer=AdamConfig(learning_rate=0.003), **shared),
        train_lm("stopped", VERSION, optimizer=AdamConfig(learning_rate=rate), **shared),
    ]
