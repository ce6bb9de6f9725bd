"""The recipe of a checkpoint."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.checks import Check, CheckResults
from marin_assets.artifacts.graph.diff import flatten_values
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import Pointer, as_path
from marin_assets.artifacts.graph.recipe import Estimate, Job, Progress, Recipe
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source
from marin_assets.errors import ConfigError, shorten_list
from marin_assets.fields import (
    check_choice,
    check_integers,
    check_text_list,
    name_of,
    normalize,
    operational,
    reject,
)
from marin_assets.inference.model_files import HF_FOLDER, ModelFiles
from marin_assets.lm.config.models import CustomModel, ModelConfig, TransformerConfig
from marin_assets.redaction import redact
from marin_assets.steps.devices import claim_devices, release_devices
from marin_assets.steps.sources.eval_config import EvalConfig
from marin_assets.steps.sources.model import check_kind, checked_model, model_sources, open_model
from marin_assets.steps.sources.model_corrections import EXPORTED_FAMILY, TIED_HEAD
from marin_assets.steps.training.estimate import estimate_run, stored_model
from marin_assets.steps.training.frozen_model import FrozenModel, open_frozen
from marin_assets.steps.training.summary import summarize
from marin_assets.steps.training.validation import ValidationText, tasks_identity
from marin_assets.training.config import CustomObjective, TrainerConfig, TrainingSettings
from marin_assets.training.data_schedule import DataSettings
from marin_assets.training.leaks import describe_leaks, read_leaks
from marin_assets.training.metrics import METRICS_FILE, TEXT_PREFIXES, Row, read_metrics
from marin_assets.training.state_names import STATE_FOLDER, describe_missing_states, steps_with_states
from marin_assets.training.tracking import WandbRun

if TYPE_CHECKING:
    from marin_assets.lm.sharding import Runtime
    from marin_assets.training.objective import Objective
    from marin_assets.training.validation import Validation

LOSS_FINITE = Check("loss_finite", "The loss is a finite number at every step.", blocking=True)
LOSS_FALLING = Check("loss_falling", "The loss is lower over the run's last tenth than over its first.", blocking=False)
CAUSAL = Check("model_is_causal", "Each position sees only earlier tokens of its own document.", blocking=False)
_LIVE_METRICS = ("loss", "learning_rate", "tokens_per_second")
"""A user's own optimizer has no learning rate that we know of."""


