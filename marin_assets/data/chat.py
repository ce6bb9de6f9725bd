"""A conversation as the ids that a chat model expects, by its tokenizer's own template."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from marin_assets.data.tokenizer import Tokenizer
from marin_assets.errors import MarinError

Messages = Sequence[Mapping[str, Any]]

_TODAY = datetime.date(2025, 1, 1)
"""What a template that asks for the date is told, so that a result does not depend on the day."""
_ESCAPE = "\U0010fffd"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    # These tags only mark the assistant's words for training.
    return environment.from_string(re.sub(r"(?<=\{%)(-?\s*)(end)?generation\b", r"\1\2with", source))


def chat_template(tokenizer: Tokenizer) -> str:
    template = tokenizer.settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each.get("name") == "default"), None)
    if not template:
        raise MarinError("the model's tokenizer has no chat template. Use a chat model, or plain prompts.")
    return template


def encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The ids up to the start of the assistant's turn. A special token's text inside a message stays text."""
    specials = sorted(tokenizer.special_tokens, key=len, reverse=True)
    special = re.compile(f"({'|'.join(map(re.escape, specials))})")
    guarded = [
        {**message, "content": special.sub(lambda found: found[0][0] + _ESCAPE + found[0][1:], message["content"])}
        for message in messages
    ]
    names = {name: value for name, value in tokenizer.settings.items() if name.endswith("_token")}
    try:
        text = _compile(chat_template(tokenizer)).render(messages=guarded, add_generation_prompt=True, **names)
    except (jinja2.TemplateError, TypeError) as error:
        raise MarinError(f"the model's chat template refuses the messages: {error}") from None
    if guarded == list(messages):
        return tokenizer.encode_markup(text)
    ids: list[int] = []
    for index, part in enumerate(special.split(text)):
        ids += [tokenizer.special_tokens[part]] if index % 2 else tokenizer.encode(part.replace(_ESCAPE, ""))
    return ids


def encode_prompt(tokenizer: Tokenizer, prompt: str | Messages, window: int, *, chat: bool) -> list[int]:
    """With `chat`, a plain prompt is what the user says. One that does not fit the model's `window` is refused."""
    messages = [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else prompt
    ids = tokenizer.encode_prompt(messages) if isinstance(messages, str) else encode_chat(tokenizer, messages)
    if len(ids) > window:
        raise MarinError(f"the prompt has {len(ids):,} tokens, and the model sees at most {window:,}")
    return ids
