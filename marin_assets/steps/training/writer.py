"""Text from a model and its tokenizer."""

from dataclasses import dataclass
from functools import partial

from marin_assets import storage
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.lm.config.models import CustomModel, ModelConfig
from marin_assets.lm.custom import Model, model_shapes
from marin_assets.lm.hf.weights import load_hf, load_weights
from marin_assets.lm.model import Transformer
from marin_assets.lm.sampling import generate
from marin_assets.lm.sharding import Runtime


@dataclass(frozen=True)
class Writer:
    model: Model
    tokenizer: Tokenizer
    runtime: Runtime
    seq_len: int
    """What the model was trained on. One of the user's own may take no other length."""

    @classmethod
    def load(cls, folder: str, config: ModelConfig | None, seq_len: int) -> "Writer":
        runtime = Runtime()
        if isinstance(config, CustomModel):
            vocab_size = storage.read_json(storage.join(folder, "config.json"))["vocab_size"]
            model = load_weights(model_shapes(config, vocab_size, runtime), partial(storage.locate, folder), folder)
        else:
            model = load_hf(folder, runtime)
        return cls(model, Tokenizer.from_folder(folder), runtime, seq_len)

    def continue_text(self, prompt: str, *, max_tokens: int, temperature: float = 0.8, seed: int = 0) -> str:
        """What the model writes after `prompt`, taken as the start of a document."""
        tokenizer = self.tokenizer
        ids = [tokenizer.start_id, *tokenizer.encode(prompt)]
        window = self.seq_len
        if isinstance(self.model, Transformer):
            window = min(self.model.config.max_seq_len, len(ids) + max_tokens)
        options = {"window": window, "max_tokens": max_tokens, "seed": seed, "stop_id": tokenizer.eos_id}
        new = generate(self.model, ids, self.runtime, temperature=temperature, **options)
        # Decoded together, because some tokenizers drop the space in front of a text's first word.
        return tokenizer.decode([*ids, *new])[len(tokenizer.decode(ids)) :]
