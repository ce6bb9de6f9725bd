"""Hashes of texts, words and word n-grams. They are the same in every process."""

import hashlib
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# Nor do Thai, Lao, Khmer and Burmese. Their letters up to a vowel sign or tone mark are about as long as a word.
_SOUTHEAST_ASIAN = r"[\p{Line_Break=Complex_Context}&&\p{L}]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]--{_SOUTHEAST_ASIAN}]"
_WORD = regex.compile(rf"(?:{_LETTER}+\p{{M}}*)+|(?:[{_UNSPACED}]|{_SOUTHEAST_ASIAN}+)\p{{M}}*", regex.VERSION1)
# Such as joiners and soft hyphens. A space without width does part words.
_IGNORED = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\u200b]", regex.VERSION1)
_WORD_WITHOUT_MARKS = re.compile(f"[{_UNSPACED}]|[^\\W_{_UNSPACED}]+")
_ASCII_FOLD = bytes(ord(chr(code).lower()) if chr(code).isalnum() and code < 128 else 32 for code in range(256))
_MULTIPLIER, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(29)


def text_hash(text: str, seed: int = 0) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16, salt=(seed % (1 << 64)).to_bytes(8, "little")).digest()


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def split_words(text: str) -> list[bytes]:
    """Letters and digits, with their marks. Case, punctuation and spacing do not count."""
    if text.isascii():
        return text.encode().translate(_ASCII_FOLD).split()
    return " ".join(_WORD.findall(_fold(_IGNORED.sub("", text)))).encode().split()


def split_at_marks(text: str) -> list[bytes]:
    """The words of a classifier of format 1, which end at every mark."""
    return split_words(text) if text.isascii() else " ".join(_WORD_WITHOUT_MARKS.findall(_fold(text))).encode().split()


def depends_on_marks(text: str) -> bool:
    return not text.isascii() and split_words(text) != split_at_marks(text)


def mix(hashes: np.ndarray, more: np.ndarray) -> np.ndarray:
    mixed = (hashes + more) * _MULTIPLIER
    return mixed ^ (mixed >> _SHIFT)


class Words(NamedTuple):
    """The hashed words of several texts, concatenated."""

    hashes: np.ndarray
    counts: np.ndarray
    """How many belong to each text."""

    @classmethod
    def of(cls, texts: Sequence[str], split: Callable[[str], list[bytes]] = split_words) -> "Words":
        rows = [np.fromiter(map(zlib.crc32, words), np.uint64, len(words)) for words in map(split, texts)]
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
