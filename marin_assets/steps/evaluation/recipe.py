"""What every recipe that runs a finished model has."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Correction, Job, Recipe
from marin_assets.artifacts.graph.sources import Source, SourceState
from marin_assets.fields import check_choice, check_integers, normalize
from marin_assets.inference.config import LONGEST_SCORED
from marin_assets.inference.model_files import ModelFiles
from marin_assets.lm.config.models import CustomModel
from marin_assets.steps.devices import claim_devices, release_devices
from marin_assets.steps.sources.model import checked_model, model_sources, open_model
from marin_assets.steps.sources.model_corrections import TIED_HEAD
from marin_assets.steps.sources.prefetch import prefetch_models, prefetch_web_files, with_web_copies
from marin_assets.steps.training.derived import Loading, loadings_of, winner_of

if TYPE_CHECKING:
    from marin_assets.inference.language_model import LanguageModel


@dataclass(frozen=True, kw_only=True)
class UsesModel(Recipe):
    corrections: ClassVar[tuple[Correction, ...]] = (TIED_HEAD,)
    cores = math.inf
    is_distributed = True

    model: str | Pointer
    architecture: CustomModel | None = None
    """A user's own model, whose folder cannot say how to build it."""
    seq_len: int | None = None
    precision: str = "f32"
    by_winner: dict[str, dict[str, Any]] | None = None
    """`architecture` and `seq_len` for each run of a sweep whose best checkpoint is the model, if they differ."""

    def __post_init__(self) -> None:
        normalize(self, "model", checked_model("model", self.model))
        check_integers(self, "seq_len", optional=True)
        check_choice(self, "precision", ("f32", "bf16"))

    def sources(self) -> list[Source]:
        return model_sources(self.model)

    def prefetch(self, sources: Mapping[str, SourceState], cache: str) -> None:
        prefetch_models([self.model], sources, cache)
        if self.is_distributed:
            prefetch_web_files(sources, cache)

    def files(self, job: Job) -> ModelFiles:
        return open_model(self.model, job)

    def scoring_window(self, job: Job) -> int:
        return self.seq_len or min(self.files(job).window(), LONGEST_SCORED)

    def use(self, job: Job) -> dict[str, Any]:
        """Check what can be checked without the weights, `load` them, and write the artifact."""
        raise NotImplementedError

    def build(self, job: Job) -> dict[str, Any]:
        recipe, job = self, with_web_copies(job) if self.is_distributed else job
        if self.by_winner and isinstance(self.model, Pointer):
            recipe = dataclasses.replace(self, **self.by_winner[winner := winner_of(self.model, job)])
            job = dataclasses.replace(job, config=job.config | job.config["by_winner"][winner])
        summary = recipe.use(job)
        release_devices(job)
        return summary

    def load(self, job: Job, window: int, *, with_tokenizer: bool = True, generates: bool = False) -> "LanguageModel":
        devices = claim_devices(job)
        from marin_assets.inference.language_model import LanguageModel, inference_runtime

        files, architecture = self.files(job), codec.snapshot(self.architecture, "model", replace=job.path)
        runtime = inference_runtime(devices, job.resources.slice_count, self.precision, files.size())
        return LanguageModel.load(
            files, runtime, architecture, window, with_tokenizer=with_tokenizer, generates=generates
        )


def model_fields(model: Any, seq_len: int | None = None, *, keeps_trained_length: bool = False) -> dict[str, Any]:
    """A user's own model may take no other length than it was trained on, so it always keeps that by default."""

    def fields(loading: Loading) -> dict[str, Any]:
        trained = loading["seq_len"] if loading["model"] or keeps_trained_length else None
        return {"architecture": loading["model"], "seq_len": trained if seq_len is None else seq_len}

    by_winner = {run: fields(loading) for run, loading in loadings_of(model).items()}
    first, *others = by_winner.values()
    is_fixed = all(other == first for other in others)
    return {"model": model, **(first if is_fixed else {"seq_len": seq_len, "by_winner": by_winner})}
