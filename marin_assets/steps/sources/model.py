"""An argument that names a model: a checkpoint's handle, a Hub id or a folder."""

import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.sources import FileSource, Source
from marin_assets.data.formats import TOKENIZER_FILES
from marin_assets.errors import MarinError
from marin_assets.fields import reject
from marin_assets.lm.hf.config import CUSTOM_TYPE, from_hf_config
from marin_assets.steps.sources.corpus import path_text
from marin_assets.steps.sources.hub import HubSource, means_hub

if TYPE_CHECKING:
    from marin_assets.data.tokenizer import Tokenizer

HF_FOLDER = "hf"

ModelName = str | os.PathLike[str] | Pointer


def check_kind(field: str, value: object, kind: str, expected: str) -> None:
    if not isinstance(value, Pointer) or (
        isinstance(value, ArtifactStep) and value.recipe.kind not in (kind, "adopted", "step")
    ):
        reject(field, value, expected)


def checked_model(field: str, value: Any) -> str | Pointer:
    value = path_text(value)
    if not (isinstance(value, str) and value):
        check_kind(field, value, "checkpoint", "a Hub id, a folder or a checkpoint's handle")
    return value


def _is_model_file(name: str) -> bool:
    folder, file = posixpath.split(name)
    return folder in ("", HF_FOLDER) and (file in TOKENIZER_FILES or ".safetensors" in file)


def model_sources(model: str | Pointer | None) -> list[Source]:
    if not isinstance(model, str):
        return []
    if means_hub(model):
        return [HubSource(model, "model")]
    return [FileSource(model, _is_model_file, "config.json or safetensors")]


def identity_of(model: str | Pointer, job: Job) -> str:
    """It changes whenever the model's files do."""
    if isinstance(model, str):
        return job.source(model_sources(model)[0]).identity
    return FileSource(job.path(model), _is_model_file, "config.json or safetensors").observe(None, False).identity


@dataclass(frozen=True)
class ModelFiles:
    label: str
    locate: Callable[[str], str | None]

    @classmethod
    def in_folder(cls, folder: str, label: str) -> "ModelFiles":
        return cls(label, partial(storage.locate, storage.locate(folder, HF_FOLDER) or folder))

    @classmethod
    def on_hub(cls, repository: str, commit: str) -> "ModelFiles":
        from marin_assets.data.hub import Repository

        return cls(repository, Repository(repository, "model", commit).cached_file)

    @classmethod
    def of(cls, model: str | Pointer, job: Job) -> "ModelFiles":
        if not isinstance(model, str):
            return cls.in_folder(job.path(model), str(model))
        state = job.source(model_sources(model)[0])
        return cls.in_folder(state.location, model) if state.files else cls.on_hub(model, state.identity)

    def config(self) -> dict[str, Any]:
        try:
            stored = storage.read_json(path) if (path := self.locate("config.json")) else None
        except ValueError:
            stored = None
        if not isinstance(stored, dict) or not isinstance(stored.get("vocab_size"), int):
            raise MarinError(f"{self.label} has no config.json of a language model")
        return stored

    def window(self) -> int:
        """The most tokens that the model sees at once."""
        if (stored := self.config()).get("model_type") == CUSTOM_TYPE:
            raise MarinError(f"{self.label} is a custom model. Name it by its checkpoint, which knows its code.")
        return from_hf_config(stored, self.label).max_seq_len

    def tokenizer(self) -> "Tokenizer":
        from marin_assets.data.tokenizer import Tokenizer

        tokenizer = Tokenizer.load(self.locate, self.label)
        self._check_size(tokenizer, "its own tokenizer")
        return tokenizer

    def check_fits(self, tokenizer: "Tokenizer", data: str) -> None:
        """Raise unless the ids of data from this tokenizer mean the same to the model."""
        from marin_assets.data.tokenizer import Tokenizer

        if self.locate("tokenizer.json") and not tokenizer.shares_ids_with(Tokenizer.load(self.locate, self.label)):
            raise MarinError(f"{data} was not tokenized with the tokenizer of {self.label}. Pass that to `tokenized`.")
        self._check_size(tokenizer, f"the tokenizer of {data}")

    def _check_size(self, tokenizer: "Tokenizer", whose: str) -> None:
        if (known := self.config()["vocab_size"]) < tokenizer.vocab_size:
            raise MarinError(f"{self.label} knows {known:,} tokens, and {whose} has {tokenizer.vocab_size:,}")
