import jax
import numpy as np

from marin_assets.lm.config import AdamConfig, LlamaConfig, TrainerConfig
from marin_assets.lm.step import Batch

VOCAB = 97
TINY = LlamaConfig(max_seq_len=16, hidden_dim=16, intermediate_dim=24, num_heads=4, num_kv_heads=2, num_layers=2)


def trainer_config(**changes):
    settings = {"model": TINY, "optimizer": AdamConfig(learning_rate=1e-2), "batch_size": 4, "seq_len": 16}
    return TrainerConfig(**{**settings, "num_train_steps": 8, **changes})


def random_batch(seed, rows=4, length=16):
    generator = np.random.default_rng(seed)
    tokens = generator.integers(VOCAB, size=(rows, length + 1), dtype=np.int32)
    segments = np.cumsum(generator.random((rows, length)) < 0.2, axis=1, dtype=np.int32)
    return Batch(tokens[:, :-1], tokens[:, 1:], segments, np.ones((rows, length), np.float32))


def assert_trees_close(actual, expected, **tolerances):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerances), actual, expected)
