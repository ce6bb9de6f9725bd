"""A small model that writes like Python's manual, in about a minute, with no network and no account.

It learns from the English that comes with Python: the topics behind `help()`, and the standard library's docstrings and
comments. About a tenth of the topics and modules are held out to score it.
"""

import sys

from marin_assets import (
    ArtifactStep,
    LlamaConfig,
    MuonConfig,
    StepRunner,
    perplexity,
    tokenized,
    train_lm,
    train_tokenizer,
)
from marin_assets.experiments._python_prose import python_prose
from marin_assets.experiments._python_text import (  # noqa: F401 (users' experiments import them from here)
    PYTHON,
    VERSION,
    python_docs,
    python_source,
    token_caches,
    trained_tokenizer,
    write_splits,
)


def build() -> ArtifactStep:
    # The text differs from one Python to the next, so each has a version of its own: 2026.12.31.31107 for 3.11.7.
    # In a copy of this file, make it "dev", which follows your edits.
    version = "2026.12.31.{}{:02}{:02}".format(*sys.version_info[:3])
    text = python_prose(name="raw/python-prose", version=version)
    tokenizer = train_tokenizer("tokenizers/python-bpe", text / "train.jsonl", vocab_size=4096, version=version)
    tokens = tokenized(
        "tokenized/python-prose", text / "train.jsonl", tokenizer, version, validation=text / "validation.jsonl"
    )
    checkpoint = train_lm(
        name="checkpoints/quickstart",
        version=version,
        model=LlamaConfig(
            max_seq_len=64,
            hidden_dim=96,
            intermediate_dim=256,
            num_heads=2,
            num_kv_heads=2,
            num_layers=2,
            tie_word_embeddings=True,
        ),
        optimizer=MuonConfig(
            learning_rate=0.02, adam_lr=0.02, warmup=0.05, lr_schedule="wsd", decay=0.6, min_lr_ratio=0
        ),
        datasets={tokens: 1.0},
        batch_size=16,
        num_train_steps=600,
        eval_every=200,
    )
    return perplexity("evals/quickstart", model=checkpoint, datasets={"held-out": tokens}, version=version)


if __name__ == "__main__":
    StepRunner().run([build()])
