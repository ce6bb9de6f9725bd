"""`train_lm`: a language model trained on token caches."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import ArtifactRef, Pointer
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.errors import ConfigError
from marin_assets.fields import (
    reject,
)
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.steps.sources.eval_config import EvalConfig
from marin_assets.steps.training.recipe import TrainLm
from marin_assets.training.config import MeshConfig
from marin_assets.training.data_schedule import Stage
from marin_assets.training.optimizer_config import AdamConfig, OptimizerConfig

Weights = Mapping[Any, float]


class Checkpoint:
    """What an `ArtifactStep[Checkpoint]` holds: `hf/`, `metrics.jsonl` and the training state."""


LevanterCheckpoint = Checkpoint


def _split_stages(datasets: Any) -> tuple[Any, tuple[Stage, ...]]:
    if not isinstance(datasets, list | tuple):
        return datasets, ()
    are_pairs = all(isinstance(stage, list | tuple) and len(stage) == 2 for stage in datasets)
    if not datasets or not are_pairs or datasets[0][0] != 0:
        reject(
            "datasets", datasets, "a dict of weights, or a list of (start, dict) stages of which the first starts at 0"
        )
    return datasets[0][1], tuple(Stage(*stage) for stage in datasets[1:])


def train_lm(
    name: str,
    version: str,
    *,
    datasets: Weights | Sequence[tuple[float, Weights]],
    batch_size: int,
    model: ModelConfig | None = None,
    init_from: str | os.PathLike[str] | Pointer | None = None,
    num_train_steps: int | None = None,
    num_train_epochs: float | None = None,
    optimizer: OptimizerConfig | None = None,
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
) -> ArtifactStep[Checkpoint]:
    """A model trained on a weighted mixture of token caches. docs/training.md explains each argument."""
    if not isinstance(model, ModelConfig) and (model is not None or init_from is None):
        reject("model", model, "a model's config, such as llama_nano, or a CustomModel")
    if seq_len is None and not isinstance(model, TransformerConfig):
        raise ConfigError("give seq_len: without a model's config there is no max_seq_len to take it from")
    first, stages = _split_stages(datasets)
    optimizer = AdamConfig() if optimizer is None else optimizer
    unchecked: dict[str, Any] = {
        "model": codec.snapshot(model, "model"),
        "optimizer": codec.snapshot(optimizer, "optimizer") if isinstance(optimizer, OptimizerConfig) else optimizer,
        "seq_len": getattr(model, "max_seq_len", None) if seq_len is None else seq_len,
        "validation": validation,
        "tags": tags,
        "init_from": init_from,
        "evals": evals,
    }
    recipe = TrainLm(
        **unchecked,
        datasets=first,
        stages=stages,
        batch_size=batch_size,
        num_train_steps=num_train_steps,
        num_train_epochs=num_train_epochs,
        z_loss_weight=z_loss_weight,
        max_eval_batches=max_eval_batches,
        eval_every=eval_every,
        seed=seed,
        microbatch_size=microbatch_size,
        precision=precision,
        remat=remat,
        mesh=mesh,
        checkpoint_every=checkpoint_every,
        keep_checkpoint_every=keep_checkpoint_every,
        wandb=wandb,
        run_id=run_id,
    )
    return make_handle(name, version, recipe, resources)
