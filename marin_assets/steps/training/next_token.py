"""The recipe of `train_lm`."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Estimate, Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.errors import ConfigError
from marin_assets.fields import name_of, reject
from marin_assets.lm.config.models import CustomModel, ModelConfig
from marin_assets.lm.estimates import frozen_parameters
from marin_assets.steps.sources.model import check_kind
from marin_assets.steps.sources.model_corrections import EXPORTED_FAMILY, TIED_HEAD
from marin_assets.steps.training.estimate import (
    ASSUMED_VOCAB_SIZE,
    Inputs,
    NotBuilt,
    estimate_run,
    planned_vocab_size,
    recipe_of,
)
from marin_assets.steps.training.frozen_model import FrozenModel, open_frozen
from marin_assets.steps.training.planned import find_model, find_vocab_size
from marin_assets.steps.training.recipe import Log, Prepared, Trains
from marin_assets.steps.training.validation import ValidationText
from marin_assets.training.config import CustomObjective, TrainerConfig
from marin_assets.training.data_settings import Cache, DataSettings
from marin_assets.training.stages import start_steps

if TYPE_CHECKING:
    from marin_assets.lm.sharding import Runtime
    from marin_assets.training.objective import Objective
    from marin_assets.training.token_data import TokenData, Vocabulary

_FINE_TUNING_CPU_TOKENS = 512
"""Fine-tuned models are deep, and a microbatch's activations would outweigh their weights."""


