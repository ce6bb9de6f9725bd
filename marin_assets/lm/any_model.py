"""What serves our model and a user's alike."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from marin_assets.errors import MarinError
from marin_assets.lm.config.models import CustomModel, ModelConfig
from marin_assets.lm.custom import UserModel
from marin_assets.lm.model import Transformer
from marin_assets.lm.sharding import Runtime

Model = Transformer | UserModel


def create_model(config: ModelConfig, vocab_size: int, key: PRNGKeyArray) -> Model:
    return (
        UserModel(config, vocab_size, key) if isinstance(config, CustomModel) else Transformer(config, vocab_size, key)
    )


def model_shapes(config: ModelConfig, vocab_size: int, runtime: Runtime) -> Model:
    """The model with a shape and a sharding in the place of each array."""
    shapes = jax.eval_shape(lambda: create_model(config, vocab_size, jax.random.key(0)))
    return with_shardings(shapes, runtime.weight_shardings(shapes, by_name=isinstance(shapes, Transformer)))


def with_shardings(shapes: Any, shardings: Any) -> Any:
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes, shardings
    )


def weight_path(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("arrays.")


def weights_of(model: Model) -> dict[str, Array]:
    """The floating-point arrays by their paths, such as `dense.mlp.up`."""
    leaves = jax.tree.leaves_with_path(model)
    return {weight_path(path): leaf for path, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)}


def with_weights(model: Model, weights: dict[str, Array]) -> Model:
    return jax.tree.map_with_path(lambda path, leaf: weights.get(weight_path(path), leaf), model)


def check_token_ids(largest: int, vocab_size: int) -> None:
    """JAX would take the last row of the embedding for an id beyond it."""
    if largest >= vocab_size:
        raise MarinError(f"the text has the token {largest:,}, and the model knows only {vocab_size:,} tokens")
