"""Counting what a tokenizer loses of a text: unknown tokens, and characters that get no token at all."""

import itertools
import json
from collections.abc import Iterable, Sequence

import numpy as np
import tokenizers

from marin_assets.data.byte_level import SYMBOLS
from marin_assets.data.tokenizer import Tokenizer, in_batches

_MARKER = "\U0010fffd unknown"
_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


class LossCounter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        description = tokenizer.description()
        model = description["model"]
        self.tokenizer = tokenizer
        self.unknown_id: int | None = (
            model.get("unk_id") if model["type"] == "Unigram" else model["vocab"].get(model.get("unk_token"))
        )
        self._marking, self._missing_bytes = None, b""
        if model["type"] != "BPE" or model["unk_token"] is not None:
            return
        has_affix = model["continuing_subword_prefix"] or model["end_of_word_suffix"]
        is_byte_level = '"ByteLevel"' in json.dumps(description["pre_tokenizer"]) and not has_affix
        if is_byte_level or model["byte_fallback"]:
            name = SYMBOLS.get if is_byte_level else "<0x{:02X}>".format
            self._missing_bytes = bytes(byte for byte in _UTF8_BYTES if name(byte) not in model["vocab"])
            if not self._missing_bytes:
                return
        # A BPE without an unknown token skips what it lacks. A copy that has one shows where.
        model |= {"vocab": model["vocab"] | {_MARKER: tokenizer.vocab_size}, "unk_token": _MARKER, "fuse_unk": False}
        self._marking = tokenizers.Tokenizer.from_str(json.dumps(description | {"post_processor": None}))
        self._marking.encode_special_tokens = True

    def unknown_tokens(self, arrays: Iterable[np.ndarray | list[int]]) -> int:
        if self.unknown_id is None:
            return 0
        return sum(int(np.count_nonzero(np.equal(ids, self.unknown_id))) for ids in arrays)

    def unknown_in_framing(self, documents: int) -> int:
        """A document's BOS or EOS may be the unknown token, and is no loss."""
        framing = [self.tokenizer.bos_id, self.tokenizer.eos_id]
        return 0 if self.unknown_id is None else documents * framing.count(self.unknown_id)

    def dropped_characters(self, texts: Sequence[str]) -> np.ndarray:
        """For each text. What the tokenizer removes by its own rules, such as spaces between words, does not count."""
        counts = np.zeros(len(texts), np.int64)
        if self._marking is None:
            return counts
        pieces = {n: self.tokenizer.pieces(text) for n, text in enumerate(texts) if self._may_lose(text)}
        batches = in_batches(itertools.chain.from_iterable(pieces.values()))
        encodings = (each for batch in batches for each in self._marking.encode_batch(batch, add_special_tokens=False))
        for number, encoding in zip((n for n in pieces for _ in pieces[n]), encodings, strict=True):
            # The bytes of one character share its offsets.
            places = zip(encoding.tokens, encoding.offsets, strict=True)
            counts[number] += len({offsets for token, offsets in places if token == _MARKER})
        return counts

    def _may_lose(self, text: str) -> bool:
        content = text.encode()
        return not self._missing_bytes or len(content.translate(None, self._missing_bytes)) < len(content)


def report_losses(unknown_tokens: int, dropped_characters: int, where: str) -> dict[str, int]:
    """Print the counts that are not zero, and return them for a summary."""
    if unknown_tokens:
        print(f"warning: {unknown_tokens:,} tokens of {where} are the tokenizer's unknown token")
    if dropped_characters:
        print(f"warning: {dropped_characters:,} characters of {where} were dropped, as the tokenizer lacks them")
    counts = {"unknown_tokens": unknown_tokens, "dropped_characters": dropped_characters}
    return {name: count for name, count in counts.items() if count}
