"""`train_dpo`: a model trained to prefer the chosen answer of each pair."""

import functools
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.errors import MarinError
from marin_assets.fields import check_numbers, normalize, suggests_keywords
from marin_assets.lm.config.models import CustomModel, ModelConfig
from marin_assets.lm.lora_config import LoraConfig
from marin_assets.steps.sources.model import ModelName, check_kind, checked_model
from marin_assets.steps.training.estimate import Inputs
from marin_assets.steps.training.frozen_model import FrozenModel, open_frozen
from marin_assets.steps.training.post_training import Options, PostTrains, starting_fields
from marin_assets.steps.training.recipe import Log, Prepared, quiet
from marin_assets.steps.training.train_lm import Checkpoint
from marin_assets.training.activities import Activity
from marin_assets.training.config import TrainerConfig
from marin_assets.training.data_schedule import DataSchedule
from marin_assets.training.metrics import REFERENCE_FOLDER
from marin_assets.training.optimizer_config import OptimizerConfig

if TYPE_CHECKING:
    from marin_assets.inference.language_model import LanguageModel
    from marin_assets.lm.sharding import Runtime
    from marin_assets.steps.training.start import Start
    from marin_assets.training.objective import Objective
    from marin_assets.training.preferences import Pairs
    from marin_assets.training.token_data import Vocabulary

_LONGEST = 1024


@dataclass(frozen=True, kw_only=True)
class TrainDpo(PostTrains):
    own_metrics = ("reward_margin", "reward_accuracy")

    preferences: Pointer
    beta: float = 0.1
    reference: FrozenModel | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kind("preferences", self.preferences, "tokens", "a handle from `tokenized_preferences`")
        check_numbers(self, "beta")
        if not isinstance(self.reference, FrozenModel | None):
            normalize(self, "reference", FrozenModel(checked_model("reference", self.reference)))

    @property
    def examples_name(self) -> str:
        return str(self.preferences)

    def own_models(self) -> list[str | Pointer | None]:
        return [self.init_from, self.reference.model if self.reference else None]

    def own_evaluation(self) -> str:
        return self.examples_name if self.examples_name != self.phases[0].examples_name else ""

    def describe_run(self) -> str:
        return (
            f"{self.describe_model()}, trained by DPO on {self.preferences} for {self.describe_length()} "
            f"at {self.batch_size} pairs a step{self.describe_trained_weights()}."
        )

    def workload(self, model: ModelConfig, vocab_size: int) -> dict[str, Any]:
        return super().workload(model, vocab_size) | {"sequences_per_row": 2}

    def planned_objective(self, config: TrainerConfig, runtime: "Runtime", inputs: Inputs) -> "Objective":
        from marin_assets.training.dpo import Dpo
        from marin_assets.training.sequence_rows import RowLayout

        no_data: Any = dict.fromkeys(["pairs", "reference", "schedule"])
        return Dpo(**no_data, layout=RowLayout.largest(config, runtime), beta=self.beta, freeze=self.freeze)

    def prepare(self, job: Job, devices: list[Any], log: Log, cleanup: ExitStack) -> Prepared:
        from marin_assets.lm.any_model import check_token_ids
        from marin_assets.training.dpo import Dpo
        from marin_assets.training.preferences import reference_log_probabilities
        from marin_assets.training.sequence_rows import RowLayout
        from marin_assets.training.step import Trainer

        start = self.open_start(job, log)
        seq_len = self.longest_sequence(start.model)
        pairs, held_out = self._pairs(job, seq_len, log)
        check_token_ids(pairs.largest_id, start.vocab_size)
        schedule = self.schedule(
            lambda run: len(pairs if run.examples_name == self.examples_name else run._pairs(job, seq_len, quiet)[0])
        )
        self.warn_of_repeats(schedule, "pairs", log)
        config = self.config_for(job, start, schedule, seq_len)
        runtime = self.runtime(job, config, devices, log)
        reference = functools.cache(lambda: self._reference(job, start, config.model, runtime, seq_len))

        def log_progress(text: str) -> None:
            job.announce(Activity.START_UP, 0)  # Scoring all pairs may take longer than the watchdog allows.
            log(text)

        def scored(pairs: "Pairs", split: str) -> Any:
            parts = [
                (storage.join(job.output, REFERENCE_FOLDER, prefix + split), indices)
                for prefix, indices in self._pairs_to_score(schedule, len(pairs), split)
            ]
            return reference_log_probabilities(pairs, parts, reference, log_progress)

        began, sizes = time.perf_counter(), {"longest": pairs.longest, "largest_tree": pairs.largest_tree}
        objective = Dpo(
            pairs=pairs,
            reference=scored(pairs, "train"),
            schedule=schedule,
            layout=RowLayout.choose(config, runtime, members=2, step_tokens=self.rows * pairs.largest_tree, **sizes),
            beta=self.beta,
            freeze=self.freeze,
            held_out=(held_out, scored(held_out, "validation")) if held_out else None,
        )
        counts = {"pairs": len(pairs), "pairs_cut": pairs.cut, "pairs_dropped": pairs.dropped}
        return Prepared(
            Trainer(config, objective, runtime),
            start,
            counts | {"reference_seconds": round(time.perf_counter() - began, 1)},
        )

    def _pairs_to_score(self, schedule: DataSchedule, count: int, split: str) -> list[tuple[str, list[int]]]:
        """With the prefix of their files. A branch has its parent's files, and adds only the pairs that those lack."""
        parts = []
        if schedule.fork and self.branch and self.branch.before.keys().isdisjoint({"preferences", "reference"}):
            parts = self.parent._pairs_to_score(schedule.fork.parent, count, split)
        known = {index for _, indices in parts for index in indices}
        needed = {*known} if split == "train" else set(range(count))
        for number in range(self.branch_step, schedule.steps if self.stop_step is None else self.stop_step):
            if len(needed) == count:
                break
            needed.update(schedule.indices(number))
        return [*parts, (f"branch{len(self.phases) - 1}-" if self.branch else "", sorted(needed - known))]

    def vocabulary(self, job: Job, log: Log) -> "Vocabulary":
        from marin_assets.data.token_cache import TokenStream
        from marin_assets.training.token_data import shared_vocabulary

        if TokenStream(job.path(self.preferences), "train").content != "preferences":
            raise MarinError(f"{self.preferences} holds no pairs. Make them with `tokenized_preferences`.")
        return shared_vocabulary([self.preferences], self.validation or (), job.path, log)

    def _pairs(self, job: Job, seq_len: int, log: Log) -> tuple["Pairs", "Pairs | None"]:
        from marin_assets.data.token_cache import TokenStream, read_manifest
        from marin_assets.training.preferences import Pairs

        path = job.path(self.preferences)
        splits = {split: Pairs(TokenStream(path, split), seq_len) for split in read_manifest(path)["splits"]}
        if not (pairs := splits["train"]):
            raise MarinError(
                f"the answers of no pair of {self.preferences} differ within {seq_len:,} tokens. Raise seq_len."
            )
        if pairs.cut or pairs.dropped:
            log(
                f"warning: with a limit of {seq_len:,} tokens, {pairs.cut:,} pairs lose their end, and "
                f"{pairs.dropped:,} are dropped, as their answers do not differ within it"
            )
        return pairs, splits.get("validation")

    def _reference(self, job: Job, start: "Start", model: Any, runtime: "Runtime", seq_len: int) -> "LanguageModel":
        from marin_assets.inference.language_model import LanguageModel
        from marin_assets.lm.any_model import model_shapes

        if self.reference is None:
            assert start.weights is not None
            return LanguageModel(start.weights.load(model_shapes(model, start.vocab_size, runtime)), runtime, seq_len)
        files, other = open_frozen(self.reference, job, start.vocabulary.tokenizer)
        architecture = other if isinstance(other, CustomModel) else None
        return LanguageModel.load(files, runtime, architecture, seq_len, with_tokenizer=False)


