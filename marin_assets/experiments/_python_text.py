"""Python's documentation topics and library source, on which the Speedrun, the scaling suite and Datashop train.

Both differ from one Python to the next, so the version is part of every name. Users' experiments build on these
handles, and would be refused if a name, a version or a recipe changed.
"""

import json
import platform
import sysconfig
import tokenize
from pathlib import Path

from marin_assets import ArtifactStep, TokenizedCache, step, tokenized, train_tokenizer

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
