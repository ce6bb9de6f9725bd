"""gigatoken as a fast way to the reference tokenizer's ids.

It is trusted only as far as it has been compared: with a byte-level BPE that passes a set of edge cases, and on
characters that both libraries put into the same class. Their Unicode tables differ, so each character is compared when
it first appears. All other text goes to the reference, and a sample of every batch goes to both.
"""

import itertools
import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from marin_assets.data.single_digits import cuts_at_digits, without_digits_rule
from marin_assets.data.tokenizer import Encoded, Tokenizer, any_of, join_encoded
from marin_assets.redaction import redacted_start

_UNSEEN, _TRUSTED, _UNTRUSTED = range(3)
_NEIGHBOURS = "aA1! \t\n'"
_SAMPLE_CHARACTERS = 250
# Looking for more in each text would take longer than is saved.
_MAX_ADDED_TOKENS = 1000
_ASCII = bytes(range(128))
_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_EDGE_CASES = (
    "",
    " leading and trailing  ",
    "It's we'll THEY'VE I'M don't ''quoted'' x'ſ",  # noqa: RUF001
    "1 12 123 1234 12345678 3.14159 1,000,000 a1b2 ½ ٣٤٥٦",
    "x =    1\n\n2\t\t3 \xa04  ²³ m² 1½'s",
    "a\n\nb \n c\r\n\r\n\td\x0b\x0c\x1c\x85\xa0\u2028\u3000e \n",
    "def f(x):\n        return {'k': x[0] // 2}  # ...!!!\n/\n",
    "CamelCaseHTTPServer naïve größer Привет 日本語のテキスト 한국어 हिन्दी 👩‍👩‍👧 🙂",
    " " * 300 + "a" * 300 + "=" * 300 + "\n" * 100,
    "".join(map(chr, range(128))),
)


class EncoderMismatch(Exception):
    """gigatoken's ids differ from the reference's, on text that had passed the earlier comparisons."""


def _load(description: dict[str, Any]) -> Any:
    import gigatoken

    return gigatoken.Tokenizer.from_json(json.dumps(description))


def _has_only_known_rules(description: dict[str, Any]) -> bool:
    """Of a sequence of rules for splitting words, gigatoken reads the regular expressions and ignores any others."""
    rule = description["pre_tokenizer"]
    *first, last = rule.get("pretokenizers", [rule])
    is_plain = last["type"] == "ByteLevel" and not (first and (last["use_regex"] or last["add_prefix_space"]))
    return is_plain and all(each["type"] == "Split" and "Regex" in each["pattern"] for each in first)


def _with_all_bytes(description: dict[str, Any], next_id: int) -> dict[str, Any]:
    """gigatoken wants a token for every byte. An id from `next_id` on then marks a text for the reference."""
    vocabulary = description["model"]["vocab"]
    missing = {token: id_ for id_, token in enumerate((each for each in _ALPHABET if each not in vocabulary), next_id)}
    return {**description, "model": {**description["model"], "vocab": vocabulary | missing}}


def _boundary_probe(description: dict[str, Any]) -> dict[str, Any]:
    """The same rules for splitting words, and a vocabulary whose ids show where a word was split."""
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = [[left, right] for left in as_bytes.pre_tokenize_str(_NEIGHBOURS)[0][0] for right in _ALPHABET]
    vocabulary = {token: id_ for id_, token in enumerate([*_ALPHABET, *map("".join, merges)])}
    return {**description, "model": {**description["model"], "vocab": vocabulary, "merges": merges}}


