"""`train_lm`: a language model trained on token caches."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import ArtifactRef, Pointer
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.errors import ConfigError
from marin_assets.fields import normalize, reject, suggests_keywords
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.lm.lora_config import LoraConfig
from marin_assets.steps.sources.eval_config import EvalConfig
from marin_assets.steps.training.next_token import TrainLm
from marin_assets.training.config import CustomObjective, MeshConfig
from marin_assets.training.data_settings import Stage
from marin_assets.training.optimizer_config import AdamConfig, OptimizerConfig
from marin_assets.training.stages import BatchStage

Weights = Mapping[Any, float]


class Checkpoint:
    """What an `ArtifactStep[Checkpoint]` holds: `hf/`, `metrics.jsonl` and the training state.

    It is only a name for type annotations. `LevanterCheckpoint` is another.

    Example:
        def build() -> ArtifactStep[Checkpoint]:
            return checkpoint
    """


LevanterCheckpoint = Checkpoint


def _split_stages(field: str, value: Any, plain: str, part: str, later: Callable[..., Any]) -> tuple[Any, Any]:
    """The first stage's value, and the `later` stages."""
    if not isinstance(value, list | tuple):
        return value, ()
    are_pairs = all(isinstance(stage, list | tuple) and len(stage) == 2 for stage in value)
    if not value or not are_pairs or value[0][0] != 0:
        reject(field, value, f"{plain}, or a list of (start, {part}) stages of which the first starts at 0")
    return value[0][1], tuple(later(*stage) for stage in value[1:])


