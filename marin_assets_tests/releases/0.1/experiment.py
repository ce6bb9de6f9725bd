"""What release 0.1 built the store beside this file from. Neither may ever change."""

import json
from pathlib import Path

from marin_assets import (
    AdamConfig,
    LlamaConfig,
    deduplicate,
    generate,
    map_documents,
    perplexity,
    split_documents,
    step,
    tokenized,
    train_classifier,
    train_lm,
    train_tokenizer,
)

VERSION = "2026.12.25"


@step
def sums(output, *, count):
    rows = ({"text": f"{n % 7} and {n % 5} make {n % 7 + n % 5}.", "score": n % 7} for n in range(count))
    Path(output, "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def shout(document):
    return document["text"].upper()


def build():
    distinct = deduplicate("distinct", sums(name="raw", version=VERSION, count=40), VERSION, method="exact")
    split = split_documents("split", map_documents("loud", distinct, shout, VERSION), VERSION, validation=0.2)
    tokens = tokenized("tokens", split, train_tokenizer("tokenizer", split, 264, VERSION), VERSION)
    shape, optimizer = LlamaConfig(16, 8, 16, 2, 1, 1), AdamConfig(learning_rate=0.05)
    model = train_lm(
        "model", VERSION, model=shape, optimizer=optimizer, datasets={tokens: 1}, batch_size=4, num_train_steps=30
    )
    return [
        perplexity("loss", model, {"sums": tokens}, "dev"),
        generate("texts", model, "prompts.txt", VERSION, max_tokens=4, temperature=0),
        train_classifier("classifier", distinct, VERSION),
    ]
