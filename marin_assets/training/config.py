"""What the training loop needs to know."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from marin_assets.data.step_draws import StepDraws
from marin_assets.errors import ConfigError
from marin_assets.fields import (
    check_choice,
    check_integers,
    check_numbers,
    check_seed,
    check_step_list,
    check_text_list,
    checked_call,
    normalize,
    operational,
    reject,
    suggests_keywords,
)
from marin_assets.inference.config import LONGEST_SCORED
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.lm.config.weight_shapes import weight_shapes
from marin_assets.lm.estimates import training_flops_per_token
from marin_assets.lm.families import exported_as
from marin_assets.lm.lora_config import LoraConfig, adapted_layers
from marin_assets.training.freezing import unfrozen
from marin_assets.training.optimizer_config import OptimizerConfig
from marin_assets.training.stages import BatchStage

CPU_MICROBATCH_TOKENS = 1024
_KERNEL_MICROBATCH_TOKENS, _KERNEL_MICROBATCH_FEATURES = 4096, 1 << 21


@suggests_keywords
@dataclass(frozen=True)
class CustomObjective:
    """Your own loss, in the place of cross-entropy. The loop takes its weighted mean over the whole batch.

    The function is called as `function(model, batch, **arguments)`, and traced by JAX. `batch` has `inputs`, `targets`,
    `segments` and `weights`, each `[batch, seq]`. `model.log_probs(batch)` gives the targets' log-probabilities without
    ever holding all logits, and `model.logits(batch)` gives those. Both are differentiable.

    Args:
        function: A function at the top level of a file or cell. It returns each token's loss, `[batch, seq]`, or that
            and a dict of more such arrays, whose means are logged. Its code is part of the recipe.
        arguments: More keyword arguments for it, also part of the recipe. Handles arrive as paths, and a `FrozenModel`
            as a model like the first.

    Example:
        import jax.numpy as jnp

        def focal(model, batch, *, power):
            log_probs = model.log_probs(batch)
            return -((1 - jnp.exp(log_probs)) ** power) * log_probs, {"cross_entropy": -log_probs}

        CustomObjective(focal, {"power": 2})
    """

    function: Callable[..., Any]
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        normalize(self, "arguments", checked_call("function", self.function, self.arguments, positional=2))


@suggests_keywords
@dataclass(frozen=True, kw_only=True)
class MeshConfig:
    """How the devices of a slice share the work.

    Without `data` and `fsdp`, the devices that are left follow the network: the weights are split within a GPU host or
    a TPU slice if they fit there, or else over as few as hold them, and each such group has a copy of the model.

    Args:
        data: Copies of the model, each with a part of the batch.
        fsdp: Devices that each hold a part of every weight, and of the batch. With `data`, all that are left.
        tensor: Devices that each compute a part of every layer.
        expert: Devices that each hold some of a sparse model's experts. Elsewhere in the model they are like `fsdp`.
        sequence: Devices that each take a part of every sequence, and hold a part of every weight.

    Example:
        MeshConfig(tensor=2)
    """

    data: int = 1
    fsdp: int | None = None
    tensor: int = 1
    expert: int = 1
    sequence: int = 1

    def __post_init__(self) -> None:
        check_integers(self, "data", "tensor", "expert", "sequence")
        check_integers(self, "fsdp", optional=True)

    def shape(self, devices: int, slices: int = 1) -> tuple[int, int, int, int]:
        """The sizes of the axes slice, data, fsdp and tensor, if fsdp takes all devices of a slice that are left."""
        others = slices * self.data * self.expert * self.sequence * self.tensor
        fsdp = self.fsdp or max(devices // others, 1)
        if others * fsdp != devices:
            raise ConfigError(
                f"mesh={self} does not fit: its sizes must multiply to the {devices // slices} devices of a slice"
            )
        return slices, self.data, fsdp, self.tensor


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The settings that are known before the data and the starting weights are."""

    optimizer: OptimizerConfig
    batch_size: int
    batch_stages: tuple[BatchStage, ...] = ()
    seq_len: int
    z_loss_weight: float | None = None
    freeze: tuple[str, ...] = ()
    lora: LoraConfig | None = None
    seed: int = 0
    microbatch_size: int | None = None
    precision: str = "f32"
    ema_decay: float | None = None
    norms_every: int | None = None
    profile_steps: tuple[int, ...] = operational(())
    remat: bool | None = operational()
    mesh: MeshConfig | None = operational()
    checkpoint_every: int | None = operational()
    keep_checkpoint_every: int | None = operational()

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, OptimizerConfig):
            reject("optimizer", self.optimizer, "an AdamConfig, a MuonConfig or a CustomOptimizer")
        if not isinstance(self.mesh, MeshConfig | None):
            reject("mesh", self.mesh, "a MeshConfig")
        if not isinstance(self.lora, LoraConfig | None):
            reject("lora", self.lora, "a LoraConfig, such as LoraConfig(rank=8)")
        if self.lora and self.freeze:
            raise ConfigError("lora already freezes all of the model's weights. Leave freeze out, and use its targets.")
        check_integers(self, "batch_size", "seq_len")
        if self.mesh and self.seq_len % self.mesh.sequence:
            reject("sequence", self.mesh.sequence, f"a divisor of seq_len={self.seq_len}")
        normalize(self, "batch_stages", tuple(self.batch_stages))
        check_seed(self)
        check_text_list(self, "freeze")
        normalize(self, "freeze", tuple(sorted(set(self.freeze))))
        check_integers(self, "microbatch_size", "checkpoint_every", "keep_checkpoint_every", optional=True)
        check_integers(self, "norms_every", optional=True)
        check_step_list(self, "profile_steps")
        check_numbers(self, "ema_decay", below=1, optional=True)
        check_numbers(self, "z_loss_weight", zero=True, optional=True)
        check_choice(self, "precision", ("f32", "bf16"))
        check_choice(self, "remat", (None, False, True))
        self.check_microbatch()

    @property
    def batch_sizes(self) -> list[int]:
        return [self.batch_size, *(stage.batch_size for stage in self.batch_stages)]

    def check_microbatch(self) -> None:
        for size in (size for size in self.batch_sizes if size % (self.microbatch_size or 1)):
            reject("microbatch_size", self.microbatch_size, f"a divisor of batch_size={size}")

    def check_model(self, model: object) -> None:
        if not isinstance(model, ModelConfig):
            reject("model", model, "a model's config, such as llama_nano, or a CustomModel")
        if isinstance(model, TransformerConfig) and self.seq_len > model.max_seq_len:
            raise ConfigError(f"seq_len={self.seq_len} is more than the model's max_seq_len={model.max_seq_len}")
        if isinstance(model, TransformerConfig):
            exported_as(model)  # A run must not end in weights that cannot be exported.
        if isinstance(model, TransformerConfig) and self.freeze:
            unfrozen(weight_shapes(model, vocab_size=1), self.freeze)
        if self.lora and not isinstance(model, TransformerConfig):
            raise ConfigError("lora cannot find the linear layers of a CustomModel. Use freeze instead.")
        if self.lora and isinstance(model, TransformerConfig):
            adapted_layers(model, self.lora)
        if self.mesh and self.mesh.expert > 1:
            routing = model.architecture.routing if isinstance(model, TransformerConfig) else None
            if routing is None:
                raise ConfigError(
                    f"mesh has expert={self.mesh.expert}, and the model has no experts. Use fsdp instead."
                )
            if routing.experts % self.mesh.expert:
                reject("expert", self.mesh.expert, f"a divisor of the model's {routing.experts} experts")

    def flops_per_token(self, model: TransformerConfig, vocab_size: int) -> int:
        """LoRA spares a third of them: the gradients of the model's own weights."""
        return training_flops_per_token(model, vocab_size, self.seq_len) * (2 if self.lora else 3) // 3

    def cpu_microbatch_tokens(self, kernels: bool) -> int:
        return CPU_MICROBATCH_TOKENS

    def microbatch_rows(self, platform: str, shards: int, kernels: bool = False) -> int:
        """That of the largest batch. On a CPU a small one stays in the cache, which is faster and keeps memory flat."""
        name = "microbatch_size" if self.microbatch_size else "batch_size"
        asked = [self.microbatch_size] if self.microbatch_size else self.batch_sizes
        for size in (size for size in asked if size % shards):
            raise ConfigError(
                f"{name}={size} cannot be split over {shards} devices. Use a multiple of {shards}, "
                "or give some of the devices to mesh=MeshConfig(tensor=...) or (sequence=...)."
            )
        rows = max(asked)
        if self.microbatch_size or platform != "cpu":
            return rows
        sizes = range(shards, shards * max(self.cpu_microbatch_tokens(kernels) // self.seq_len, 1) + 1, shards)
        return max(size for size in sizes if rows % size == 0)


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(TrainingSettings):
    model: ModelConfig
    vocab_size: int
    num_train_steps: int
    """The length that schedules are laid out for."""
    stop_step: int | None = None
    """The last step, if the run is to end before that."""
    draws: StepDraws | None = None
    """Has the batch size of each step, if that is not always `batch_size`."""
    adapted_tokens: tuple[int, ...] = ()
    """With `lora`, the tokens whose rows of the embedding and the head are trained too."""
    is_post_training: bool = False
    """Such a run has a deep model and padded rows. On a CPU it takes the `Runtime.lean` backward pass."""
    sequences_per_row: int = 1
    adds_up_passes: bool = False
    """Whether its gradient is a sum over passes of several lengths, even without microbatches."""
    frozen_parameters: int = 0
    """Those of other models that a step runs, such as a reference or a teacher."""
    generates: bool = False
    """Whether the model samples its own batches. These four only go into the estimate of memory."""
    cpu_tokens: int = CPU_MICROBATCH_TOKENS
    """About as many make up a microbatch on a CPU, unless `microbatch_size` is given."""
    has_user_loss: bool = False
    """Such a loss may hold all the logits of a microbatch, and those of a teacher."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_model(self.model)
        check_integers(self, "vocab_size", "num_train_steps")

    @property
    def last_step(self) -> int:
        return self.num_train_steps if self.stop_step is None else self.stop_step

    def rows_of_step(self, number: int) -> int:
        """Of step `number + 1`."""
        return self.draws.batch_size(number) if self.draws else self.batch_size

    def cpu_microbatch_tokens(self, kernels: bool) -> int:
        """Our kernels hold no logits and no scores, so a small model can afford fewer passes over its gradient."""
        if not kernels or self.is_post_training or self.has_user_loss or not isinstance(self.model, TransformerConfig):
            return self.cpu_tokens
        if self.model.architecture.routing:  # A CPU runs every expert on every token.
            return self.cpu_tokens
        features = self.model.num_layers * self.model.hidden_dim
        return max(min(_KERNEL_MICROBATCH_FEATURES // features, _KERNEL_MICROBATCH_TOKENS), self.cpu_tokens)

    @property
    def evaluation_window(self) -> int:
        """The context of tasks and samples, which may be longer than a training sequence."""
        return max(min(getattr(self.model, "max_seq_len", 0), LONGEST_SCORED), self.seq_len)
