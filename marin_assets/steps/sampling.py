"""Text from a model and its tokenizer."""

from marin_assets.data.tokenizer import Tokenizer
from marin_assets.lm.model import Llama
from marin_assets.lm.sampling import generate


def continue_text(
    model: Llama, tokenizer: Tokenizer, prompt: str, *, max_tokens: int, temperature: float = 0.8, seed: int = 0
) -> str:
    """What the model writes after `prompt`, taken as the start of a document."""
    ids = [tokenizer.start_id, *tokenizer.encode(prompt)]
    new = generate(model, ids, max_tokens=max_tokens, temperature=temperature, seed=seed, stop_id=tokenizer.eos_id)
    # Decoded together, because some tokenizers drop the space in front of a text's first word.
    return tokenizer.decode([*ids, *new])[len(tokenizer.decode(ids)) :]
