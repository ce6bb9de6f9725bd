"""Checkpoints: the recipe of a training run. `training.py` carries it out."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin_assets.artifacts.handle import ArtifactStep, make_handle
from marin_assets.artifacts.recipe import Job, Recipe
from marin_assets.artifacts.reference import ArtifactRef, Pointer
from marin_assets.artifacts.resources import ResourceConfig
from marin_assets.fields import as_number, check_integers, check_text_list, check_texts, normalize, operational, reject
from marin_assets.lm.config import AdamConfig, LlamaConfig, TrainerConfig
from marin_assets.lm.metrics import METRICS_FILE

HF_FOLDER = "hf"


class Checkpoint:
    """What an `ArtifactStep[Checkpoint]` holds: `hf/`, `metrics.jsonl` and the training state."""


LevanterCheckpoint = Checkpoint


def _check_cache(field: str, value: object) -> None:
    kind = value.recipe.kind if isinstance(value, ArtifactStep) else "tokens"
    if not isinstance(value, Pointer) or kind not in ("tokens", "adopted", "step"):
        reject(field, value, "a token cache, such as a handle from `tokenized`")


@dataclass(frozen=True, kw_only=True)
class TrainLm(TrainerConfig, Recipe):
    kind = "checkpoint"
    payload = HF_FOLDER + "/"
    live_files = (METRICS_FILE,)
    cores = math.inf

    datasets: dict[Pointer, float]
    validation: tuple[Pointer, ...] | None = None
    max_eval_batches: int | None = None
    checkpoint_every: int | None = operational()
    run_id: str | None = operational()
    tags: tuple[str, ...] = operational(())

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.datasets, Mapping) or not self.datasets:
            reject("datasets", self.datasets, "a dict from token caches to weights, such as {cache: 1.0}")
        weights = {}
        # In the order of their names, so that the order in which they are written changes nothing.
        for cache in sorted(self.datasets, key=str):
            _check_cache("each key of datasets", cache)
            weights[cache] = as_number(f"datasets: the weight of {cache}", self.datasets[cache], zero=True)
        if not any(weights.values()) or len(set(map(str, weights))) < len(weights):
            reject("datasets", self.datasets, "distinct caches with at least one weight above zero")
        normalize(self, "datasets", weights)
        if self.validation is not None:
            caches = self.validation if isinstance(self.validation, list | tuple) else [self.validation]
            for cache in caches:
                _check_cache("validation", cache)
            normalize(self, "validation", tuple(sorted(caches, key=str)))
        check_integers(self, "max_eval_batches", "checkpoint_every", optional=True)
        check_texts(self, "run_id", optional=True)
        check_text_list(self, "tags")

    @property
    def trainer(self) -> TrainerConfig:
        return TrainerConfig(**{field.name: getattr(self, field.name) for field in dataclasses.fields(TrainerConfig)})

    def describe(self) -> str:
        return (
            f"A Llama of {self.model.num_layers} layers and width {self.model.hidden_dim}, trained for "
            f"{self.num_train_steps:,} steps of {self.batch_size} x {self.seq_len} tokens."
        )

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.steps.training import run_training

        return run_training(self, job)


def train_lm(
    name: str,
    version: str,
    *,
    model: LlamaConfig,
    datasets: Mapping[Any, float],
    batch_size: int,
    num_train_steps: int,
    optimizer: AdamConfig | None = None,
    seq_len: int | None = None,
    z_loss_weight: float | None = None,
    validation: ArtifactRef | Sequence[Pointer] | None = None,
    max_eval_batches: int | None = None,
    evals: None = None,
    seed: int = 0,
    microbatch_size: int | None = None,
    precision: str = "f32",
    checkpoint_every: int | None = None,
    run_id: str | None = None,
    tags: Sequence[str] | None = None,
    resources: ResourceConfig | None = None,
) -> ArtifactStep[Checkpoint]:
    """A model trained on a weighted mixture of token caches. docs/training.md explains each argument."""
    if evals is not None:
        reject("evals", evals, "None: task evaluations are not supported")
    unchecked: dict[str, Any] = {"datasets": datasets, "validation": validation, "tags": tags}
    recipe = TrainLm(
        model=model,
        optimizer=AdamConfig() if optimizer is None else optimizer,
        batch_size=batch_size,
        seq_len=getattr(model, "max_seq_len", 1) if seq_len is None else seq_len,
        num_train_steps=num_train_steps,
        z_loss_weight=z_loss_weight,
        max_eval_batches=max_eval_batches,
        seed=seed,
        microbatch_size=microbatch_size,
        precision=precision,
        checkpoint_every=checkpoint_every,
        run_id=run_id,
        **unchecked,
    )
    return make_handle(name, version, recipe, resources)
