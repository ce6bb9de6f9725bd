"""Training a byte-level BPE tokenizer."""

from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from marin_assets.data.tokenizer import Tokenizer

# Merging takes time quadratic in a word's length, and a megabyte of spaces is one word.
_LONGEST_RUN = 256


def train_bpe(
    texts: Iterable[str],
    vocab_size: int,
    eos_token: str,
    special_tokens: Sequence[str],
    added_tokens: Sequence[str] = (),
) -> Tokenizer:
    """A small corpus may run out of pairs to merge before `vocab_size` is reached."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(models.BPE())
    long_runs = tokenizers.Regex(rf"\s{{{_LONGEST_RUN}}}|\S{{{_LONGEST_RUN}}}")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(long_runs, "isolated"), byte_level])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.pre_tokenizer = byte_level
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added_tokens])
    return Tokenizer(backend, eos_token)
