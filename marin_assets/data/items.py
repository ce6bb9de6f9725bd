"""Files of evaluation items, and of prompts."""

from collections.abc import Iterator
from typing import Any

from marin_assets.data.readers import read_records, text_of
from marin_assets.data.readers.records import describe_fields
from marin_assets.errors import MarinError

_CHOICE_FIELDS, _CLOZE_FIELDS = ("query", "choices", "gold"), ("context", "continuation")


def read_items(path: str) -> list[dict[str, Any]]:
    """Multiple-choice items or cloze items, whichever the first one is."""
    items, fields = [], None
    for where, record in read_records(path):
        fields = fields or next((each for each in (_CHOICE_FIELDS, _CLOZE_FIELDS) if set(each) <= set(record)), None)
        if fields is None or not set(fields) <= set(record):
            wanted = ", ".join(fields) if fields else "query, choices and gold, or context and continuation"
            raise MarinError(f"{where}: an item needs the fields {wanted}. This one has {describe_fields(record)}.")
        items.append(_choice_item(record, where) if fields is _CHOICE_FIELDS else _cloze_item(record, where))
    if not items:
        raise MarinError(f"{path} has no items")
    return items


def _nonempty_text(value: object, where: str, field: str) -> str:
    if not (text := text_of(value, where, field)).strip():
        raise MarinError(f"{where}: the field {field!r} has an empty text")
    return text


def _choice_item(record: dict[str, Any], where: str) -> dict[str, Any]:
    choices, gold = record["choices"], record["gold"]
    if not isinstance(choices, list) or len(choices) < 2:
        raise MarinError(f"{where}: the field 'choices' must be a list of two or more texts")
    if type(gold) not in (int, float) or gold not in range(len(choices)):
        raise MarinError(f"{where}: 'gold' must be a choice's number, from 0 to {len(choices) - 1}, not {gold!r}")
    texts = [_nonempty_text(choice, where, "choices") for choice in choices]
    return {"query": text_of(record["query"], where, "query"), "choices": texts, "gold": int(gold)}


def _cloze_item(record: dict[str, Any], where: str) -> dict[str, Any]:
    context = text_of(record["context"], where, "context")
    return {"context": context, "continuation": _nonempty_text(record["continuation"], where, "continuation")}


def read_prompts(path: str, prompt_key: str) -> Iterator[tuple[str, Any]]:
    """Each prompt with its file and line: a text, or the `messages` of a conversation."""
    for where, record in read_records(path, prompt_key):
        key = next((key for key in (prompt_key, "messages") if record.get(key) is not None), None)
        if key is None:
            raise MarinError(
                f"{where}: no field {prompt_key!r} or 'messages'. Its fields are {describe_fields(record)}; "
                "choose one with prompt_key=."
            )
        yield (
            where,
            _messages(record[key], where) if isinstance(record[key], list) else text_of(record[key], where, key),
        )


def _messages(messages: list[Any], where: str) -> list[dict[str, str]]:
    if not messages or not all(isinstance(each, dict) and {"role", "content"} <= set(each) for each in messages):
        raise MarinError(f"{where}: a conversation must be a list of objects, each with a role and content")
    return [{key: text_of(each[key], where, key) for key in ("role", "content")} for each in messages]
