"""A user's Equinox module behind the interface of our own model."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from marin_assets.errors import MarinError
from marin_assets.lm.attention import AttentionCall, attend
from marin_assets.lm.auxiliary import AfterStep, Auxiliary, no_auxiliary
from marin_assets.lm.config.models import CustomModel
from marin_assets.lm.sharding import Runtime

# The running model's runtime, for `marin_assets.layers`. Unlike a global, this is part of the key of `jax.jit`'s cache.
_surroundings = jax.make_user_context(None)


class _CallRecorder:
    def __init__(self) -> None:
        self.calls: set[AttentionCall] = set()


def attend_for_user(query: Array, key: Array, value: Array, segments: Array, sliding_window: int | None) -> Array:
    if isinstance(around := _surroundings.value, _CallRecorder):
        around.calls.add(AttentionCall(query.shape[1], query.shape[3], value.shape[3], query.dtype, sliding_window))
    return attend(query, key, value, segments, sliding_window, around if isinstance(around, Runtime) else Runtime())


class UserModel(eqx.Module):
    """Holds the module's arrays by their paths, apart from its other leaves, which `jax.jit` cannot take."""

    arrays: dict[str, Array]
    vocab_size: int = eqx.field(static=True)
    config: Any = eqx.field(static=True)

    def __init__(self, config: CustomModel, vocab_size: int, key: PRNGKeyArray) -> None:
        self.vocab_size, self.config = vocab_size, _ByIdentity(config)
        leaves = jax.tree.leaves_with_path(self._build(key))
        self.arrays = {_name(path): jax.numpy.asarray(leaf) for path, leaf in leaves if eqx.is_array(leaf)}

    def _build(self, key: PRNGKeyArray) -> Any:
        config = self.config.value
        return config.build(self.vocab_size, key, **(config.arguments or {}))

    def module(self, dtype: Any = None) -> Any:
        def fill(path: tuple[Any, ...], leaf: Any) -> Any:
            leaf = self.arrays.get(_name(path), leaf)
            return leaf.astype(dtype) if dtype and eqx.is_inexact_array(leaf) else leaf

        return jax.tree.map_with_path(fill, eqx.filter_eval_shape(self._build, jax.random.key(0)))

    @property
    def output_head(self) -> Array | None:
        head = getattr(self.module(), "head", None)
        return head if eqx.is_array(head) else None

    def __call__(self, tokens: Array, segments: Array, runtime: Runtime) -> tuple[Array, Auxiliary]:
        with _surroundings(runtime):
            output, head = self.module(runtime.dtype)(tokens, segments), self.output_head
        expected = (*tokens.shape, self.vocab_size if head is None else head.shape[-1])
        if getattr(output, "shape", None) != expected or (head is not None and head.shape[:-1] != (self.vocab_size,)):
            raise MarinError(
                f"the model returned {getattr(output, 'shape', type(output).__name__)} where {expected} was expected. "
                "It must return logits or, if it has a `head` array of shape [vocab, width], hidden states."
            )
        return runtime.constrain(output, "batch", "seq", None), no_auxiliary()

    def after_step(self, counts: dict[str, Array]) -> AfterStep:
        return AfterStep({}, {})


def attention_calls(config: CustomModel, vocab_size: int, shape: tuple[int, int], dtype: Any) -> set[AttentionCall]:
    """Those that the module makes through `marin_assets.layers`, for tokens of a `shape`. Nothing is computed."""

    def run() -> None:
        tokens = jax.numpy.zeros(shape, "int32")
        UserModel(config, vocab_size, jax.random.key(0)).module(dtype)(tokens, tokens)

    with _surroundings(recorder := _CallRecorder()):
        jax.eval_shape(run)
    return recorder.calls


class _ByIdentity:
    """A static field must be hashable, and the user's arguments need not be."""

    def __init__(self, value: CustomModel) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
