"""What release 0.1 built the store beside this file from. Neither may ever change.

Each run is there twice: finished under `whole/`, and stopped partway under `stopped/`.
"""

import json
from pathlib import Path

import equinox as eqx
import jax
import optax

from marin_assets import (
    AdamConfig,
    CustomModel,
    CustomOptimizer,
    DeepSeekConfig,
    LlamaConfig,
    MuonConfig,
    step,
    tokenized,
    train_lm,
    train_tokenizer,
)

VERSION = "2026.12.26"


@step
def sums(output, *, count):
    rows = ({"text": f"{n % 7} and {n % 5} make {n % 7 + n % 5}."} for n in range(count))
    Path(output, "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@step
def names(output, *, things):
    Path(output, "names.txt").write_text(" ".join(thing.__name__ for thing in things))


class Bigram(eqx.Module):
    embedding: jax.Array
    head: jax.Array

    def __init__(self, vocab_size, key, width):
        self.embedding, self.head = 0.02 * jax.random.normal(key, (2, vocab_size, width))

    def __call__(self, tokens, segments):
        return self.embedding[tokens]


def momentum(rate):
    return optax.sgd(rate, momentum=0.9)


SPARSE = DeepSeekConfig(16, 8, 16, 2, 2, 2, num_experts=4, experts_per_token=2, expert_dim=4, kv_rank=4, rope_dim=2)
RUNS = {
    "llama": {"model": LlamaConfig(16, 8, 16, 2, 1, 2), "optimizer": AdamConfig(learning_rate=0.003)},
    "sparse": {"model": SPARSE, "optimizer": MuonConfig(learning_rate=0.003), "microbatch_size": 2},
    "custom": {"model": CustomModel(Bigram, {"width": 4}), "optimizer": CustomOptimizer(momentum, {"rate": 0.1})},
}


def build():
    raw = sums(name="raw", version=VERSION, count=400)
    tokens = tokenized("tokens", raw, train_tokenizer("tokenizer", raw, 264, VERSION), VERSION)
    shared = {"datasets": {tokens: 1}, "batch_size": 4, "seq_len": 16, "num_train_steps": 120, "z_loss_weight": 1e-4}
    return [
        names(name="names", version=VERSION, things=[LlamaConfig, AdamConfig, train_lm, tokenized]),
        *(
            train_lm(f"{kind}/{name}", VERSION, **shared, **RUNS[name])
            for kind in ("whole", "stopped")
            for name in RUNS
        ),
    ]
