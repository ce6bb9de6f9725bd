"""What DPO and GRPO share: a trained model to start from, and steps that count examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypedDict

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.pointers import ArtifactRef, Pointer
from marin_assets.artifacts.graph.recipe import Estimate, Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.errors import MarinError
from marin_assets.fields import reject
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.lm.estimates import count_parameters
from marin_assets.steps.sources.eval_config import EvalConfig
from marin_assets.steps.training.derived import fixed_loading_of
from marin_assets.steps.training.estimate import Inputs, describe_memory
from marin_assets.steps.training.recipe import Log, Trains
from marin_assets.training.config import MeshConfig, TrainerConfig
from marin_assets.training.data_schedule import MANY_EPOCHS, DataSchedule, schedule_examples
from marin_assets.training.optimizer_config import AdamConfig, OptimizerConfig

if TYPE_CHECKING:
    from marin_assets.steps.training.start import Start


class Options(TypedDict, total=False):
    """The arguments that all three trainers take alike."""

    freeze: str | Sequence[str] | None
    seed: int
    precision: str
    remat: bool | None
    mesh: MeshConfig | None
    validation: ArtifactRef | Sequence[Pointer] | None
    max_eval_batches: int | None
    evals: EvalConfig | Sequence[Any] | None
    eval_every: int
    checkpoint_every: int | None
    keep_checkpoint_every: int | None
    wandb: bool
    run_id: str | None
    tags: Sequence[str] | None
    ema_decay: float | None
    norms_every: int | None
    profile_steps: Sequence[int] | None


def starting_fields(init_from: Any, optimizer: Any, lora: Any, seq_len: int | None, longest: int) -> dict[str, Any]:
    """A user's own model comes with its handle, and may take no other length than it was trained on."""
    if init_from is None:
        reject("init_from", init_from, "a Hub id, a folder or a checkpoint's handle")
    if optimizer is None:
        rate = 1e-5 if lora else 1e-6
        optimizer = AdamConfig(
            learning_rate=rate, weight_decay=0, beta2=0.999, lr_schedule="linear", warmup=0, min_lr_ratio=0
        )
    earlier = fixed_loading_of(init_from, "init_from")
    own_model = earlier["model"]
    return {
        "init_from": init_from,
        "model": own_model,
        "optimizer": codec.snapshot(optimizer, "optimizer") if isinstance(optimizer, OptimizerConfig) else optimizer,
        "lora": lora,
        "seq_len": seq_len if seq_len is not None else earlier["seq_len"] if own_model else longest,
    }


@dataclass(frozen=True, kw_only=True)
class PostTrains(Trains):
    """Its `seq_len` is a limit, to which the model's own longest sequence is added as another."""

    @property
    def rows(self) -> int:
        """Those of a step, if no two examples share one."""
        return self.batch_size

    @property
    def examples_name(self) -> str:
        """The same for two runs that have the same examples."""
        raise NotImplementedError

    def longest_sequence(self, model: ModelConfig) -> int:
        return min(self.seq_len, getattr(model, "max_seq_len", self.seq_len))

    def schedule(self, count: Callable[[Self], int]) -> DataSchedule:
        """`count` gives the examples of this run, or of one that it branched from."""
        fork = self.branch.fork(self.parent.schedule(count)) if self.branch else None
        return schedule_examples(self.examples_name, count(self), self, self.batch_size, self.seed, fork)

    def warn_of_repeats(self, schedule: DataSchedule, what: str, log: Log) -> None:
        if (epochs := schedule.epochs(self.stop_step)[self.examples_name]) > MANY_EPOCHS:
            log(f"warning: the {schedule.plan.sizes[self.examples_name]:,} {what} are repeated {epochs:,.1f} times")
        for warning in schedule.skip_warnings():
            log(f"warning: {warning}")

    def workload(self, model: ModelConfig, vocab_size: int) -> dict[str, Any]:
        """On a CPU, a microbatch is one row, since most rows are left empty."""
        return {
            "batch_size": self.rows,
            "seq_len": self.longest_sequence(model),
            "cpu_tokens": 1,
            "adds_up_passes": True,
            "is_post_training": True,
        }

    def config_for(self, job: Job, start: "Start", schedule: DataSchedule, seq_len: int) -> TrainerConfig:
        return self.trainer_config(job, start, seq_len=seq_len, num_train_steps=schedule.steps)

    def estimate(self, resources: ResourceConfig, inputs: Mapping[str, str]) -> Estimate:
        try:
            planned = self.planned_run(Inputs(inputs))
            if planned is None or not isinstance(model := planned.config.model, TransformerConfig):
                return Estimate(warnings=self.optimizer.warnings)
            memory, line, warnings = describe_memory(config := planned.config, resources)
        except MarinError as error:
            return Estimate(warnings=(str(error),))
        parameters = count_parameters(model, config.vocab_size)
        lines = (
            f"{parameters:,} parameters{planned.assumption}",
            f"{line}, with sequences of {config.seq_len:,} tokens",
        )
        values = {"parameters": parameters, "memory_per_device": memory}
        return Estimate(values, lines, (*self.optimizer.warnings, *warnings))
