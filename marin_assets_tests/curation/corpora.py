"""Corpora with planted answers, and reading what a step made of them."""

import json
import random

import pyarrow.parquet

VOCABULARY = [f"w{number}" for number in range(5000)]


def random_texts(count, words=100, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(VOCABULARY, k=words)) for _ in range(count)]


def records(texts, **fields):
    """JSON Lines of a dict from ids to texts."""
    return "".join(json.dumps({"id": id_, "text": text, **fields}) + "\n" for id_, text in texts.items())


def rows(folder):
    found = [row for path in sorted(folder.glob("*.parquet")) for row in pyarrow.parquet.read_table(path).to_pylist()]
    return [{**json.loads(row.pop("metadata")), **row} for row in found]


def kept(project, handle, folder="data"):
    return {row["id"]: row for row in rows(project.path(handle) / folder)}


def removed(project, handle):
    return {row["id"]: (row["reason"], row["match"]) for row in rows(project.path(handle) / "removed")}
