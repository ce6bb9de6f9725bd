"""A model in about a minute, with no network and no account.

It trains on text that comes with Python: the documentation topics behind `help()`, and the standard library's source.
Both differ from one Python to the next, so the version is part of every name.
"""

import json
import platform
import sysconfig
import tokenize
from pathlib import Path

from marin_assets import (
    AdamConfig,
    ArtifactStep,
    LlamaConfig,
    StepRunner,
    TokenizedCache,
    perplexity,
    step,
    tokenized,
    train_lm,
    train_tokenizer,
)

VERSION = "2026.12.25"
PYTHON = f"py{platform.python_version()}"


def write_splits(output: str, documents: list[str]) -> None:
    """Hold out every twentieth document."""
    splits = {"validation": documents[10::20], "train": [text for i, text in enumerate(documents) if i % 20 != 10]}
    for split, texts in splits.items():
        Path(output, f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


@step
def python_docs(output: str) -> None:
    """The language reference topics that Python's help() shows."""
    from pydoc_data.topics import topics

    # Some topics repeat others, whole or in part.
    paragraphs = {paragraph: topic for topic in sorted(topics) for paragraph in topics[topic].split("\n\n")}
    documents = ["\n\n".join(text for text, owner in paragraphs.items() if owner == topic) for topic in sorted(topics)]
    write_splits(output, [text for text in documents if text.strip()])


@step
def python_source(output: str) -> None:
    """The top-level modules of Python's standard library."""
    documents = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            documents.append(file.read())
    write_splits(output, documents)


def _raw() -> tuple[ArtifactStep, ArtifactStep]:
    docs = python_docs(name=f"raw/{PYTHON}-docs", version=VERSION)
    return docs, python_source(name=f"raw/{PYTHON}-source", version=VERSION)


def trained_tokenizer() -> ArtifactStep:
    return train_tokenizer(
        name=f"tokenizers/{PYTHON}-bpe",
        source=[raw / "train.jsonl" for raw in _raw()],
        vocab_size=2048,
        version=VERSION,
    )


def token_caches() -> dict[str, ArtifactStep[TokenizedCache]]:
    docs_tokens, source_tokens = (
        tokenized(
            name=raw.name.replace("raw/", "tokenized/"),
            source=raw / "train.jsonl",
            validation=raw / "validation.jsonl",
            tokenizer=trained_tokenizer(),
            version=VERSION,
        )
        for raw in _raw()
    )
    return {"docs": docs_tokens, "source": source_tokens}


def build() -> ArtifactStep:
    caches = token_caches()
    checkpoint = train_lm(
        name=f"checkpoints/{PYTHON}-quickstart",
        version=VERSION,
        model=LlamaConfig(
            max_seq_len=128, hidden_dim=96, intermediate_dim=256, num_heads=2, num_kv_heads=2, num_layers=2
        ),
        optimizer=AdamConfig(learning_rate=6e-3, warmup=0.05),
        datasets={caches["docs"]: 0.6, caches["source"]: 0.4},
        batch_size=8,
        seq_len=128,
        num_train_steps=600,
        max_eval_batches=16,
    )
    return perplexity(name=f"evals/{PYTHON}-quickstart", model=checkpoint, datasets=caches, version=VERSION)


if __name__ == "__main__":
    StepRunner().run([build()])
