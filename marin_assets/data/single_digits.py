"""Tokenizers such as SmolLM2's, which set each digit apart before they split words as GPT-2 does.

gigatoken knows only the second rule. Cutting a text around a digit makes up for the first, and few digits need it:
where no merge has a digit in it, one inside a word is a token of its own anyway.
"""

import functools
import re
from typing import Any

import numpy as np
import tokenizers

_DIGITS_RULE = {"type": "Digits", "individual_digits": True}


def without_digits_rule(description: dict[str, Any]) -> dict[str, Any] | None:
    """The same tokenizer with GPT-2's rule alone. None if it is not of this kind."""
    rules, model = description["pre_tokenizer"].get("pretokenizers", ()), description["model"]
    if len(rules) != 2 or rules[0] != _DIGITS_RULE or rules[1]["type"] != "ByteLevel":
        return None
    if rules[1]["add_prefix_space"] or not rules[1]["use_regex"] or model.get("ignore_merges"):
        return None
    has_digit_merges = re.search("[0-9]", "".join(part for merge in model["merges"] for part in merge))
    return None if has_digit_merges else {**description, "pre_tokenizer": rules[1]}


def cuts_at_digits(content: bytes) -> np.ndarray:
    """Where UTF-8 text must be cut. Each place is next to a numeral, so one too many does no harm."""
    data = np.frombuffer(content, np.uint8)
    # Before a digit, a run of spaces stays whole, where GPT-2 would give the last one to the digit.
    may_be_space = data.view(np.int8) <= ord(" ")
    digits = 2 + np.flatnonzero((data[2:] - np.uint8(ord("0")) < 10) & may_be_space[1:-1] & may_be_space[:-2])
    # Numerals beyond ASCII have several bytes, which may merge with a neighbour.
    places = np.flatnonzero(data >= 0x80)
    codes = np.frombuffer(data[places].tobytes().decode().encode("utf-32-le"), "<u4")
    is_numeral = np.isin(codes, list(filter(_is_numeral, np.unique(codes).tolist())))
    starts, codes = places[data[places] >= 0xC0][is_numeral], codes[is_numeral]
    return np.concatenate([digits, starts, starts + 2 + (codes >= 0x800) + (codes >= 0x10000)])


@functools.cache
def _is_numeral(code: int) -> bool:
    """By the tokenizer's own Unicode tables."""
    return len(tokenizers.pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(f"a{chr(code)}")) > 1