class FastEncoder:
    def __init__(self, tokenizer: Tokenizer, description: dict[str, Any]) -> None:
        self._reference, self._is_normalizing = tokenizer, description["normalizer"] is not None
        # Without added tokens, a special token's text stays text. Documents with any other go to the reference.
        added = {token["content"] for token in description["added_tokens"] if not token["special"]}
        if self._is_normalizing:  # The reference normalizes the added tokens too, and then looks for them.
            added |= set(map(tokenizers.normalizers.NFC().normalize_str, added))
        self._added = any_of(added) if added else None
        description = {**description, "added_tokens": [], "normalizer": None, "post_processor": None}
        simpler = without_digits_rule(description)
        self._cuts_digits, description = simpler is not None, simpler or description
        self._lacks_bytes = not set(_ALPHABET) <= description["model"]["vocab"].keys()
        self._fast = _load(_with_all_bytes(description, tokenizer.vocab_size))
        probe = _boundary_probe(description)
        self._probes = tokenizers.Tokenizer.from_str(json.dumps(probe)), _load(probe)
        self._status = np.zeros(0x110000, np.uint8)

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "FastEncoder | None":
        """None for a tokenizer that it cannot match."""
        description = tokenizer.description()
        is_byte_level = description["model"]["type"] == "BPE" and '"ByteLevel"' in json.dumps(
            description["pre_tokenizer"]
        )
        if not is_byte_level or description["normalizer"] not in (None, {"type": "NFC"}):
            return None
        if not _has_only_known_rules(description) and without_digits_rule(description) is None:
            return None
        if sum(not token["special"] for token in description["added_tokens"]) > _MAX_ADDED_TOKENS:
            return None
        try:
            encoder = cls(tokenizer, description)
            texts = [*_EDGE_CASES, " ".join(tokenizer.special_tokens)]
            ours, theirs = encoder._encode(texts), tokenizer.encode_pieces(texts)
        except (ImportError, RuntimeError, ValueError):
            return None
        is_same = all(map(np.array_equal, ours, theirs)) and encoder._are_same_class(range(128))
        return encoder if is_same else None

    def encode_pieces(self, texts: Sequence[str]) -> Encoded:
        encoded = self._encode(texts)
        ends = np.cumsum(encoded.lengths)
        shortest = min(range(0, len(texts), len(texts) // 8 + 1), key=lambda n: abs(len(texts[n]) - _SAMPLE_CHARACTERS))
        sample = texts[shortest][: 4 * _SAMPLE_CHARACTERS]
        if sample == texts[shortest]:
            ids = encoded.ids[ends[shortest] - encoded.lengths[shortest] : ends[shortest]]
        else:
            ids = self._encode([sample]).ids
        if ids.tolist() != self._reference.encode(sample):
            raise EncoderMismatch(redacted_start(texts[shortest], 80))
        return encoded

    def _encode(self, texts: Sequence[str]) -> Encoded:
        contents = [text.encode() for text in texts]
        untrusted = self._untrusted(texts, contents)
        offsets, ids = self._encode_all(contents)
        if self._lacks_bytes:
            unknown = np.searchsorted(offsets, np.flatnonzero(ids >= self._reference.vocab_size), "right") - 1
            untrusted = sorted({*untrusted, *unknown.tolist()})
        parts, start = [], 0
        for end in [*untrusted, len(texts)]:
            parts.append(Encoded(ids[offsets[start] : offsets[end]], np.diff(offsets[start : end + 1])))
            parts += [self._reference.encode_pieces([texts[end]])] if end < len(texts) else []
            start = end + 1
        return join_encoded(parts)

    def _encode_all(self, contents: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """Where each text's ids start and the last one's end, and all the ids."""
        edges = np.arange(len(contents) + 1)
        if self._cuts_digits and (whole := b"".join(contents)):
            ends = np.cumsum([0, *map(len, contents)])
            cuts = np.union1d(ends, cuts_at_digits(whole))
            edges = np.searchsorted(cuts, ends)
            contents = [whole[start:end] for start, end in itertools.pairwise(cuts.tolist())]
        layout = self._fast.encode_batch(contents, parallel=True).layout
        return np.asarray(layout.offsets.data)[edges], np.asarray(layout.content.data)

    def _untrusted(self, texts: Sequence[str], contents: Sequence[bytes]) -> list[int]:
        """The indices of the texts that must go to the reference."""
        non_ascii = [index for index, text in enumerate(texts) if not text.isascii()]
        rests = [contents[index].translate(None, _ASCII).decode() for index in non_ascii]
        codes = np.frombuffer("".join(rests).encode("utf-32-le"), "<u4")
        self._compare(np.unique(codes[self._status[codes] == _UNSEEN]).tolist())
        ends, positions = np.cumsum(list(map(len, rests))), np.flatnonzero(self._status[codes] == _UNTRUSTED)
        found = {non_ascii[number] for number in np.searchsorted(ends, positions, "right").tolist()}
        if self._is_normalizing:
            found.update(index for index in non_ascii if not unicodedata.is_normalized("NFC", texts[index]))
        if self._added:
            found.update(index for index, text in enumerate(texts) if self._added.search(text))
        return sorted(found)

    def _compare(self, codes: list[int]) -> None:
        """Set the status of code points: all at once if both libraries agree on them, and otherwise by bisection."""
        if all(unicodedata.category(chr(code)) != "Cn" for code in codes) and self._are_same_class(codes):
            self._status[codes] = _TRUSTED
        elif len(codes) == 1:
            self._status[codes] = _UNTRUSTED
        else:
            self._compare(codes[::2])
            self._compare(codes[1::2])

    def _are_same_class(self, codes: Sequence[int]) -> bool:
        reference, fast = self._probes
        texts = ["".join(f"{neighbour}{chr(code)}-" for neighbour in _NEIGHBOURS) for code in codes]
        expected = reference.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in expected] == [fast.encode(text).tolist() for text in texts]
