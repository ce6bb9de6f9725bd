"""What release 0.1 kept from chat templates, and how to tell whether a dataset of `generate` lacks it."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Correction, KnownFiles
from marin_assets.data.declarations import Declarations, templates_by_name
from marin_assets.data.formats import TOKENIZER_FILES, is_data_file
from marin_assets.errors import MarinError
from marin_assets.inference.model_files import ModelFiles
from marin_assets.steps.sources.model_corrections import in_any_folder

_CONVERSATION = re.compile(rb'^\{"prompt": ?\[', re.MULTILINE)


def _may_hold_conversations(files: KnownFiles) -> bool:
    """The first shard stands for all. It saves reading the prompts of the many datasets that have only plain ones."""
    for path in files.written:
        if path.endswith("/data/00000.jsonl"):
            with contextlib.suppress(OSError):
                return _CONVERSATION.search(storage.read_bytes(path)) is not None
    return True


def _prompts(recipe: Any, files: KnownFiles) -> Iterator[Any]:
    from marin_assets.data.items import read_prompts

    for path in files.read:
        if is_data_file(path) and posixpath.basename(path) not in TOKENIZER_FILES:
            with contextlib.suppress(MarinError, OSError):  # Such as the metrics of a checkpoint.
                yield from read_prompts(path, recipe.prompt_key)


def _has_more_than_content(recipe: Any, files: KnownFiles) -> bool:
    return _may_hold_conversations(files) and any(
        prompt.tools or any(message.keys() - {"role", "content"} for message in prompt.content)
        for prompt in _prompts(recipe, files)
        if isinstance(prompt.content, list)
    )


def _tells_null_from_undefined(folder: ModelFiles) -> bool:
    declared = Declarations.load(folder.locate, folder.label)
    source = templates_by_name(declared.chat_template).get("default", "")
    if not re.search(r"\b(tools|documents)\b", source):
        return False
    from marin_assets.data.chat import render

    said = [{"role": "user", "content": "a"}]
    names = {name: token["content"] for name, token in declared.named_tokens.items()}
    return render(source, said, names) != render(source, said, names | {"tools": None, "documents": None})


def _template_took_absence_for_tools(recipe: Any, files: KnownFiles) -> bool:
    is_affected = in_any_folder("tokenizer.json", _tells_null_from_undefined)
    return (recipe.chat or _may_hold_conversations(files)) and is_affected(recipe, files)


CHAT_CORRECTIONS = (
    Correction(2, "a chat template now gets whole messages, with tool calls and tools", _has_more_than_content),
    Correction(2, "a chat template is now told that there are no tools", _template_took_absence_for_tools),
)