@dataclass(frozen=True, kw_only=True)
class TrainLm(Trains, DataSettings):
    corrections = (TIED_HEAD, EXPORTED_FAMILY)

    objective: CustomObjective | None = None
    seq_len_follows_model: bool = dataclasses.field(default=False, init=False, compare=False, repr=False)
    """Whether `train_lm` was called without `seq_len`. Only a sweep needs to know, so it is not stored."""

    def __post_init__(self) -> None:
        Trains.__post_init__(self)
        DataSettings.__post_init__(self)
        # A branch may end before a stage that it inherits would start.
        if self.num_train_steps and not self.branch:
            for field, stages in (("datasets", self.stages), ("batch_size", self.batch_stages)):
                start_steps(field, [0, *(stage.start for stage in stages)], self.num_train_steps)
        if not isinstance(self.objective, CustomObjective | None):
            reject("objective", self.objective, "a CustomObjective, such as CustomObjective(my_loss)")
        if sum(isinstance(value, FrozenModel) for value in codec.walk(self.objective)) > len(self.frozen_models):
            raise ConfigError("objective: a FrozenModel must be an argument by itself, not inside a list or dict")
        for cache in (cache for mixture in self.mixtures for cache in mixture):
            check_kind("each key of datasets", cache, "tokens", "a token cache, such as a handle from `tokenized`")

    @property
    def caches(self) -> list[Cache]:
        """Those of every stage, each once. A branch's new ones come after its parent's, which keep their order."""
        inherited = self.parent.caches if self.branch else []
        return list({str(cache): cache for cache in [*inherited, *super().caches]}.values())

    @property
    def frozen_models(self) -> dict[str, FrozenModel]:
        arguments = (self.objective and self.objective.arguments) or {}
        return {name: value for name, value in arguments.items() if isinstance(value, FrozenModel)}

    @property
    def validation_text(self) -> ValidationText:
        text = super().validation_text
        return ValidationText(tuple(self.caches), True, text.max_tokens) if self.validation is None else text

    def own_models(self) -> list[str | Pointer | None]:
        return [self.init_from, *(frozen.model for frozen in self.frozen_models.values())]

    def describe_run(self) -> str:
        loss = f" on the loss {name_of(self.objective.function)}" if self.objective else ""
        sizes = " then ".join(map(str, self.batch_sizes))
        return (
            f"{self.describe_model()}, trained{loss} for {self.describe_length()} "
            f"at {sizes} x {self.seq_len} tokens a step{self.describe_trained_weights()}."
        )

    def estimate(self, resources: ResourceConfig, inputs: Mapping[str, str]) -> Estimate:
        return estimate_run(self, self, self.branch, self.open_data, self.planned_run, resources, Inputs(inputs))

    def workload(self, model: ModelConfig, vocab_size: int) -> dict[str, Any]:
        return {"has_user_loss": self.objective is not None}

    def planned_vocab_size(self, inputs: Inputs) -> int | None:
        built = (manifest["vocab_size"] for cache in self.caches if (manifest := inputs.manifest(cache)))
        of_data = next(built, None) or planned_vocab_size(self.caches[0])
        return max(filter(None, [of_data, super().planned_vocab_size(inputs)]), default=None)

    def planned_frozen_models(self, inputs: Inputs) -> dict[str, tuple[ModelConfig, int]]:
        found = {}
        for name, frozen in self.frozen_models.items():
            own = frozen.architecture if isinstance(frozen.architecture, CustomModel) else None
            if model := own or find_model(frozen.model, inputs):
                size = find_vocab_size(frozen.model, inputs) or self.planned_vocab_size(inputs)
                found[name] = model, size or ASSUMED_VOCAB_SIZE
        return found

    def planned_objective(self, config: TrainerConfig, runtime: "Runtime", inputs: Inputs) -> "Objective":
        from marin_assets.lm.any_model import model_shapes

        frozen = self.planned_frozen_models(inputs)
        for name in self.frozen_models.keys() - frozen.keys():
            raise NotBuilt(f"its {name} is known once {self.frozen_models[name].model} is built")
        shapes = {
            name: model_shapes(codec.snapshot(model, "model", inputs.path), size, runtime)
            for name, (model, size) in frozen.items()
        }
        has_chats = any(getattr(recipe_of(cache), "content", None) == "chats" for cache in self.caches)
        return self._objective(None, shapes, has_chats, inputs.path)

    def open_data(self, path_of: Callable[[Cache], str]) -> "TokenData":
        from marin_assets.training.token_data import open_token_data

        fork = self.branch.fork(self.parent.open_data(path_of).schedule) if self.branch else None
        return open_token_data(self, self, path_of, fork)

    def vocabulary(self, job: Job, log: Log) -> "Vocabulary":
        from marin_assets.training.token_data import shared_vocabulary

        return shared_vocabulary(self.caches, self.validation or (), job.path, log)

    def prepare(self, job: Job, devices: list[Any], log: Log, cleanup: ExitStack) -> Prepared:
        from marin_assets.inference.language_model import LanguageModel
        from marin_assets.training.objective import checked_batches
        from marin_assets.training.step import Trainer

        start = self.open_start(job, log, vocabulary := self.vocabulary(job, log))
        frozen = {name: open_frozen(model, job, vocabulary.tokenizer) for name, model in self.frozen_models.items()}
        data = self.open_data(job.path)
        for warning in (*data.warnings, *data.schedule.warnings(self.stop_step)):
            log(f"warning: {warning}")
        known_to_all = min([start.vocab_size, *(files.config()["vocab_size"] for files, _ in frozen.values())])
        sizes = {"cpu_tokens": _FINE_TUNING_CPU_TOKENS} if data.counts or self.lora else {}
        others = [(model, files.config()["vocab_size"]) for files, model in frozen.values()]
        sizes |= {"num_train_steps": data.schedule.steps, "frozen_parameters": frozen_parameters(others)}
        config = self.trainer_config(job, start, draws=data.schedule.draws, **sizes)
        runtime = self.runtime(job, config, devices, log, [model for model, _ in others])
        models = {
            name: LanguageModel.load(
                files, runtime, model if isinstance(model, CustomModel) else None, self.seq_len, with_tokenizer=False
            ).weights
            for name, (files, model) in frozen.items()
        }
        objective = self._objective(checked_batches(data.batches, known_to_all), models, bool(data.counts), job.path)
        return Prepared(Trainer(config, objective, runtime), start, data.counts)

    def _objective(
        self, batches: Any, models: dict[str, Any], has_chats: bool, path_of: Callable[[Any], str]
    ) -> "Objective":
        from marin_assets.training.custom_objective import UserLoss
        from marin_assets.training.objective import LearnedTokens, NextToken

        shared = (batches, self.seq_len, self.z_loss_weight or 0.0, self.freeze)
        if self.objective is None:
            return (LearnedTokens if has_chats else NextToken)(*shared)
        others = {name: value for name, value in (self.objective.arguments or {}).items() if name not in models}
        arguments = codec.snapshot(others, "objective", replace=path_of)
        return UserLoss(*shared, function=self.objective.function, arguments=arguments, constants=models)
