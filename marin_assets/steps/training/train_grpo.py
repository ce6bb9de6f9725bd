"""`train_grpo`: a model trained on its own samples, by the user's reward."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.checks import Check
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source
from marin_assets.errors import ConfigError, MarinError
from marin_assets.fields import (
    check_flags,
    check_integers,
    check_numbers,
    check_text_list,
    check_texts,
    checked_call,
    name_of,
    normalize,
    reject,
    suggests_keywords,
)
from marin_assets.inference.config import LONGEST_SCORED, SamplingSettings
from marin_assets.lm.config.models import ModelConfig
from marin_assets.lm.estimates import frozen_parameters
from marin_assets.lm.lora_config import LoraConfig
from marin_assets.steps.local_copies import local_inputs
from marin_assets.steps.preview import excerpt
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.model import ModelName, open_model
from marin_assets.steps.training.estimate import Inputs
from marin_assets.steps.training.post_training import Options, PostTrains, starting_fields
from marin_assets.steps.training.recipe import Log, Prepared
from marin_assets.steps.training.rewards import checked_reward, question_of, samples_table, telling_samples
from marin_assets.steps.training.train_lm import Checkpoint
from marin_assets.training.config import TrainerConfig
from marin_assets.training.metrics import Row
from marin_assets.training.optimizer_config import OptimizerConfig

if TYPE_CHECKING:
    from marin_assets.data.tokenizer import Tokenizer
    from marin_assets.lm.sharding import Runtime
    from marin_assets.training.objective import Objective
    from marin_assets.training.prompts import Task
    from marin_assets.training.token_data import Vocabulary

REWARD_RISING = Check(
    "reward_rising", "The reward is higher over the run's last tenth than over its first.", blocking=False
)
_ASSUMED_PROMPT_TOKENS, _STEPS_BETWEEN_SAMPLES = 256, 10


@dataclass(frozen=True, kw_only=True)
class TrainGrpo(PostTrains):
    own_metrics = ("reward", "completion_tokens", "equal_reward_share")
    trend = (REWARD_RISING, "reward", 1)

    prompts: tuple[corpus.Part, ...]
    reward: Callable[..., Any]
    reward_arguments: dict[str, Any] | None = None
    group_size: int = 8
    max_tokens: int = 512
    temperature: float = 1.0
    kl_weight: float = 0.0
    stop: Any = ()
    chat: bool = False
    prompt_key: str = "prompt"

    def __post_init__(self) -> None:
        check_integers(self, "group_size", minimum=2)
        super().__post_init__()
        normalize(self, "prompts", tuple(self.prompts))
        normalize(self, "reward_arguments", checked_call("reward", self.reward, self.reward_arguments, positional=2))
        check_integers(self, "max_tokens")
        check_numbers(self, "temperature")
        check_numbers(self, "kl_weight", zero=True)
        check_text_list(self, "stop")
        check_flags(self, "chat")
        check_texts(self, "prompt_key")

    @property
    def rows(self) -> int:
        return self.batch_size * self.group_size

    def check_microbatch(self) -> None:
        if self.rows % (self.microbatch_size or 1):
            reject("microbatch_size", self.microbatch_size, f"a divisor of the {self.rows} samples of a step")

    @property
    def examples_name(self) -> str:
        return f"{self.prompt_key} of {', '.join(map(str, self.prompts))}"

    def own_sources(self) -> list[Source]:
        return [*super().own_sources(), *corpus.file_sources(self.prompts)]

    def describe_run(self) -> str:
        return (
            f"{self.describe_model()}, trained by GRPO on the reward {name_of(self.reward)} "
            f"for {self.describe_length()} at {self.batch_size} prompts x {self.group_size} samples a step"
            f"{self.describe_trained_weights()}."
        )

    @property
    def _copies_start(self) -> bool:
        """Under an adapter, the model's own weights are the reference."""
        return bool(self.kl_weight) and not self.lora

    def workload(self, model: ModelConfig, vocab_size: int) -> dict[str, Any]:
        """The run puts its own prompts' length in the place of the assumed one."""
        assumed = _whole_lanes(_ASSUMED_PROMPT_TOKENS + self.max_tokens, getattr(model, "max_seq_len", self.seq_len))
        return super().workload(model, vocab_size) | {
            "seq_len": self.seq_len if self.model else assumed,
            "generates": True,
            "frozen_parameters": frozen_parameters([(model, vocab_size)] if self._copies_start else []),
        }

    def planned_objective(self, config: TrainerConfig, runtime: "Runtime", inputs: Inputs) -> "Objective":
        from marin_assets.training.sequence_rows import RowLayout

        return self._objective(config, runtime, RowLayout.largest(config, runtime), None, lambda shapes: shapes)

    def _objective(
        self, config: TrainerConfig, runtime: "Runtime", layout: Any, sampler: Any, load: Callable[[Any], Any]
    ) -> "Objective":
        from marin_assets.lm.any_model import model_shapes
        from marin_assets.training.grpo import Grpo

        return Grpo(
            rollouts=sampler,
            layout=layout,
            runtime=runtime,
            temperature=self.temperature,
            kl_weight=self.kl_weight,
            freeze=self.freeze,
            constants=load(model_shapes(config.model, config.vocab_size, runtime)) if self._copies_start else None,
        )

    def vocabulary(self, job: Job, log: Log) -> "Vocabulary":
        return _vocabulary_of(*self._tasks(job)[:2])

    def _tasks(self, job: Job) -> tuple[list["Task"], "Tokenizer", int]:
        """Also the model's tokenizer and window."""
        from marin_assets.training.prompts import read_tasks

        files = open_model(self.init_from or "", job)
        tokenizer, window = files.tokenizer(), self.seq_len if self.model else files.window()
        tasks = read_tasks(
            corpus.resolve_files(self.prompts, job), tokenizer, window, prompt_key=self.prompt_key, chat=self.chat
        )
        if not tasks:
            raise MarinError(f"there is no prompt in {corpus.describe_parts(self.prompts)}")
        return tasks, tokenizer, window

    def prepare(self, job: Job, devices: list[Any], log: Log, cleanup: ExitStack) -> Prepared:
        from marin_assets.data.tokenizer import Tokenizer
        from marin_assets.training.rollouts import Sampler
        from marin_assets.training.sequence_rows import RowLayout
        from marin_assets.training.step import Trainer

        files = open_model(self.init_from or "", job)
        for cache in self.validation or ():
            files.check_fits(Tokenizer.from_folder(job.path(cache)), str(cache))
        tasks, tokenizer, window = self._tasks(job)
        for warning in files.generation_warnings(is_sampling=True):
            log(f"warning: {warning}")
        start = self.open_start(job, log, _vocabulary_of(tasks, tokenizer))
        schedule = self.schedule(
            lambda run: len(tasks if run.examples_name == self.examples_name else run._tasks(job)[0])
        )
        self.warn_of_repeats(schedule, "prompts", log)
        longest = min(max(len(task.ids) for task in tasks) + self.max_tokens - 1, window)
        config = self.config_for(job, start, schedule, window if self.model else _whole_lanes(longest, window))
        try:
            runtime = self.runtime(job, config, devices, log)
        except ConfigError as error:
            raise ConfigError(f"a step has {self.batch_size} x {self.group_size} samples, and {error}") from None
        arguments = codec.snapshot(self.reward_arguments or {}, "arguments", cleanup.enter_context(local_inputs(job)))
        sampler = Sampler(
            tasks=tasks,
            schedule=schedule,
            group_size=self.group_size,
            settings=SamplingSettings(
                max_tokens=self.max_tokens, temperature=self.temperature, stop=self.stop, seed=self.seed
            ),
            reward=checked_reward(self.reward, arguments),
            tokenizer=tokenizer,
            runtime=runtime,
            window=window,
            folder=job.output,
        )
        assert start.weights is not None
        layout = RowLayout.choose(
            config, runtime, members=1, longest=longest, largest_tree=longest, step_tokens=self.rows * longest
        )
        objective = self._objective(config, runtime, layout, sampler, start.weights.load)
        return Prepared(Trainer(config, objective, runtime), start, {"prompts": len(tasks)})

    def on_step(self, job: Job, row: Row, log: Log) -> None:
        is_shown = job.rank.index == 0 and (row["step"] == 1 or row["step"] % _STEPS_BETWEEN_SAMPLES == 0)
        for sample in telling_samples(job.output, row["step"]) if is_shown else ():
            question, answer = excerpt(question_of(sample)), excerpt(sample["completion"])
            log(f"step {row['step']}: reward {sample['reward']:g} for {question!r} -> {answer!r}")

    def more_summary(self, job: Job, rows: list[Row]) -> dict[str, Any]:
        return {"samples": samples_table(job.output, len(rows))}


