"""A model's files, in a folder or on the Hub, before its weights are loaded. This imports no JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from marin_assets import storage
from marin_assets.data.declarations import Declarations
from marin_assets.errors import MarinError
from marin_assets.lm.estimates import count_parameters
from marin_assets.lm.hf.config import CUSTOM_TYPE, from_hf_config
from marin_assets.lm.hf.peft_config import ADAPTER_CONFIG, AdapterConfig

if TYPE_CHECKING:
    from marin_assets.data.tokenizer import Tokenizer
    from marin_assets.lm.hf.peft_merge import AdapterFiles

HF_FOLDER = "hf"
_COMPARED_BYTES = 1 << 18


class ModelSize(NamedTuple):
    parameters: int
    width: int


@dataclass(frozen=True)
class ModelFiles:
    label: str
    locate: Callable[[str], str | None]
    adapter: "AdapterFiles | None" = None
    """The PEFT adapter that is merged into the weights as they are read."""

    @classmethod
    def in_folder(cls, folder: str, label: str) -> "ModelFiles":
        return cls(label, partial(storage.locate, storage.locate(folder, HF_FOLDER) or folder))

    @classmethod
    def on_hub(cls, repository: str, commit: str) -> "ModelFiles":
        from marin_assets.data.hub import Repository

        return cls(repository, Repository(repository, "model", commit).cached_file)

    def merged_into(self, base: "ModelFiles", base_commit: str | None) -> "ModelFiles":
        """The model that the adapter in these files makes of its base."""
        from marin_assets.lm.hf.peft_merge import AdapterFiles

        config = AdapterConfig.read(self.locate(ADAPTER_CONFIG), self.label)
        base = ModelFiles(f"the base of the adapter {self.label}", base.locate)
        model = from_hf_config(base.config(), base.label)
        adapter = AdapterFiles(self.label, config, self.locate, base.locate, model, base_commit)
        return ModelFiles(self.label, adapter, adapter)

    def config(self) -> dict[str, Any]:
        try:
            stored = storage.read_json(path) if (path := self.locate("config.json")) else None
        except ValueError:
            stored = None
        if isinstance(stored, dict) and "text_config" in stored and "vocab_size" not in stored:
            raise MarinError(f"{self.label} is a multimodal model. Only those for text alone are supported.")
        if not isinstance(stored, dict) or not isinstance(stored.get("vocab_size"), int):
            raise MarinError(f"{self.label} has no config.json of a language model")
        if self.adapter is None:
            return stored
        merged = self.adapter.tensors
        return stored | {"vocab_size": merged.shapes[merged.embedding][0], "tie_word_embeddings": merged.is_tied}

    def window(self) -> int:
        """The most tokens that the model sees at once."""
        if (stored := self.config()).get("model_type") == CUSTOM_TYPE:
            raise MarinError(f"{self.label} is a custom model. Name it by its checkpoint, which knows its code.")
        return from_hf_config(stored, self.label).max_seq_len

    def size(self) -> ModelSize | None:
        """None for a custom model."""
        if (stored := self.config()).get("model_type") == CUSTOM_TYPE:
            return None
        model = from_hf_config(stored, self.label)
        return ModelSize(count_parameters(model, stored["vocab_size"]), model.hidden_dim)

    def stores_other_head(self) -> bool:
        """Whether a tied model holds a head that differs from its embedding, going by the ends of the two."""
        if self.adapter or (stored := self.config()).get("model_type") == CUSTOM_TYPE:
            return False
        if not (config := from_hf_config(stored, self.label)).tie_word_embeddings:
            return False
        from marin_assets.lm.hf.tensors import TensorReader

        reader, hf = TensorReader(self.locate, self.label), config.hf
        head, embedding = hf.outer_tensors["head"], hf.outer_tensors["embedding"]
        embedding = embedding if embedding in reader.shapes else embedding.removeprefix(hf.optional_prefix)
        is_stored_twice = head in reader.shapes and embedding in reader.shapes
        return is_stored_twice and reader.ends(head, _COMPARED_BYTES) != reader.ends(embedding, _COMPARED_BYTES)

    def tokenizer(self) -> "Tokenizer":
        from marin_assets.data.tokenizer import Tokenizer

        tokenizer = Tokenizer.load(self.locate, self.label)
        self._check_size(tokenizer, "its own tokenizer")
        return tokenizer

    def generation_warnings(self, *, is_sampling: bool) -> list[str]:
        rules = Declarations.load(self.locate, self.label).unapplied_rules(is_sampling=is_sampling)
        return [f"{self.label} asks for {', '.join(rules)} when it generates, which is not applied"] if rules else []

    def check_fits(self, tokenizer: "Tokenizer", data: str) -> None:
        """Raise unless the ids of data from this tokenizer mean the same to the model."""
        from marin_assets.data.tokenizer import Tokenizer

        if self.locate("tokenizer.json") and not tokenizer.shares_ids_with(Tokenizer.load(self.locate, self.label)):
            raise MarinError(f"{data} was not tokenized with the tokenizer of {self.label}. Pass that to `tokenized`.")
        self._check_size(tokenizer, f"the tokenizer of {data}")

    def _check_size(self, tokenizer: "Tokenizer", whose: str) -> None:
        """The model may lack some added tokens, such as Gemma 3's for images. Using one is refused then."""
        known, optional = self.config()["vocab_size"], {*tokenizer.special_tokens.values(), *tokenizer.declared_ids}
        if not set(range(known, tokenizer.vocab_size)) <= optional - {tokenizer.bos_id, tokenizer.eos_id}:
            raise MarinError(f"{self.label} knows {known:,} tokens, and {whose} has {tokenizer.vocab_size:,}")
