import dataclasses
from functools import partial

import equinox as eqx
import jax
import numpy as np
import optax

from marin_assets import (
    AdamConfig,
    DeepSeekConfig,
    Gemma3Config,
    Gpt2Config,
    GrugConfig,
    LinearRopeScaling,
    Llama3RopeScaling,
    LlamaConfig,
    MistralConfig,
    Olmo2Config,
    Qwen2Config,
    Qwen3Config,
    Qwen3MoeConfig,
    YarnRopeScaling,
    layers,
)
from marin_assets.lm.any_model import model_shapes
from marin_assets.lm.cpu.build import with_kernels
from marin_assets.lm.forward import Batch
from marin_assets.lm.sharding import Runtime
from marin_assets.training.config import TrainerConfig
from marin_assets.training.custom_objective import UserLoss
from marin_assets.training.objective import NextToken
from marin_assets.training.step import Trainer

VOCAB = 97
SHAPE = {
    "max_seq_len": 300,
    "hidden_dim": 16,
    "intermediate_dim": 24,
    "num_heads": 4,
    "num_kv_heads": 2,
    "num_layers": 2,
}
TINY = LlamaConfig(**SHAPE)
SPARSE = DeepSeekConfig(
    **SHAPE | {"num_kv_heads": 4, "num_layers": 3},
    num_experts=8,
    experts_per_token=2,
    expert_dim=8,
    kv_rank=8,
    rope_dim=4,
)
FAMILIES = {
    "llama3": dataclasses.replace(
        TINY, head_dim=16, rope_theta=500_000, rope_scaling=Llama3RopeScaling(original_max_position_embeddings=256)
    ),
    "llama-tied": dataclasses.replace(TINY, tie_word_embeddings=True, num_layers=3),
    "qwen2": Qwen2Config(**SHAPE, layer_norm_epsilon=1e-6),
    "qwen3": Qwen3Config(**SHAPE, head_dim=10, tie_word_embeddings=True),
    "gpt2": Gpt2Config(**SHAPE | {"num_kv_heads": 4, "hidden_dim": 20}),
    "mistral": MistralConfig(
        **SHAPE,
        head_dim=16,
        sliding_window=7,
        rope_scaling=YarnRopeScaling(factor=4, original_max_position_embeddings=75),
    ),
    "olmo2": Olmo2Config(**SHAPE, head_dim=6),
    "gemma3": Gemma3Config(
        **SHAPE | {"num_layers": 5},
        head_dim=8,
        sliding_window=9,
        sliding_window_pattern=2,
        query_pre_attn_scalar=12,
        rope_scaling=LinearRopeScaling(factor=8),
    ),
    "qwen3-moe": Qwen3MoeConfig(
        **SHAPE | {"num_layers": 3}, num_experts=6, experts_per_token=2, expert_dim=8, mlp_only_layers=[1]
    ),
    "grug": GrugConfig(**SHAPE),
    "deepseek": SPARSE,
    "deepseek-grouped": dataclasses.replace(
        SPARSE,
        query_rank=12,
        head_dim=6,
        value_dim=10,
        num_dense_layers=0,
        num_shared_experts=2,
        num_groups=4,
        groups_per_token=2,
        experts_per_token=3,
        normalize_routing=False,
        routed_scale=2.5,
        rope_scaling=YarnRopeScaling(factor=5, original_max_position_embeddings=64, mscale=0.7, mscale_all_dim=1.3),
    ),
}


def trainer_config(**changes):
    settings = {"model": TINY, "optimizer": AdamConfig(learning_rate=1e-2), "batch_size": 4, "seq_len": 16}
    return TrainerConfig(**{**settings, "vocab_size": VOCAB, "num_train_steps": 8, **changes})


def random_batch(seed, rows=range(4), length=16):
    """A row depends on its number alone, and not on which other rows are asked for."""
    draws = np.stack(
        [np.random.default_rng([seed, row]).integers(VOCAB, size=length + 1, dtype=np.int32) for row in rows]
    )
    segments = np.cumsum(draws[:, :-1] % 5 == 0, axis=1, dtype=np.int32)
    return Batch(draws[:, :-1], draws[:, 1:], segments, np.ones((len(draws), length), np.float32))


def random_model(config, scale=0.4):
    """Large weights, and no gain or bias at its neutral value, so that a misplaced one shows."""
    generator = np.random.default_rng(0)

    def fill(path, shape):
        centre = 1 - config.architecture.gain_offset if path[-1].name.endswith("norm") else 0.0
        return jax.numpy.asarray(generator.normal(centre, scale, shape.shape).astype(np.float32))

    return jax.tree.map_with_path(fill, model_shapes(config, VOCAB, Runtime()))


