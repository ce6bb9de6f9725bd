"""Training a byte-level BPE tokenizer."""

import json
import re
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from marin_assets.data.byte_level import is_misread, spelling
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError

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
    letters = [token for token in dict.fromkeys(added_tokens) if len(token) == 1 and is_misread(token)]
    backend = _with_letters(backend, letters) if letters else backend
    words = [token for token in added_tokens if token not in letters]
    learned = (token for token in words if token not in special_tokens and backend.token_to_id(token) is not None)
    if taken := next(filter(is_misread, learned), None):
        text = decoders.ByteLevel().decode([taken])
        raise MarinError(f"the added token {taken!r} is how a byte-level vocabulary spells {text!r}. Leave it out.")
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in words])
    backend.decoder = _decoder([*special_tokens, *words])
    return Tokenizer(backend, eos_token)


def _with_letters(backend: tokenizers.Tokenizer, letters: Sequence[str]) -> tokenizers.Tokenizer:
    """As an added token, `é` would get the id of the byte that it spells. So it becomes a word, with a merge."""
    description = json.loads(backend.to_str())
    vocabulary = description["model"]["vocab"]
    for pair in map(spelling, letters):
        if pair not in vocabulary:
            vocabulary[pair] = len(vocabulary)
            description["model"]["merges"].append(list(pair))
    extended = tokenizers.Tokenizer.from_str(json.dumps(description))
    apart = pre_tokenizers.Split(tokenizers.Regex(f"[{''.join(letters)}]"), "isolated")
    extended.pre_tokenizer = pre_tokenizers.Sequence([apart, backend.pre_tokenizer])
    return extended


def _decoder(added_tokens: Sequence[str]) -> decoders.Decoder:
    """It spells out the tokens that `ByteLevel` would misread, so that `transformers` decodes them as well."""
    # A spelling is longer than its text, so in this order no rule matches what an earlier one gave.
    misread = sorted(filter(is_misread, set(added_tokens)), key=lambda token: (-len(token), token))
    rules = [decoders.Replace(tokenizers.Regex(rf"\A{re.escape(token)}\z"), spelling(token)) for token in misread]
    return decoders.Sequence([*rules, decoders.ByteLevel()]) if rules else decoders.ByteLevel()
