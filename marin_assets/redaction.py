"""Keeping credentials out of records, logs and reports."""

import html
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote_plus

from marin_assets.url_credentials import HIDDEN, redact_url

FORWARDED = "_MARIN_FORWARDED"
"""Lists, with commas, the variables that the user passes on to workers."""

_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.IGNORECASE)
_SECRET_IF_FORWARDED = re.compile(r"(^|_)(KEYS?|TOKENS?|SECRETS?|PASS\w*|PWD|AUTH|CREDENTIALS)(_|$)", re.IGNORECASE)
_MIN_SECRET_LENGTH, _MIN_LINE_LENGTH = 8, 16
_KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})\b")


def secret_values(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables whose names say that they hold a secret."""
    forwarded = environment.get(FORWARDED, "").split(",")
    return {
        name: value
        for name, value in environment.items()
        if (_SECRET_VARIABLE.search(name) or (name in forwarded and _SECRET_IF_FORWARDED.search(name)))
        and len(value) >= _MIN_SECRET_LENGTH
    }


def _spellings(character: str) -> str:
    """A pattern for a character, or a run of backslashes, as it is and as URLs, JSON, Python and HTML escape it."""
    if character.isascii() and character.isalnum():
        return character
    if character[0] == "\\":
        return rf"(?:\\|(?i:%(?:25)?5C)){{{len(character)},{4 * len(character)}}}"
    percent = "".join(f"%(?:25)?{byte:02X}" for byte in character.encode(errors="surrogateescape"))
    units = character.encode("utf-16-be", errors="surrogatepass").hex(" ", 2).split()
    escapes = {
        json.dumps(character)[1:-1],
        ascii(character)[1:-1],
        html.escape(character),
        quote_plus(character, errors="replace"),
    }
    forms = [rf"(?i:{percent})", "(?i:" + "".join(rf"\\u{unit}" for unit in units) + ")"]
    forms += [re.escape(form) for form in sorted(escapes - {character}) if not re.fullmatch("|".join(forms), form)]
    plain = rf"\\{{0,3}}{character}" if character in "/'" else re.escape(character)
    return f"(?:{'|'.join([*forms, plain])})"


@lru_cache(maxsize=8)
def _pattern_for(values: frozenset[str]) -> re.Pattern[str]:
    # Output comes a line at a time, and a key file has many.
    lines = {line.strip() for value in values for line in value.splitlines() if len(line.strip()) >= _MIN_LINE_LENGTH}
    stripped = {value.strip() for value in values if len(value.strip()) >= _MIN_SECRET_LENGTH}
    longest_first = sorted(values | lines | stripped, key=lambda value: (-len(value), value))
    return re.compile("|".join("".join(map(_spellings, re.findall(r"(?s)\\+|.", value))) for value in longest_first))


def redactor(environment: Mapping[str, str] = os.environ) -> Callable[[str], str]:
    """A function that hides URL credentials, well-known kinds of token, and the values of secret variables."""
    values = frozenset(secret_values(environment).values())

    def hide(text: str) -> str:
        return _KNOWN_TOKEN.sub(HIDDEN, redact_url(_pattern_for(values).sub(HIDDEN, text) if values else text))

    return hide


def redacted_start(text: str, characters: int) -> str:
    """The start of a text, for a message. Secrets are hidden first: half of one would no longer be recognized."""
    return redactor()(text)[:characters]


def redact(value: Any, hide: Callable[[str], str] | None = None) -> Any:
    """A JSON value with the secrets in its strings hidden."""
    hide = hide or redactor()
    if isinstance(value, dict):
        return {redact(key, hide): redact(item, hide) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, hide) for item in value]
    return hide(value) if isinstance(value, str) else value
