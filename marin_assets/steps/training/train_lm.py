"""Checkpoints: the recipe of a training run. The `training` package carries it out."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.checks import Check, CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import ArtifactRef, Pointer
from marin_assets.artifacts.graph.recipe import Estimate, Job, Recipe
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source
from marin_assets.errors import ConfigError
from marin_assets.fields import (
    as_number,
    check_choice,
    check_integers,
    check_numbers,
    check_steps_or_share,
    check_text_list,
    normalize,
    operational,
    reject,
)
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.steps.sources.eval_config import EvalConfig
from marin_assets.steps.sources.model import HF_FOLDER, check_kind, checked_model, model_sources
from marin_assets.training.config import MeshConfig, TrainingSettings
from marin_assets.training.metrics import METRICS_FILE, read_metrics
from marin_assets.training.optimizer_config import AdamConfig, OptimizerConfig

LOSS_FINITE = Check("loss_finite", "The loss is a finite number at every step.", blocking=True)
LOSS_FALLING = Check("loss_falling", "The loss is lower over the run's last tenth than over its first.", blocking=False)

Weights = Mapping[Any, float]


class Checkpoint:
    """What an `ArtifactStep[Checkpoint]` holds: `hf/`, `metrics.jsonl` and the training state."""


LevanterCheckpoint = Checkpoint


def _checked_weights(datasets: object) -> dict[Pointer, float]:
    """In the order of their names, so that the order in which they are written changes nothing."""
    if not isinstance(datasets, Mapping) or not datasets:
        reject("datasets", datasets, "a dict from token caches to weights, or a list of (start, dict) stages")
    weights = {}
    for cache in sorted(datasets, key=str):
        check_kind("each key of datasets", cache, "tokens", "a token cache, such as a handle from `tokenized`")
        weights[cache] = as_number(f"datasets: the weight of {cache}", datasets[cache], zero=True)
    if not any(weights.values()) or len(set(map(str, weights))) < len(weights):
        reject("datasets", datasets, "distinct caches with at least one weight above zero")
    return weights


@dataclass(frozen=True)
class Stage:
    """A later mixture, which takes over after `start` steps or, below 1, that share of the run."""

    start: float
    datasets: dict[Pointer, float]

    def __post_init__(self) -> None:
        check_steps_or_share(self, "start")
        normalize(self, "datasets", _checked_weights(self.datasets))


@dataclass(frozen=True, kw_only=True)
class TrainLm(TrainingSettings, Recipe):
    kind = "checkpoint"
    payload = HF_FOLDER + "/"
    live_files = (METRICS_FILE,)
    cores = math.inf
    is_distributed = True

    model: ModelConfig | None = None
    init_from: str | Pointer | None = None
    datasets: dict[Pointer, float]
    stages: tuple[Stage, ...] = ()
    num_train_steps: int | None = None
    num_train_epochs: float | None = None
    validation: tuple[Pointer, ...] | None = None
    max_eval_batches: int | None = None
    evals: EvalConfig | None = None
    eval_every: int = 1000
    wandb: bool = operational(True)
    run_id: str | None = operational()
    tags: tuple[str, ...] = operational(())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is not None or self.init_from is None:
            self.check_model(self.model)
        if self.init_from is not None:
            normalize(self, "init_from", checked_model("init_from", self.init_from))
        if not isinstance(self.evals, EvalConfig | None):
            normalize(self, "evals", None if self.evals in ([], ()) else EvalConfig(self.evals))
        check_integers(self, "eval_every")
        if (self.num_train_steps is None) == (self.num_train_epochs is None):
            raise ConfigError("give the run's length as either num_train_steps or num_train_epochs")
        check_integers(self, "num_train_steps", "max_eval_batches", optional=True)
        check_numbers(self, "num_train_epochs", optional=True)
        normalize(self, "datasets", _checked_weights(self.datasets))
        normalize(self, "stages", tuple(self.stages))
        if self.num_train_steps:
            self.stage_starts(self.num_train_steps)
        if self.validation is not None:
            caches = self.validation if isinstance(self.validation, list | tuple) else [self.validation]
            for cache in caches:
                check_kind("validation", cache, "tokens", "token caches, such as handles from `tokenized`")
            normalize(self, "validation", tuple(sorted(caches, key=str)))
        is_valid_id = isinstance(self.run_id, str) and self.run_id.strip() and set(self.run_id).isdisjoint("/\\#?%:;,'")
        if self.run_id is not None and not is_valid_id:
            reject("run_id", self.run_id, "a W&B run id, without any of / \\ # ? % : ; , '")
        check_text_list(self, "tags")
        check_choice(self, "wandb", (False, True))

    def stage_starts(self, steps: int) -> list[int]:
        starts = [0, *(round(stage.start * (1 if stage.start >= 1 else steps)) for stage in self.stages)]
        if any(earlier >= later for earlier, later in itertools.pairwise([*starts, steps])):
            reject("datasets: the steps at which stages start", starts, f"rising, and below the run's {steps} steps")
        return starts

    @property
    def mixtures(self) -> list[dict[Pointer, float]]:
        return [self.datasets, *(stage.datasets for stage in self.stages)]

    @property
    def caches(self) -> list[Pointer]:
        """Those of every stage, each once."""
        by_name = {str(cache): cache for mixture in self.mixtures for cache in mixture}
        return [by_name[name] for name in sorted(by_name)]

    @property
    def extras(self) -> tuple[str, ...]:
        return ("eval",) if self.evals else ()

    def sources(self) -> list[Source]:
        return [*model_sources(self.init_from), *(self.evals.sources() if self.evals else ())]

    def describe(self) -> str:
        if isinstance(self.model, TransformerConfig):
            family = type(self.model).__name__.removesuffix("Config")
            what = f"A {family} of {self.model.num_layers} layers and width {self.model.hidden_dim}"
        else:
            what = f"A {self.model.build.__name__}" if self.model else f"The model of {self.init_from}"
        length = f"{self.num_train_steps:,} steps" if self.num_train_steps else f"{self.num_train_epochs:g} epochs"
        return f"{what}, trained for {length} at {self.batch_size} x {self.seq_len} tokens a step."

    def checks(self) -> tuple[Check, ...]:
        return LOSS_FINITE, LOSS_FALLING

    def run_checks(self, job: Job) -> CheckResults:
        losses = [row["loss"] for row in read_metrics(job.output)]
        bad = sum(not math.isfinite(loss) for loss in losses)
        results = LOSS_FINITE.result(not bad, f"{len(losses) - bad:,} of {len(losses):,} steps have a finite loss")
        tenth = math.ceil(len(losses) / 10)
        first, last = sum(losses[:tenth]) / tenth, sum(losses[-tenth:]) / tenth
        return results | LOSS_FALLING.result(
            last < first or len(losses) == 1, f"the loss went from {first:.3f} to {last:.3f}"
        )

    def estimate(self, resources: ResourceConfig, inputs: Mapping[str, str]) -> Estimate:
        from marin_assets.steps.training.estimate import forecast

        return forecast(self, resources, inputs)

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.steps.devices import claim_devices

        devices = claim_devices(job)
        from marin_assets.training.run import run_training

        return run_training(self, job, devices)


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
