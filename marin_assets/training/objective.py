"""What the loop is told to learn. Microbatches, sharding, saving, resuming and metrics are the same for all."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from marin_assets.lm.any_model import Model, check_token_ids
from marin_assets.lm.auxiliary import Auxiliary
from marin_assets.lm.forward import Batch, ForwardPass
from marin_assets.lm.loss import Scalar, Terms
from marin_assets.lm.sharding import Runtime
from marin_assets.training.freezing import unfrozen

if TYPE_CHECKING:  # The loop needs no tokenizer.
    from marin_assets.inference.language_model import LanguageModel


class Loss(NamedTuple):
    """A microbatch's part of the step's means. The loop adds the parts up."""

    value: Scalar
    metrics: dict[str, Scalar]
    auxiliary: Auxiliary


class Objective(abc.ABC):
    """A batch is a named tuple of arrays with one row for each example, such as a sequence or a pair of them.

    Its `weights` say how much each token or example counts.
    """

    freeze: Sequence[str] = ()
    """Globs over the paths of weights."""
    constants: Any = None
    """Arrays that `loss` needs and nothing trains, such as a reference model. They are not saved with the state."""
    samples = False
    """Whether `prepare` samples from the current weights."""
    lengths: Sequence[int] = ()
    """If given, rising lengths. A microbatch is then `shortened` to the least one that holds its rows' `used` lengths.

    One whose rows are all empty is left out. Each length is compiled.
    """

    @abc.abstractmethod
    def row_shapes(self) -> Any:
        """A batch with the shape and type of one row in the place of each array."""

    @abc.abstractmethod
    def read(self, number: int, rows: list[int]) -> Any:
        """Some rows of the data of step `number + 1`, as NumPy arrays. Several threads call it at once, ahead."""

    def prepare(self, number: int, data: Any, model: Model) -> tuple[Any, dict[str, float]]:
        """The batch for that data, and metrics. An objective that samples from the current weights does it here.

        If its rows are not all full, the metric `tokens` says how many the step has.
        """
        return data, {}

    def evaluate(self, model: "LanguageModel") -> dict[str, float]:
        """Its own metrics on held-out examples, whenever the run is validated."""
        return {}

    def used(self, batch: Any) -> Array:
        """With `lengths`: how much of each row is in use."""
        raise NotImplementedError

    def shortened(self, batch: Any, length: int) -> Any:
        raise NotImplementedError

    def trained(self, paths: Sequence[str]) -> Sequence[str]:
        """Which of the model's weights are trained. The others get no gradient and no optimizer state."""
        return unfrozen(paths, self.freeze)

    @abc.abstractmethod
    def loss(self, model: Model, batch: Any, shares: Array, constants: Any, runtime: Runtime) -> Loss:
        """Of one microbatch. `shares` are its weights divided by the sum of the whole batch's."""


def checked_batches(read: Callable[..., dict[str, Any]], vocab_size: int) -> Callable[[int, list[int]], Batch]:
    def batches(number: int, rows: list[int]) -> Batch:
        batch = Batch(**read(number, rows))
        check_token_ids(int(max(batch.inputs.max(), batch.targets.max())), vocab_size)
        return batch

    return batches


@dataclass(eq=False)
class NextToken(Objective):
    """Cross-entropy on each next token."""

    batches: Callable[[int, list[int]], Batch]
    seq_len: int
    z_loss_weight: float = 0.0
    freeze: Sequence[str] = ()

    def row_shapes(self) -> Batch:
        return Batch._make(jax.ShapeDtypeStruct((self.seq_len,), dtype) for dtype in ["int32"] * 3 + ["float32"])

    def read(self, number: int, rows: list[int]) -> Batch:
        return self.batches(number, rows)

    def loss(self, model: Model, batch: Batch, shares: Array, constants: Any, runtime: Runtime) -> Loss:
        forward = ForwardPass(model, batch.inputs, batch.segments, runtime)
        return Loss(forward.cross_entropy(batch.targets, shares, Terms(self.z_loss_weight)), {}, forward.auxiliary)


@dataclass(eq=False)
class LearnedTokens(NextToken):
    """The same for batches in which many targets have no weight, such as chats. The head runs only on the others."""

    def loss(self, model: Model, batch: Batch, shares: Array, constants: Any, runtime: Runtime) -> Loss:
        batch = batch._replace(targets=jnp.where(batch.weights > 0, batch.targets, -1))
        return super().loss(model, batch, shares, constants, dataclasses.replace(runtime, skips_targets=True))
