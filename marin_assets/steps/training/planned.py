"""What a checkpoint's recipe says of its run before anything is built."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.lm.config.models import ModelConfig
from marin_assets.lm.estimates import frozen_parameters
from marin_assets.lm.hf.config import from_hf_config
from marin_assets.steps.training.estimate import ASSUMED_VOCAB_SIZE, Inputs, PlannedRun, recipe_of
from marin_assets.training.config import TrainerConfig, TrainingSettings
from marin_assets.training.data_settings import RunLength

if TYPE_CHECKING:
    from marin_assets.lm.sharding import Runtime
    from marin_assets.training.objective import Objective


@dataclass(frozen=True, kw_only=True)
class Planned(TrainingSettings, RunLength):
    model: ModelConfig | None = None
    init_from: str | Pointer | None = None

    def planned_model(self, inputs: Inputs) -> ModelConfig | None:
        """As far as it is known without building anything."""
        return self.model if self.model is not None or self.init_from is None else find_model(self.init_from, inputs)

    def planned_vocab_size(self, inputs: Inputs) -> int | None:
        return find_vocab_size(self.init_from, inputs) if self.init_from else None

    def planned_frozen_models(self, inputs: Inputs) -> dict[str, tuple[ModelConfig, int]]:
        """The other models that its step runs, by name and with their vocabularies' sizes, as far as they are known."""
        return {}

    def workload(self, model: ModelConfig, vocab_size: int) -> dict[str, Any]:
        """The fields of a `TrainerConfig` that its objective sets, for the plan and the run alike."""
        return {}

    def planned_run(self, inputs: Inputs) -> PlannedRun | None:
        if (model := self.planned_model(inputs)) is None:
            return None
        vocab_size = (known := self.planned_vocab_size(inputs)) or ASSUMED_VOCAB_SIZE
        fields = self._settings()
        fields |= {"model": model, "num_train_steps": self.num_train_steps or 1}
        fields["frozen_parameters"] = frozen_parameters(self.planned_frozen_models(inputs).values())
        config = TrainerConfig(**fields | self.workload(model, vocab_size), vocab_size=vocab_size)
        return PlannedRun(config, "" if known else f", if the vocabulary has {ASSUMED_VOCAB_SIZE:,} tokens")

    def planned_objective(self, config: TrainerConfig, runtime: "Runtime", inputs: Inputs) -> "Objective":
        """One without data, which can be compiled and not run."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(TrainingSettings)}


def find_model(model: str | Pointer, inputs: Inputs) -> ModelConfig | None:
    if isinstance(earlier := recipe_of(model), Planned):
        return earlier.planned_model(inputs)
    return from_hf_config(stored, str(model)) if (stored := inputs.model_config(model)) else None


def find_vocab_size(model: str | Pointer, inputs: Inputs) -> int | None:
    if stored := inputs.model_config(model).get("vocab_size"):
        return stored
    return earlier.planned_vocab_size(inputs) if isinstance(earlier := recipe_of(model), Planned) else None