@suggests_keywords
def train_lm(
    name: str,
    version: str,
    *,
    datasets: Weights | Sequence[tuple[float, Weights]],
    batch_size: int | Sequence[tuple[float, int]],
    model: ModelConfig | None = None,
    init_from: str | os.PathLike[str] | Pointer | None = None,
    num_train_steps: int | None = None,
    num_train_epochs: float | None = None,
    optimizer: OptimizerConfig | None = None,
    objective: CustomObjective | None = None,
    freeze: str | Sequence[str] | None = None,
    lora: LoraConfig | None = None,
    seq_len: int | None = None,
    z_loss_weight: float | None = None,
    validation: ArtifactRef | Sequence[Pointer] | None = None,
    max_eval_batches: int | None = None,
    evals: EvalConfig | Sequence[str | os.PathLike[str] | Pointer] | None = None,
    eval_every: int = 1000,
    seed: int = 0,
    microbatch_size: int | None = None,
    precision: str = "f32",
    remat: bool | None = None,
    mesh: MeshConfig | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoint_every: int | None = None,
    wandb: bool = True,
    run_id: str | None = None,
    tags: Sequence[str] | None = None,
    resources: ResourceConfig | None = None,
    ema_decay: float | None = None,
    norms_every: int | None = None,
    profile_steps: Sequence[int] | None = None,
    shuffle_block: int | None = None,
) -> ArtifactStep[Checkpoint]:
    """Train a language model on a weighted mixture of token caches, of plain text or of chats.

    A run that is stopped goes on from its last save, to the same weights as an unbroken one. `remat`, `mesh`, the two
    saving intervals, `profile_steps`, the W&B settings and `resources` are no part of the recipe: changing them
    rebuilds nothing. A stopped run also goes on after a change to `validation`, `max_eval_batches`, `evals`,
    `eval_every` or `norms_every`.

    Args:
        name: The artifact's name in the store, such as `"checkpoints/stories"`.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        datasets: Token caches and their weights, all from one tokenizer. For weights that change, a list of
            `(start, dict)` stages, where a start is a number of steps or, below 1, a share of the run.
        batch_size: The sequences in a step. A sequence of chats holds as many whole conversations as fit. For a size
            that changes, a list of `(start, size)` stages, as for `datasets`.
        model: A model's config, such as `llama_nano`, or a `CustomModel`. By default that of `init_from`.
        init_from: The weights to start from: a checkpoint's handle, a Hub id or a folder. By default random ones.
        num_train_steps: The run's length. Give this or `num_train_epochs`.
        num_train_epochs: The run's length, where an epoch is as many tokens as the caches in use hold together.
            With one cache of chats, that is each conversation once.
        optimizer: An `AdamConfig`, a `MuonConfig` or a `CustomOptimizer`. By default `AdamConfig()`.
        objective: A `CustomObjective` with your own loss. By default cross-entropy on each next token.
        freeze: Globs over the paths of weights that stay as they are, such as `["embedding", "*.attention.*"]`. They
            get no gradient and no optimizer state.
        lora: A `LoraConfig`, to train an adapter for `init_from` and none of its own weights.
        seq_len: The tokens in a sequence. By default the `max_seq_len` of `model`. A longer conversation loses its end.
        z_loss_weight: Adds this times the square of `logsumexp(logits)` to each token's loss.
        validation: Token caches to score while training: the validation split of each, or else all of it. By default
            the validation splits of `datasets`.
        max_eval_batches: Scores only the whole documents that fit into so many batches, for each cache.
        evals: Harness tasks to run while training, as a list or an `EvalConfig`.
        eval_every: The steps between evaluations. The last step always has one.
        seed: For the starting weights and the order of the data.
        microbatch_size: The sequences in one pass, over all devices. The gradient is still that of the whole batch.
            By default the batch or, on a CPU, about 1,024 tokens.
        precision: `"f32"`, or `"bf16"` for the computation with f32 weights. Use `"bf16"` on an accelerator.
        remat: Whether each layer is computed again in the backward pass, to save memory. By default it is, on an
            accelerator whose memory would be tight.
        mesh: A `MeshConfig` that says how devices share the work. By default all split the batch, and the weights
            are split within a GPU host or a TPU slice if they fit there.
        checkpoint_every: The steps between saves, of which the newest two are kept. By default ten minutes' worth.
        keep_checkpoint_every: Also saves, and keeps for good, the state of each step that is a multiple of this.
        wandb: Whether to log to Weights & Biases if there is a key for it.
        run_id: The run's id in W&B. By default a random one, which a resumed run keeps.
        tags: The run's tags in W&B.
        resources: What to run on, such as `ResourceConfig.with_gpu("H100", 8)`. By default the CPU.
        ema_decay: Keeps a moving average of the trained weights with this decay, such as 0.99. Validation and `hf/`
            then have the average, and training itself is unchanged.
        norms_every: Logs the norms of each layer's weights, gradients and updates at every so many steps. Such a step
            takes twice as long.
        profile_steps: Steps to take a JAX profile of, into `profile/`.
        shuffle_block: Shuffles plain text in blocks of so many sequences, such as 128, and in sixteenths of a block
            within each span of 64 blocks, so that a bucket is read in large pieces. It changes the order of the data,
            and is part of the recipe. By default each sequence is shuffled, and read, by itself.

    Returns:
        A handle to the checkpoint. Its folder has `hf/` for `transformers`, `metrics.jsonl` and the training state.

    Example:
        small = train_lm(
            "checkpoints/small", "dev", model=llama_30m, datasets={stories: 1}, batch_size=8, num_train_steps=1000
        )
    """
    if not isinstance(model, ModelConfig) and (model is not None or init_from is None):
        reject("model", model, "a model's config, such as llama_nano, or a CustomModel")
    if seq_len is None and not isinstance(model, TransformerConfig):
        raise ConfigError("give seq_len: without a model's config there is no max_seq_len to take it from")
    first, stages = _split_stages("datasets", datasets, "a dict of weights", "dict", Stage)
    size, batch_stages = _split_stages("batch_size", batch_size, "an integer", "size", BatchStage)
    optimizer = AdamConfig() if optimizer is None else optimizer
    unchecked: dict[str, Any] = {
        "model": codec.snapshot(model, "model"),
        "optimizer": codec.snapshot(optimizer, "optimizer") if isinstance(optimizer, OptimizerConfig) else optimizer,
        "seq_len": getattr(model, "max_seq_len", None) if seq_len is None else seq_len,
        "objective": codec.snapshot(objective, "objective") if isinstance(objective, CustomObjective) else objective,
        "freeze": freeze,
        "lora": lora,
        "validation": validation,
        "tags": tags,
        "init_from": init_from,
        "evals": evals,
        "profile_steps": profile_steps,
    }
    recipe = TrainLm(
        **unchecked,
        datasets=first,
        stages=stages,
        batch_size=size,
        batch_stages=batch_stages,
        ema_decay=ema_decay,
        norms_every=norms_every,
        num_train_steps=num_train_steps,
        num_train_epochs=num_train_epochs,
        z_loss_weight=z_loss_weight,
        max_eval_batches=max_eval_batches,
        eval_every=eval_every,
        seed=seed,
        shuffle_block=shuffle_block,
        microbatch_size=microbatch_size,
        precision=precision,
        remat=remat,
        mesh=mesh,
        checkpoint_every=checkpoint_every,
        keep_checkpoint_every=keep_checkpoint_every,
        wandb=wandb,
        run_id=run_id,
    )
    normalize(recipe, "seq_len_follows_model", seq_len is None)
    return make_handle(name, version, recipe, resources)