@suggests_keywords
def train_dpo(
    name: str,
    version: str,
    *,
    init_from: ModelName,
    preferences: Pointer,
    batch_size: int,
    num_train_steps: int | None = None,
    num_train_epochs: float | None = None,
    beta: float = 0.1,
    reference: ModelName | None = None,
    seq_len: int | None = None,
    microbatch_size: int | None = None,
    optimizer: OptimizerConfig | None = None,
    lora: LoraConfig | None = None,
    resources: ResourceConfig | None = None,
    **options: Unpack[Options],
) -> ArtifactStep[Checkpoint]:
    """Train a model to prefer the chosen answer of each pair, by direct preference optimization.

    An answer's reward is `beta` times how much its log-probability exceeds the reference's. The loss is the mean of
    `-log sigmoid(chosen reward - rejected reward)`. The reference scores each pair once, before the first step.

    Args:
        name: The artifact's name in the store, such as `"checkpoints/liked"`.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        init_from: The model to start from: a checkpoint's handle, a Hub id, a folder or a PEFT adapter.
        preferences: A handle from `tokenized_preferences`. Its validation split, if it has one, is scored as well.
        batch_size: The pairs in a step.
        num_train_steps: The run's length. Give this or `num_train_epochs`.
        num_train_epochs: The run's length, where an epoch is each pair once.
        beta: A higher value keeps the model closer to the reference.
        reference: The model to stay close to, named like `init_from`. By default that model, with any adapter of its.
        seq_len: A prompt with its answer loses whatever comes after so many tokens. By default 1,024, and never more
            than the model sees. A pair whose answers do not differ within it is dropped.
        microbatch_size: The rows in one pass, over all devices. A row holds a pair, or several short ones. By default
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
        A handle to the checkpoint. Its `metrics.jsonl` also has `reward_margin` and `reward_accuracy`.

    Example:
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        pairs = tokenized_preferences("tokenized/pairs", "pairs.jsonl", model, "dev")
        liked = train_dpo(
            "checkpoints/liked", "dev", init_from=model, preferences=pairs, batch_size=8, num_train_steps=50
        )
    """
    unchecked: dict[str, Any] = {"reference": reference, **options}
    recipe = TrainDpo(
        **starting_fields(init_from, optimizer, lora, seq_len, _LONGEST),
        **unchecked,
        preferences=preferences,
        batch_size=batch_size,
        num_train_steps=num_train_steps,
        num_train_epochs=num_train_epochs,
        beta=beta,
        microbatch_size=microbatch_size,
    )
    return make_handle(name, version, recipe, resources)
