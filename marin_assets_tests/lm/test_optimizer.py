import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_assets import AdamConfig, MuonConfig
from marin_assets.lm.any_model import weight_path
from marin_assets.training.optimizer import build_optimizer, learning_rate_schedule
from marin_assets_tests.lm.examples import FAMILIES, random_model


def weights_of(family):
    return {weight_path(path): leaf for path, leaf in jax.tree.leaves_with_path(random_model(FAMILIES[family]))}


def first_update(config, weights, gradient):
    optimizer = build_optimizer(config, steps=10)
    return jax.jit(lambda: optimizer.update(gradient, optimizer.init(weights), weights)[0])()


@pytest.mark.parametrize(
    "config", [AdamConfig(learning_rate=1, warmup=0), MuonConfig(learning_rate=1, adam_lr=1, warmup=0)]
)
@pytest.mark.parametrize("family", ["qwen2", "deepseek-grouped"])
def test_gains_biases_and_embeddings_get_no_weight_decay_although_layers_are_stacked(config, family):
    weights = weights_of(family)
    updates = first_update(config, weights, jax.tree.map(jnp.zeros_like, weights))
    spared = [name for name in weights if name.endswith(("norm", "bias", "embedding"))]
    assert any(weights[name].ndim == 2 and name != "embedding" for name in spared)
    for name, weight in weights.items():
        np.testing.assert_allclose(updates[name], (0 if name in spared else -0.1) * weight, atol=1e-6, err_msg=name)


def test_muon_orthogonalizes_each_layer_and_expert_and_leaves_the_rest_to_adam():
    weights = weights_of("deepseek")
    updates = first_update(MuonConfig(learning_rate=1, adam_lr=0.5, warmup=0, weight_decay=0), weights, weights)
    # PyTorch's convention: a matrix with more outputs than inputs is scaled up by the root of their ratio.
    for name, scale in [("sparse.mlp.routed.up", 1), ("sparse.mlp.routed.down", 2**0.5), ("dense.mlp.gate", 1.5**0.5)]:
        singular_values = np.linalg.svd(updates[name], compute_uv=False) / scale
        assert 0.6 < singular_values.min() < singular_values.max() < 1.25, name
    for name in ("embedding", "head", "sparse.mlp.router", "sparse.mlp_norm"):
        assert np.median(np.abs(updates[name])) == pytest.approx(0.5, rel=1e-3), name


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: 1 / 11, 10: 1, 505: 0.55, 1000: 0.1}),
        ({"lr_schedule": "linear", "warmup": 200, "min_lr_ratio": 0}, {100: 101 / 201, 200: 1, 400: 0.75, 1000: 0}),
        ({"lr_schedule": "constant", "warmup": 0}, {0: 1, 999: 1}),
        ({"lr_schedule": "wsd"}, {10: 1, 900: 1, 925: 0.775, 1000: 0.1}),
        ({"decay": 0.2, "warmup": 200}, {200: 1, 800: 1, 900: 0.55, 1000: 0.1}),
        ({"warmup": 5000}, {999: 1000 / 1001}),
    ],
)
def test_schedules(options, expected):
    rates = learning_rate_schedule(AdamConfig(learning_rate=1.0, **options), 1000)
    assert {step: float(rates(step)) for step in expected} == pytest.approx(expected, abs=1e-6)
