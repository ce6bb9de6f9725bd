import json

import pytest

from marin_assets import LlamaConfig
from marin_assets.data.tokenizer import Tokenizer
from marin_assets_tests.steps.conftest import cache  # noqa: F401

CHOICES = [
    {"query": "The cat sees", "choices": ["the moon", "the red ball", "1"], "gold": 1},
    {"query": "My sister\n", "choices": ["paints", "[a]"], "gold": 0},
    {"query": "{{ 1 }} 🙂", "choices": ["一", "counts"], "gold": 1},
]
CLOZE = [{"context": "The cat sees the", "continuation": "moon"}, {"context": "A small", "continuation": " dog"}]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def results(project, handle):
    return json.loads((project.path(handle) / "results.json").read_text())


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def save_model(folder, tokenizer_folder, seed=0, window=64):
    import jax

    from marin_assets.lm.hf.weights import save_hf
    from marin_assets.lm.model import Transformer

    tokenizer = Tokenizer.from_folder(str(tokenizer_folder))
    config = LlamaConfig(window, hidden_dim=32, intermediate_dim=64, num_heads=4, num_kv_heads=2, num_layers=2)
    save_hf(
        Transformer(config, tokenizer.vocab_size, jax.random.key(seed)),
        str(folder),
        bos_id=None,
        eos_id=tokenizer.eos_id,
    )
    tokenizer.save(str(folder))
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory, small_tokenizer):
    """The folder of a model with random weights."""
    return save_model(tmp_path_factory.mktemp("model"), small_tokenizer)
