"""A clip as a document: its codes, a separator, and what is said."""

import re
from collections.abc import Iterable, Sequence

SEPARATOR = "<transcript>"
TOKENS_FILE = "audio.tokens"
RESERVED = re.compile(rf"<a\d+_\d+>|{SEPARATOR}")


def audio_tokens(codebooks: int, size: int) -> list[str]:
    """In this order, each codebook gets a range of ids of its own."""
    return [*(f"<a{codebook}_{code}>" for codebook in range(codebooks) for code in range(size)), SEPARATOR]


def as_document(frames: Iterable[Sequence[int]], transcript: str) -> str:
    codes = "".join(f"<a{codebook}_{code}>" for frame in frames for codebook, code in enumerate(frame))
    return codes + SEPARATOR + transcript
