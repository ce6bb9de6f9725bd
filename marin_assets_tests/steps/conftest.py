import pytest

from marin_assets import tokenized
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences


@pytest.fixture
def cache(project, small_tokenizer):
    project.write("train.jsonl", jsonl(sentences(400)))
    project.write("valid.jsonl", jsonl(["The cat sees 🙂 一."]))
    return tokenized("tokenized/a", "train.jsonl", small_tokenizer, VERSION, validation="valid.jsonl")