def make_trainer(config, runtime=None, batches=random_batch, function=None, **options):
    shared = (batches, config.seq_len, config.z_loss_weight or 0.0, config.freeze)
    objective = UserLoss(*shared, function=function, **options) if function else NextToken(*shared)
    return Trainer(config, objective, runtime or Runtime())


def lowered_step(config, runtime):
    trainer = make_trainer(config, runtime)
    return trainer.lower(trainer.state_shapes())


def run_steps(config, runtime, batches=random_batch, model=None, **objective):
    """The final state and each step's metrics, without the loop's files."""
    trainer = make_trainer(config, runtime, batches, **objective)
    shapes = trainer.state_shapes()
    state, step, rows = trainer.initial_state(shapes, model), trainer.lower(shapes).compile(), []
    for number in range(config.num_train_steps):
        batch = runtime.place_rows(config.batch_size, partial(batches, number))
        state, metrics = step(state, batch, trainer.objective.constants)
        rows.append({name: float(value) for name, value in metrics.items()})
    return state, rows


def assert_trees_close(actual, expected, **tolerances):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerances), actual, expected)


class Bigram(eqx.Module):
    """A user's model with a head, a leaf that is no array, and an array that is no weight."""

    embedding: jax.Array
    mlp: eqx.nn.MLP
    head: jax.Array
    order: jax.Array

    def __init__(self, vocab_size, key, width=8):
        keys = jax.random.split(key, 3)
        self.embedding, self.head = (0.1 * jax.random.normal(key, (vocab_size, width)) for key in keys[:2])
        self.mlp = eqx.nn.MLP(width, width, 2 * width, depth=1, activation=jax.nn.gelu, key=keys[2])
        self.order = jax.numpy.arange(width)[::-1]

    def __call__(self, tokens, segments):
        return jax.vmap(jax.vmap(self.mlp))(self.embedding[tokens])[..., self.order]


class Table(eqx.Module):
    """A user's model that returns logits."""

    logits: jax.Array

    def __init__(self, vocab_size, key):
        self.logits = jax.numpy.zeros((vocab_size, vocab_size))

    def __call__(self, tokens, segments):
        return self.logits[tokens]


def fading_lion(num_train_steps, rate):
    return optax.lion(optax.linear_schedule(rate, 0, num_train_steps))


def plain_descent():
    return optax.sgd(1.0)


def cross_entropy(model, batch):
    log_probs = model.log_probs(batch)
    return -log_probs, {"likely": log_probs > -4.5}


def distil(model, batch, *, teacher):
    theirs = jax.nn.log_softmax(teacher.logits(batch))
    return (jax.numpy.exp(theirs) * (theirs - jax.nn.log_softmax(model.logits(batch)))).sum(axis=-1)


class Attender(eqx.Module):
    """A user's model on `marin_assets.layers`, which makes the mistake that `flaw` names."""

    embedding: jax.Array
    projection: jax.Array
    output: jax.Array
    head: jax.Array
    flaw: str | None = eqx.field(static=True)

    def __init__(self, vocab_size, key, flaw=None):
        keys = jax.random.split(key, 3)
        self.embedding, self.head = (0.1 * jax.random.normal(key, (vocab_size, 16)) for key in keys[:2])
        self.projection, self.output = 0.25 * jax.random.normal(keys[2], (16, 48)), jax.numpy.zeros((16, 16))
        self.flaw = flaw

    def __call__(self, tokens, segments):
        x = layers.rms_norm(self.embedding[tokens])
        query, key, value = jax.numpy.split((x @ self.projection).reshape(*tokens.shape, 12, 4), 3, axis=2)
        segments = 0 * segments if self.flaw == "no segments" else segments
        mixed = layers.attention(layers.rope(query), layers.rope(key), value, segments).reshape(x.shape)
        if self.flaw in ("next token", "faint next token"):
            mixed += (0.01 if "faint" in self.flaw else 1) * jax.numpy.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)])
        if self.flaw in ("mean of the sequence", "mean of the batch"):
            mixed -= x.mean(axis=int(self.flaw == "mean of the sequence"), keepdims=True)
        return x + mixed @ self.output


def kernel_runtime(**settings):
    runtime = with_kernels(Runtime(**settings), TINY, wanted=True)
    assert runtime.kernels, "the tests need a C++ compiler"
    return runtime
