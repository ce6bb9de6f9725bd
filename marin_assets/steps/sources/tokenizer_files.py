"""Which files of a folder make up its tokenizer."""

import json
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from marin_assets import storage
from marin_assets.data.declarations import ADDED_TOKENS_FILE, Declarations
from marin_assets.data.formats import TOKENIZER_FILES
from marin_assets.errors import MarinError
from marin_assets.inference.model_files import ModelFiles
from marin_assets.lm.hf.peft_config import ADAPTER_CONFIG, is_adapter

_FIRST_BYTES = 1 << 16


def read_section(path: str | None, name: str) -> Any:
    """A section of a tokenizer.json, or None. All come before the vocabulary, which may fill tens of megabytes."""
    if path is None:
        return None
    start = re.compile(rf'"{name}"\s*:\s*(?=[\[{{n])')  # A token of the same name is followed by its id.
    size, length = storage.size(path), _FIRST_BYTES
    while length < size:
        text = storage.read_bytes(path, 0, length).decode(errors="replace")
        if found := start.search(text):
            with suppress(ValueError):
                return json.JSONDecoder().raw_decode(text, found.end())[0]
        length *= 8
    return storage.read_json(path).get(name)


def read_added_tokens(path: str | None) -> list[dict[str, Any]]:
    return read_section(path, "added_tokens") or []


@dataclass(frozen=True)
class TokenizerFiles:
    """A filter for the names below a folder."""

    folder: str
    subfolders: tuple[str, ...]
    with_weights: bool = False

    def __call__(self, name: str) -> bool:
        inner, file = posixpath.split(name)
        if inner not in ("", *self.subfolders):
            return False
        if file == ADDED_TOKENS_FILE:
            return self._adds_tokens(storage.join(storage.absolute(self.folder), inner))
        if name == ADAPTER_CONFIG:
            return self.with_weights and is_adapter(ModelFiles.in_folder(storage.absolute(self.folder), name).locate)
        return file in TOKENIZER_FILES or (self.with_weights and ".safetensors" in file)

    @staticmethod
    def _adds_tokens(folder: str) -> bool:
        """Most such files only repeat tokenizer.json, and the records of release 0.1 do not list them."""
        locate = partial(storage.locate, folder)
        try:
            return bool(Declarations.load(locate, folder).older_tokens(read_added_tokens(locate("tokenizer.json"))))
        except (MarinError, ValueError):  # The step names what is wrong.
            return True
