"""Hashes of texts, words and word n-grams. They are the same in every process and release."""

import hashlib
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W_{_UNSPACED}]+")
_ASCII_FOLD = bytes(ord(chr(code).lower()) if chr(code).isalnum() and code < 128 else 32 for code in range(256))
_MULTIPLIER, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(29)


def text_hash(text: str, seed: int = 0) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16, salt=(seed % (1 << 64)).to_bytes(8, "little")).digest()


def split_words(text: str) -> list[bytes]:
    """Letters and digits. Case, punctuation and spacing do not count."""
    if text.isascii():
        return text.encode().translate(_ASCII_FOLD).split()
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", text).casefold())).encode().split()


def mix(hashes: np.ndarray, more: np.ndarray) -> np.ndarray:
    mixed = (hashes + more) * _MULTIPLIER
    return mixed ^ (mixed >> _SHIFT)


class Words(NamedTuple):
    """The hashed words of several texts, concatenated."""

    hashes: np.ndarray
    counts: np.ndarray
    """How many belong to each text."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        rows = [np.fromiter(map(zlib.crc32, words), np.uint64, len(words)) for words in map(split_words, texts)]
        return cls(np.concatenate([np.empty(0, np.uint64), *rows]), np.array([len(row) for row in rows], np.int64))

    @property
    def text_indices(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def remaining(self) -> np.ndarray:
        """For each word, how many its text has from there on."""
        return np.repeat(np.cumsum(self.counts), self.counts) - np.arange(len(self.hashes))

    def ngram_hashes(self, longest: int) -> Iterator[tuple[int, np.ndarray]]:
        """For each n up to `longest`, the hash of the n-gram that starts at each word. Some cross a text's end."""
        padded, hashes = np.pad(self.hashes, (0, longest)), np.zeros_like(self.hashes)
        for length in range(1, longest + 1):
            hashes = mix(hashes + np.uint64(length), padded[length - 1 :][: len(hashes)])
            yield length, hashes

    def ngrams(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Every n-gram of that length, and the index of its text. A shorter text is one n-gram."""
        remaining, sizes = self.remaining, np.repeat(self.counts, self.counts)
        wanted, grams = np.minimum(sizes, length), np.zeros_like(self.hashes)
        for size, hashes in self.ngram_hashes(length):
            np.copyto(grams, hashes, where=wanted == size)
        return grams[remaining >= wanted], self.text_indices[remaining >= wanted]
