"""Speech recognition: encoded clips as prompts, and the word errors in what a model writes for them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from marin_assets.data.curation.documents import Document
from marin_assets.data.curation.shards import read_corpus
from marin_assets.data.reading import Reading
from marin_assets.data.speech.transcripts import SEPARATOR
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError

_WORD = re.compile(r"\w+(?:'\w+)*")


def read_prompts(
    files: Mapping[str, str], tokenizer: Tokenizer, window: int, max_tokens: int
) -> Iterator[tuple[dict[str, Any], list[int]]]:
    """Each clip's id and transcript, with its ids up to the separator."""
    for clip in read_corpus(files, Reading()):
        assert isinstance(clip, Document)
        codes, separator, transcript = clip.text.partition(SEPARATOR)
        if not separator:
            raise MarinError(f"the document {clip.id} is no clip from `encode_audio`")
        if len(tokenizer.encode(codes)) != codes.count("<") or len(tokenizer.encode(separator)) != 1:
            raise MarinError("the model's tokenizer lacks audio tokens. Train it with added_tokens=.")
        if len(prompt := tokenizer.encode_prompt(codes + separator)) + max_tokens > window:
            raise MarinError(
                f"{clip.id} has {len(prompt):,} tokens, and the model sees {window:,} with the text. "
                "Lower max_tokens, or the max_seconds of `encode_audio`."
            )
        # In training, a document follows the one before it, and attention starts at that one's EOS.
        yield {"id": clip.id, "said": transcript}, [tokenizer.eos_id] * (tokenizer.bos_id is None) + prompt


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold().replace("\u2019", "'"))


def word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """The edit distance in words: the fewest substitutions, deletions and insertions."""
    row = list(range(len(hypothesis) + 1))
    for count, word in enumerate(reference, start=1):
        above, row = row, [count]
        for index, other in enumerate(hypothesis):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[index] + 1))
    return row[-1]
