"""What the recipes of all checkpoints share: where they start, how they are validated, and how they run."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.checks import Check, CheckResults
from marin_assets.artifacts.graph.diff import flatten_values
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job, Payload
from marin_assets.artifacts.graph.sources import Source, SourceState
from marin_assets.errors import ConfigError, shorten_list
from marin_assets.fields import check_choice, check_integers, check_text_list, name_of, normalize, operational, reject
from marin_assets.inference.model_files import HF_FOLDER
from marin_assets.lm.config.models import CustomModel, ModelConfig, TransformerConfig
from marin_assets.redaction import redact
from marin_assets.steps.devices import claim_devices, release_devices
from marin_assets.steps.sources.eval_config import EvalConfig
from marin_assets.steps.sources.model import check_kind, checked_model, model_sources
from marin_assets.steps.sources.prefetch import prefetch_models, prefetch_web_files, with_web_copies
from marin_assets.steps.training.arithmetic import began_with_kernels, note_arithmetic
from marin_assets.steps.training.branch_point import MayBranch
from marin_assets.steps.training.checks import CAUSAL, LOSS_FALLING, LOSS_FINITE, REPLAY_EXACT, Trend, check_run
from marin_assets.steps.training.estimate import recipe_of
from marin_assets.steps.training.planned import Planned
from marin_assets.steps.training.progress import StepReporter
from marin_assets.steps.training.summary import summarize, summarize_branch
from marin_assets.steps.training.validation import ValidationText, tasks_identity
from marin_assets.training.activities import Activity
from marin_assets.training.config import TrainerConfig, TrainingSettings
from marin_assets.training.data_settings import RunLength
from marin_assets.training.metrics import METRICS_FILE, Row, read_metrics
from marin_assets.training.state_names import STATE_FOLDER, describe_missing_states, profiled_steps, state_folders
from marin_assets.training.tracking import WandbRun

if TYPE_CHECKING:
    from marin_assets.lm.sharding import Runtime
    from marin_assets.steps.training.start import Start
    from marin_assets.training.loop import Phase
    from marin_assets.training.step import Trainer
    from marin_assets.training.token_data import Vocabulary
    from marin_assets.training.validation import Validation

_DATA_FIELDS = ("datasets", "stages", "preferences", "prompts", "prompt_key", "chat")

Log = Callable[[str], None]


def quiet(text: str) -> None:
    """A log for what has been said already."""


class Prepared(NamedTuple):
    trainer: "Trainer"
    start: "Start"
    counts: Mapping[str, float] = {}
    """Of its examples, for the summary."""


@dataclass(frozen=True, kw_only=True)
class Trains(Planned, MayBranch):
    kind = "checkpoint"
    payload = Payload(HF_FOLDER + "/")
    live_files = (METRICS_FILE,)
    cores = math.inf
    is_distributed = True
    costly_files = f"{STATE_FOLDER}/"
    ignored_on_resume = ("validation", "max_eval_batches", "evals", "eval_every", "norms_every")
    own_metrics: ClassVar[tuple[str, ...]] = ()
    """The objective's chief metrics, which show while it trains and are drawn afterwards."""
    trend: ClassVar[Trend] = (LOSS_FALLING, "loss", -1)

    validation: tuple[Pointer, ...] | None = None
    max_eval_batches: int | None = None
    evals: EvalConfig | None = None
    eval_every: int = 1000
    wandb: bool = operational(True)
    run_id: str | None = operational()
    tags: tuple[str, ...] = operational(())
    cpu_kernels: bool | None = operational()
    """Only `reproduce` sets it, to what the recorded run chose."""

    def __post_init__(self) -> None:
        TrainingSettings.__post_init__(self)
        RunLength.__post_init__(self)
        if self.model is not None or self.init_from is None:
            self.check_model(self.model)
        if self.init_from is not None:
            normalize(self, "init_from", checked_model("init_from", self.init_from))
        elif self.lora:
            raise ConfigError("lora adapts a model that is already trained. Name it with init_from=.")
        if not isinstance(self.evals, EvalConfig | None):
            normalize(self, "evals", None if self.evals in ([], ()) else EvalConfig(self.evals))
        check_integers(self, "eval_every")
        check_integers(self, "max_eval_batches", optional=True)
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
    def validation_text(self) -> ValidationText:
        """A branch is scored on as much text as its parent, whatever its own batch size."""
        max_tokens = self.max_eval_batches and self.max_eval_batches * self.phases[0].batch_size * self.seq_len
        return ValidationText(self.validation or (), False, max_tokens)

    def sources(self) -> list[Source]:
        return [*self.sources_on_resume(), *(self.evals.sources() if self.evals else ())]

    def sources_on_resume(self) -> list[Source]:
        if self.branch is None:
            return self.own_sources()
        return list({source.label: source for phase in self.phases for source in phase.own_sources()}.values())

    def own_sources(self) -> list[Source]:
        """Those that its own steps read, and not only the steps before it branched."""
        return [source for model in self.own_models() for source in model_sources(model)]

    def own_models(self) -> list[str | Pointer | None]:
        """Those that its own steps load."""
        return [self.init_from]

    def prefetch(self, sources: Mapping[str, SourceState], cache: str) -> None:
        if self.evals:
            self.evals.prefetch(sources, cache)
        prefetch_models([model for phase in self.phases for model in phase.own_models()], sources, cache)
        prefetch_web_files(sources, cache)

    def cached_warnings(self, files: Collection[str]) -> list[str]:
        saved, warnings = state_folders(files), list(self.optimizer.warnings)
        last_step = max(saved, default=0) if self.branch else self.num_train_steps or max(saved, default=0)
        if missing := describe_missing_states(self.keep_checkpoint_every, self.branch_step, last_step, saved):
            warnings.append(missing)
        if unprofiled := sorted(set(self.profile_steps) - profiled_steps(files)):
            steps = shorten_list(list(map(str, unprofiled)), 6)
            warnings.append(f"it has no profile of step {steps}. A `branch` from before can take steps again for one.")
        return warnings

    def describe(self) -> str:
        if self.branch is None:
            return self.describe_run()
        return f"{self.branch.describe()}." + ("" if self.branch.stops else f" {self.describe_run()}")

    def describe_run(self) -> str:
        raise NotImplementedError

    def describe_model(self) -> str:
        if isinstance(self.model, TransformerConfig):
            family = type(self.model).__name__.removesuffix("Config")
            return f"A {family} of {self.model.num_layers} layers and width {self.model.hidden_dim}"
        return f"A {name_of(self.model.build)}" if self.model else f"The model of {self.init_from}"

    def describe_trained_weights(self) -> str:
        if self.lora:
            return f", with LoRA of rank {self.lora.rank}"
        return f", with {', '.join(self.freeze)} frozen" if self.freeze else ""

    def checks(self) -> tuple[Check, ...]:
        causal = [CAUSAL] if isinstance(self.model, CustomModel) else []
        return LOSS_FINITE, self.trend[0], *causal, *([REPLAY_EXACT] if self.branch else [])

    def run_checks(self, job: Job) -> CheckResults:
        return check_run(job.output, self.checks(), self.trend, self.branch_step)

    def vocabulary(self, job: Job, log: Log) -> "Vocabulary":
        """That of its data."""
        raise NotImplementedError

    def open_start(self, job: Job, log: Log, vocabulary: "Vocabulary | None" = None) -> "Start":
        from marin_assets.steps.training.start import open_start

        vocabulary = vocabulary or self.vocabulary(job, log)
        return open_start(self.init_from, self.model, vocabulary, job, log, is_lora=bool(self.lora))

    def own_evaluation(self) -> str:
        """Names what its objective is evaluated on, if a branch has changed that."""
        return ""

    def prepare(self, job: Job, devices: list[Any], log: Log, cleanup: ExitStack) -> Prepared:
        """Open and check the data, and make the objective."""
        raise NotImplementedError

    def trainer_config(self, job: Job, start: "Start", **more: Any) -> TrainerConfig:
        # The user's code gets handles as paths.
        settings = codec.snapshot(self._settings() | {"model": start.model}, "the run's settings", replace=job.path)
        settings["is_post_training"] = start.vocabulary.is_post_training or bool(self.lora)
        settings["stop_step"] = self.stop_step
        settings |= self.workload(start.model, start.vocab_size)
        return TrainerConfig(**settings | more, vocab_size=start.vocab_size, adapted_tokens=start.adapted_tokens)

    def runtime(
        self, job: Job, config: TrainerConfig, devices: list[Any], log: Log, other_models: Sequence[ModelConfig] = ()
    ) -> "Runtime":
        """A run that resumes keeps to the arithmetic that it began with, if it can."""
        from marin_assets.training.runtime import choose_runtime

        has_parent = self.branches_from is not None and self.branches_from.name in job.inputs
        earlier = began_with_kernels(job.output, has_parent, log)
        wanted = self.cpu_kernels if earlier is None else earlier
        runtime = choose_runtime(config, devices, job.resources.slice_count, log, other_models, kernels=wanted)
        if wanted and not runtime.kernels:
            log("warning: this run began with our CPU kernels, so it will match an unbroken one only within rounding")
        if not earlier and job.rank.index == 0:  # Also where XLA was inferred: a branch's earlier phases ask again.
            note_arithmetic(job.output, runtime.kernels)
        return runtime

    def settings_to_reproduce(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        return {"cpu_kernels": summary.get("cpu_kernels", False)}

    def more_summary(self, job: Job, rows: list[Row]) -> dict[str, Any]:
        return {}

    def on_step(self, job: Job, row: Row, log: Log) -> None:
        """Say more of a step that has just been taken."""

    def build(self, job: Job) -> dict[str, Any]:
        with ExitStack() as cleanup:
            return self._train(with_web_copies(job), cleanup)

    def _train(self, job: Job, cleanup: ExitStack) -> dict[str, Any]:
        job.announce(Activity.START_UP, 0)
        devices = claim_devices(job)
        from marin_assets.data.chat import chat_template
        from marin_assets.steps.training.past import open_origin
        from marin_assets.training.run import run_training

        def log(text: str) -> None:
            if job.rank.index == 0:
                print(text)

        def on_step(row: Row, evaluations: Row) -> None:
            if origin:
                origin.check_replayed(row)
            reporter.report(row, evaluations, trainer.config.last_step)
            self.on_step(job, row, log)

        reporter = StepReporter(job, self.own_metrics, log)
        for warning in self.optimizer.warnings:
            log(f"warning: {warning}")
        origin = open_origin(self.branch, self.parent.precision, job, log) if self.branch else None
        trainer, start, counts = self.prepare(job, devices, log, cleanup)
        earlier = self._past(job, trainer, start, lambda run: run.prepare(job, devices, quiet, cleanup).trainer)
        if self.evals and self.evals.chat:
            chat_template(start.vocabulary.tokenizer)  # Now, and not at the first evaluation.
        wandb = WandbRun(f"{job.name}@{job.version}", flatten_values(redact(job.config)), self.run_id, self.tags)
        totals = run_training(
            trainer,
            start.vocabulary,
            job.output,
            init_from=start.weights,
            validation=self._validation(job, trainer.config.evaluation_window),
            wandb=wandb if self.wandb and self.stop_step is None and job.rank.index == 0 else None,
            on_step=on_step,
            log=log,
            earlier=earlier,
            on_resume=origin.check_start if origin else lambda step: None,
            announce=job.announce,
        )
        release_devices(job)
        job.announce(Activity.DONE, 0)
        if job.rank.index:
            return {}
        rows = read_metrics(job.output)
        summary = summarize(rows, totals, trainer.config.rows_of_step, self.own_metrics)
        summary |= summarize_branch(self.branch, origin, rows) if self.branch and origin else {}
        return summary | dict(counts) | self.more_summary(job, rows)

    def _past(self, job: Job, own: "Trainer", start: "Start", open_: Callable[[Self], "Trainer"]) -> list["Phase"]:
        from marin_assets.steps.training.past import check_same_tokens, earlier_phase

        self.check_has_steps(own.config.num_train_steps)
        if self.branch and not self.branch.before.keys().isdisjoint(_DATA_FIELDS):
            check_same_tokens(self.parent.open_start(job, quiet), start)
        return [
            earlier_phase(run, following.branch_step, own, job, functools.partial(open_, run))
            for run, following in itertools.pairwise(self.phases)
        ]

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
            tasks_identity(self.evals, job) + self.own_evaluation(),
            any(first.get(name) != job.config.get(name) for name in ("validation", "max_eval_batches")),
            job.doubts,
        )


def training_of(model: object) -> Trains | None:
    return recipe if isinstance(recipe := recipe_of(model), Trains) else None
