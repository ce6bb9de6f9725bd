"""A model's files, in a folder or on the Hub, before its weights are loaded. This imports no JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from marin_assets import storage
from marin_assets.errors import MarinError
from marin_assets.lm.hf.config import CUSTOM_TYPE, from_hf_config

if TYPE_CHECKING:
    from marin_assets.data.tokenizer import Tokenizer

HF_FOLDER = "hf"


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

    def config(self) -> dict[str, Any]:
        try:
            stored = storage.read_json(path) if (path := self.locate("config.json")) else None
        except ValueError:
            stored = None
        if isinstance(stored, dict) and "text_config" in stored and "vocab_size" not in stored:
            raise MarinError(f"{self.label} is a multimodal model. Only those for text alone are supported.")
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
        """No text becomes a special token, so the model may lack some: Gemma 3's has one for images."""
        known, optional = self.config()["vocab_size"], {*tokenizer.special_tokens.values()}
        if not set(range(known, tokenizer.vocab_size)) <= optional - {tokenizer.bos_id, tokenizer.eos_id}:
            raise MarinError(f"{self.label} knows {known:,} tokens, and {whose} has {tokenizer.vocab_size:,}")