def _whole_lanes(tokens: int, window: int) -> int:
    """A length that every attention kernel takes."""
    return min(-(-tokens // 128) * 128, window)


def _vocabulary_of(tasks: Sequence["Task"], tokenizer: "Tokenizer") -> "Vocabulary":
    from marin_assets.training.token_data import Vocabulary

    used = tokenizer.stop_ids.union(*(task.ids for task in tasks)) & set(tokenizer.added_tokens.values())
    return Vocabulary(tokenizer, True, None, tuple(sorted(used)))


@suggests_keywords
def train_grpo(
    name: str,
    version: str,
    *,
    init_from: ModelName,
    prompts: corpus.Sources,
    reward: Callable[..., Any],
    batch_size: int,
    num_train_steps: int | None = None,
    num_train_epochs: float | None = None,
    reward_arguments: Mapping[str, Any] | None = None,
    group_size: int = 8,
    max_tokens: int = 512,
    temperature: float = 1.0,
    kl_weight: float = 0.0,
    stop: str | Sequence[str] | None = None,
    chat: bool = False,
    prompt_key: str = "prompt",
    microbatch_size: int | None = None,
    optimizer: OptimizerConfig | None = None,
    lora: LoraConfig | None = None,
    resources: ResourceConfig | None = None,
    **options: Unpack[Options],
) -> ArtifactStep[Checkpoint]:
    """Train a model on its own answers, toward those that your reward likes better, by GRPO.

    Each step samples a group of completions for each prompt from the current weights, and makes one update. A
    completion's advantage is how far its reward lies from its group's mean, in the group's standard deviations.

    Args:
        name: The artifact's name in the store, such as `"checkpoints/taught"`.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        init_from: The model to start from: a checkpoint's handle, a Hub id, a folder or a PEFT adapter.
        prompts: Files with a prompt on each line, or records with `prompt_key`, or with `messages` and perhaps `tools`,
            as for `generate`.
        reward: A top-level function of a file or cell, called as `reward(completion, example)` with the sampled text
            and the prompt's whole record. It returns a number. Its code is part of the recipe.
        batch_size: The prompts in a step.
        num_train_steps: The run's length. Give this or `num_train_epochs`.
        num_train_epochs: The run's length, where an epoch is each prompt once.
        reward_arguments: More keyword arguments for `reward`. They are part of the recipe, and handles arrive as paths.
        group_size: The completions for each prompt, at least two.
        max_tokens: The most tokens in a completion. One that is cut off is rewarded like any other.
        temperature: Divides the logits, both for sampling and in the loss.
        kl_weight: The weight of a penalty on the KL divergence from the model that the run started from.
        stop: Ends a completion at any of these strings, as at an EOS. `reward` gets the text before it.
        chat: Whether a plain prompt is what a user says, in the tokenizer's chat template.
        prompt_key: The field of a record that has the prompt.
        microbatch_size: The rows in one pass, over all devices. A row holds a sample, or several short ones. By default
            the whole batch or, on a CPU, one row.
        optimizer: An `AdamConfig`, a `MuonConfig` or a `CustomOptimizer`. By default AdamW without weight decay, whose
            rate falls in a line from 1e-6, or from 1e-5 with `lora`.
        lora: A `LoraConfig`, to train an adapter and none of the model's own weights.
        resources: What to run on, such as `ResourceConfig.with_gpu("H100", 8)`. By default the CPU.
        **options: These arguments of `train_lm`, which mean the same here.
            - `freeze`, `seed`, `precision`, `remat`, `mesh`, `ema_decay`
            - `validation`, `max_eval_batches`, `evals`, `eval_every`, `norms_every`, `profile_steps`
            - `checkpoint_every`, `keep_checkpoint_every`, `wandb`, `run_id`, `tags`

    Returns:
        A handle to the checkpoint. Its `metrics.jsonl` also has `reward`, and `samples/` each step's completions.

    Example:
        def is_right(completion: str, example: dict) -> float:
            return float(completion.split()[-1:] == [example["answer"]])

        taught = train_grpo(
            "checkpoints/taught", "dev", init_from=checkpoint, prompts="sums.jsonl", reward=is_right, batch_size=8,
            num_train_steps=50,
        )
    """
    parts = corpus.with_downloads(corpus.as_parts(prompts, "prompts"), f"{corpus.raw_name_of(name)}-prompts", version)
    unchecked: dict[str, Any] = {**options}
    recipe = TrainGrpo(
        **starting_fields(init_from, optimizer, lora, None, LONGEST_SCORED),
        **unchecked,
        prompts=parts,
        reward=codec.snapshot(reward, "reward"),
        reward_arguments=codec.snapshot(reward_arguments, "reward_arguments"),
        batch_size=batch_size,
        num_train_steps=num_train_steps,
        num_train_epochs=num_train_epochs,
        group_size=group_size,
        max_tokens=max_tokens,
        temperature=temperature,
        kl_weight=kl_weight,
        stop=stop,
        chat=chat,
        prompt_key=prompt_key,
        microbatch_size=microbatch_size,
    )
    return make_handle(name, version, recipe, resources)
