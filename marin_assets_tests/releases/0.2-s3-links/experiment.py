"""A token cache on S3 that was stopped after its training split. `objects/` holds the bucket's objects."""

from marin_assets import tokenized


def build():
    return tokenized("tokens", "train.jsonl", "./tokenizer", "2026.12.31", validation="valid.jsonl")
