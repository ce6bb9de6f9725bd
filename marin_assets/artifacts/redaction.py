"""Keeping credentials out of everything that is written to the store."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "[hidden]"
FORWARDED = "_MARIN_FORWARDED"
"""Lists, with commas, the variables that the user passes on to workers."""

_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.IGNORECASE)
_SECRET_IF_FORWARDED = re.compile(r"(^|_)(KEYS?|TOKENS?|SECRETS?|PASS\w*|PWD|AUTH|CREDENTIALS)(_|$)", re.IGNORECASE)
_MIN_SECRET_LENGTH, _MIN_LINE_LENGTH = 8, 16
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]{1,500}(?=@)")
_URL_PARAMETER = re.compile(
    r"([?&][\w-]{0,30}(?:token|sig|signature|key|credential|password)=)[^&\s\"']+", re.IGNORECASE
)
_KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})\b")


def redact_url(text: str) -> str:
    """Hide credentials inside URLs. The result does not depend on the environment, so it can serve as a key."""
    return _URL_PARAMETER.sub(rf"\1{HIDDEN}", _URL_PASSWORD.sub(HIDDEN, text))


def secret_values(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables whose names say that they hold a secret."""
    forwarded = environment.get(FORWARDED, "").split(",")
    return {
        name: value
        for name, value in environment.items()
        if (_SECRET_VARIABLE.search(name) or (name in forwarded and _SECRET_IF_FORWARDED.search(name)))
        and len(value) >= _MIN_SECRET_LENGTH
    }


def redactor(environment: Mapping[str, str] = os.environ) -> Callable[[str], str]:
    """A function that hides URL credentials, well-known kinds of token, and the values of secret variables."""
    values = list(secret_values(environment).values())
    # Output comes a line at a time, and a key file has many.
    lines = [line.strip() for value in values for line in value.splitlines() if len(line.strip()) >= _MIN_LINE_LENGTH]
    longest_first = sorted({*values, *lines}, key=len, reverse=True)

    def hide(text: str) -> str:
        for value in longest_first:
            text = text.replace(value, HIDDEN)
        return _KNOWN_TOKEN.sub(HIDDEN, redact_url(text))

    return hide


def redact(value: Any, hide: Callable[[str], str] | None = None) -> Any:
    """A JSON value with the secrets in its strings hidden."""
    hide = hide or redactor()
    if isinstance(value, dict):
        return {hide(key): redact(item, hide) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, hide) for item in value]
    return hide(value) if isinstance(value, str) else value