@dataclass(frozen=True, kw_only=True)
class TrainLm(TrainingSettings, DataSettings, Recipe):
    kind = "checkpoint"
    corrections = (TIED_HEAD, EXPORTED_FAMILY)
    payload = HF_FOLDER + "/"
    live_files = (METRICS_FILE,)
    cores = math.inf
    is_distributed = True
    costly_files = f"{STATE_FOLDER}/"
    ignored_on_resume = ("validation", "max_eval_batches", "evals", "eval_every")

    model: ModelConfig | None = None
    init_from: str | Pointer | None = None
    objective: CustomObjective | None = None
    validation: tuple[Pointer, ...] | None = None
    max_eval_batches: int | None = None
    evals: EvalConfig | None = None
    eval_every: int = 1000
    wandb: bool = operational(True)
    run_id: str | None = operational()
    tags: tuple[str, ...] = operational(())
    seq_len_follows_model: bool = dataclasses.field(default=False, init=False, compare=False, repr=False)
    """Whether `train_lm` was called without `seq_len`. Only a sweep needs to know, so it is not stored."""

    def __post_init__(self) -> None:
        TrainingSettings.__post_init__(self)
        DataSettings.__post_init__(self)
        if self.model is not None or self.init_from is None:
            self.check_model(self.model)
        if self.init_from is not None:
            normalize(self, "init_from", checked_model("init_from", self.init_from))
        if not isinstance(self.objective, CustomObjective | None):
            reject("objective", self.objective, "a CustomObjective, such as CustomObjective(my_loss)")
        if sum(isinstance(value, FrozenModel) for value in codec.walk(self.objective)) > len(self.frozen_models):
            raise ConfigError("objective: a FrozenModel must be an argument by itself, not inside a list or dict")
        if not isinstance(self.evals, EvalConfig | None):
            normalize(self, "evals", None if self.evals in ([], ()) else EvalConfig(self.evals))
        check_integers(self, "eval_every")
        check_integers(self, "max_eval_batches", optional=True)
        for cache in (cache for mixture in self.mixtures for cache in mixture):
            check_kind("each key of datasets", cache, "tokens", "a token cache, such as a handle from `tokenized`")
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

    @property
    def extras(self) -> tuple[str, ...]:
        return ("eval",) if self.evals else ()

    @property
    def frozen_models(self) -> dict[str, FrozenModel]:
        arguments = (self.objective and self.objective.arguments) or {}
        return {name: value for name, value in arguments.items() if isinstance(value, FrozenModel)}

    @property
    def validation_text(self) -> ValidationText:
        max_tokens = self.max_eval_batches and self.max_eval_batches * self.batch_size * self.seq_len
        if self.validation is None:
            return ValidationText(tuple(self.caches), True, max_tokens)
        return ValidationText(self.validation, False, max_tokens)

    def sources(self) -> list[Source]:
        return [*self.sources_on_resume(), *(self.evals.sources() if self.evals else ())]

    def sources_on_resume(self) -> list[Source]:
        models = [self.init_from, *(frozen.model for frozen in self.frozen_models.values())]
        return [source for model in models for source in model_sources(model)]

    def cached_warnings(self, files: Collection[str]) -> list[str]:
        saved = steps_with_states(files)
        last_step = self.num_train_steps or max(saved, default=0)
        missing = describe_missing_states(self.keep_checkpoint_every, last_step, saved)
        return [*self.optimizer.warnings, *([missing] if missing else [])]

    def describe(self) -> str:
        if isinstance(self.model, TransformerConfig):
            family = type(self.model).__name__.removesuffix("Config")
            what = f"A {family} of {self.model.num_layers} layers and width {self.model.hidden_dim}"
        else:
            what = f"A {name_of(self.model.build)}" if self.model else f"The model of {self.init_from}"
        length = f"{self.num_train_steps:,} steps" if self.num_train_steps else f"{self.num_train_epochs:g} epochs"
        loss = f" on the loss {name_of(self.objective.function)}" if self.objective else ""
        frozen = f", with {', '.join(self.freeze)} frozen" if self.freeze else ""
        return f"{what}, trained{loss} for {length} at {self.batch_size} x {self.seq_len} tokens a step{frozen}."

    def checks(self) -> tuple[Check, ...]:
        return LOSS_FINITE, LOSS_FALLING, *([CAUSAL] if isinstance(self.model, CustomModel) else [])

    def run_checks(self, job: Job) -> CheckResults:
        losses = [row["loss"] for row in read_metrics(job.output)]
        bad = sum(not math.isfinite(loss) for loss in losses)
        results = LOSS_FINITE.result(not bad, f"{len(losses) - bad:,} of {len(losses):,} steps have a finite loss")
        if CAUSAL in self.checks():
            results |= CAUSAL.result(not (leaks := read_leaks(job.output)), describe_leaks(leaks))
        tenth = math.ceil(len(losses) / 10)
        first, last = sum(losses[:tenth]) / tenth, sum(losses[-tenth:]) / tenth
        return results | LOSS_FALLING.result(
            last < first or len(losses) == 1, f"the loss went from {first:.3f} to {last:.3f}"
        )

    def planned_model(self, inputs: Mapping[str, str]) -> ModelConfig | None:
        """As far as it is known without building anything."""
        if self.model is not None or self.init_from is None:
            return self.model
        earlier = training_of(self.init_from)
        return earlier.planned_model(inputs) if earlier else stored_model(self.init_from, inputs)

    def estimate(self, resources: ResourceConfig, inputs: Mapping[str, str]) -> Estimate:
        return estimate_run(self, self, lambda: self.planned_model(inputs), resources, inputs)

    def build(self, job: Job) -> dict[str, Any]:
        devices = claim_devices(job)
        from marin_assets.training.init_from import model_to_train
        from marin_assets.training.run import run_training
        from marin_assets.training.runtime import choose_runtime
        from marin_assets.training.step import Trainer
        from marin_assets.training.token_data import open_batches, shared_tokenizer

        def log(text: str) -> None:
            if job.rank.index == 0:
                print(text)

        def on_step(row: Row, evaluations: Row) -> None:
            if shown := [f"{name} {value:.4g}" for name, value in evaluations.items() if not name.endswith("_stderr")]:
                log(f"step {row['step']}: {shorten_list(shown, 12)}")
            metrics = {"loss": f"{row['loss']:.3f}", "tokens/s": f"{row['tokens_per_second']:,.0f}"}
            latest.update({name: row[name] for name in _LIVE_METRICS if name in row})
            latest.update({name: value for name, value in evaluations.items() if name.startswith(TEXT_PREFIXES)})
            values = {name: value for name, value in latest.items() if math.isfinite(value)}
            job.report(Progress(row["step"], steps, "steps", metrics, values))

        latest: Row = {}  # Not every report is passed on, so each carries the last validation.
        for warning in self.optimizer.warnings:
            log(f"warning: {warning}")
        tokenizer = shared_tokenizer([*self.caches, *(self.validation or ())], job.path)
        init_from = None if self.init_from is None else open_model(self.init_from, job)
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(TrainingSettings)}
        settings["model"] = model_to_train(init_from, self.model, tokenizer, log) if init_from else self.model
        vocab_size = init_from.config()["vocab_size"] if init_from else tokenizer.vocab_size
        frozen = {name: open_frozen(model, job, tokenizer) for name, model in self.frozen_models.items()}
        known_to_all = min([vocab_size, *(files.config()["vocab_size"] for files, _ in frozen.values())])
        batches, steps = open_batches(self, self, job.path, known_to_all, log)
        config = TrainerConfig(
            **codec.snapshot(settings, "train_lm", replace=job.path),  # The user's code gets handles as paths.
            vocab_size=vocab_size,
            num_train_steps=steps,
        )
        runtime = choose_runtime(
            config, devices, job.resources.slice_count, log, [model for _, model in frozen.values()]
        )
        wandb = WandbRun(f"{job.name}@{job.version}", flatten_values(redact(job.config)), self.run_id, self.tags)
        totals = run_training(
            Trainer(config, self._objective(job, batches, frozen, runtime), runtime),
            tokenizer,
            job.output,
            init_from=init_from,
            validation=self._validation(job, config.evaluation_window),
            wandb=wandb if self.wandb and job.rank.index == 0 else None,
            on_step=on_step,
            log=log,
        )
        release_devices(job)
        return {} if job.rank.index else summarize(read_metrics(job.output), totals)

    def _objective(
        self, job: Job, batches: Any, frozen: Mapping[str, tuple[ModelFiles, ModelConfig]], runtime: "Runtime"
    ) -> "Objective":
        from marin_assets.inference.language_model import LanguageModel
        from marin_assets.training.custom_objective import UserLoss
        from marin_assets.training.objective import NextToken

        shared = (batches, self.seq_len, self.z_loss_weight or 0.0, self.freeze)
        if self.objective is None:
            return NextToken(*shared)
        models = {
            name: LanguageModel.load(
                files, runtime, model if isinstance(model, CustomModel) else None, self.seq_len, with_tokenizer=False
            ).weights
            for name, (files, model) in frozen.items()
        }
        others = {name: value for name, value in (self.objective.arguments or {}).items() if name not in models}
        arguments = codec.snapshot(others, "objective", replace=job.path)
        return UserLoss(*shared, function=self.objective.function, arguments=arguments, constants=models)

    def _validation(self, job: Job, window: int) -> "Validation":
        from marin_assets.training.validation import Validation

        texts = self.validation_text.open(job.path)
        tasks, tasks_every = (self.evals.load(job, window), self.evals.every) if self.evals else (None, None)
        first = job.config_in_0_1 or job.config
        return Validation(
            texts,
            self.eval_every,
            tasks,
            tasks_every or self.eval_every,
            tasks_identity(self.evals, job),
            any(first.get(name) != job.config.get(name) for name in ("validation", "max_eval_batches")),
            job.doubts,
        )


def training_of(model: object) -> TrainLm | None:
    handle = as_path(model).artifact if isinstance(model, Pointer) else None
    return handle.recipe if isinstance(handle, ArtifactStep) and isinstance(handle.recipe, TrainLm) else None
