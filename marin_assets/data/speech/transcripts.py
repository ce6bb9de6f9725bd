"""A clip as a document: its codes, a separator, and what is said."""

import re
from collections.abc import Iterable, Sequence

SEPARATOR = "<transcript>"
TOKENS_FILE = "audio.tokens"
RESERVED = re.compile(rf"<a\d+_\d+>|{SEPARATOR}")

_WORD = re.compile(r"\w+(?:'\w+)*")


def audio_tokens(codebooks: int, size: int) -> list[str]:
    """In this order, each codebook gets a range of ids of its own."""
    return [*(f"<a{codebook}_{code}>" for codebook in range(codebooks) for code in range(size)), SEPARATOR]


def as_document(frames: Iterable[Sequence[int]], transcript: str) -> str:
    codes = "".join(f"<a{codebook}_{code}>" for frame in frames for codebook, code in enumerate(frame))
    return codes + SEPARATOR + transcript


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold().replace("\u2019", "'"))


def word_errors(said: Sequence[str], written: Sequence[str]) -> int:
    """The fewest words to replace, drop or insert."""
    row = list(range(len(written) + 1))
    for count, word in enumerate(said, start=1):
        above, row = row, [count]
        for place, other in enumerate(written):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]
