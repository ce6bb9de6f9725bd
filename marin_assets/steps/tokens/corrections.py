"""The wrong ids that release 0.1 could get from gigatoken, and which token caches can have them.

The start of a tokenizer.json clears every common tokenizer, before any file of the corpus is looked at.
"""

import itertools
import posixpath
import unicodedata
from collections.abc import Callable
from typing import Any

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Correction, KnownFiles, Recipe
from marin_assets.data.formats import TOKENIZER_FILES
from marin_assets.inference.model_files import ModelFiles
from marin_assets.steps.sources.model_corrections import added_tokens_of, in_any_folder
from marin_assets.steps.sources.tokenizer_files import read_section

# Release 0.1 used gigatoken from this much input on.
_FAST_FROM_BYTES = 2 << 20
# gigatoken refuses a sequence of rules without a regular expression that it knows, and each of those has this part.
_IN_KNOWN_PATTERNS = r"\s+(?!\S)"
_NFC = {"type": "NFC"}


def _section(folder: ModelFiles, name: str) -> Any:
    return read_section(folder.locate("tokenizer.json"), name)


def _flattened(rule: dict[str, Any]) -> list[dict[str, Any]]:
    inner = rule.get("pretokenizers")
    return [rule] if inner is None else [each for part in inner for each in _flattened(part)]


def _regex_of(rule: dict[str, Any]) -> str:
    return rule.get("pattern", {}).get("Regex", "")


def _accepted_rules(folder: ModelFiles) -> list[dict[str, Any]]:
    """Its rules for splitting words, or none if they kept it off the fast path."""
    rules = _flattened(whole := _section(folder, "pre_tokenizer") or {})
    is_known = whole.get("type") == "ByteLevel" or any(_IN_KNOWN_PATTERNS in _regex_of(rule) for rule in rules)
    return rules if is_known and any(rule.get("type") == "ByteLevel" for rule in rules) else []


def _has_ignored_rules(folder: ModelFiles) -> bool:
    is_ignored = any(rule.get("type") != "ByteLevel" and not _regex_of(rule) for rule in _accepted_rules(folder))
    return is_ignored and _section(folder, "normalizer") in (None, _NFC)


def _has_missed_tokens(folder: ModelFiles) -> bool:
    normalized = [
        token["content"] for token in added_tokens_of(folder) if token.get("normalized") and not token["special"]
    ]
    if all(unicodedata.is_normalized("NFC", content) for content in normalized):
        return False
    return _section(folder, "normalizer") == _NFC and bool(_accepted_rules(folder))


def _was_large(files: KnownFiles) -> bool:
    """The files that it read decided. They may be gone, so the size of the text in the cache counts too."""
    corpus = (path for path in files.read if posixpath.basename(path) not in TOKENIZER_FILES)
    totals = itertools.accumulate(map(storage.size, filter(storage.exists, corpus)))
    if any(total >= _FAST_FROM_BYTES for total in totals):
        return True
    from marin_assets.data.token_cache import MANIFEST_FILE

    manifests = [storage.read_json(path) for path in files.written if posixpath.basename(path) == MANIFEST_FILE]
    shards = [shard for manifest in manifests for split in manifest["splits"].values() for shard in split]
    return sum(shard["bytes"] for shard in shards) >= _FAST_FROM_BYTES


def _on_fast_path(is_affected: Callable[[ModelFiles], bool]) -> Callable[[Recipe, KnownFiles], bool]:
    def can_affect(recipe: Recipe, files: KnownFiles) -> bool:
        # The cache's own copy of the tokenizer is there even if this machine never downloaded the original.
        both = KnownFiles([*files.written, *files.read])
        try:
            return in_any_folder("tokenizer.json", is_affected)(recipe, both) and _was_large(files)
        except ValueError:  # A damaged manifest is reported elsewhere.
            return False

    return can_affect


FAST_PATH_CORRECTIONS = (
    Correction(2, "an added token that NFC changes is now found in a large corpus", _on_fast_path(_has_missed_tokens)),
    Correction(
        2,
        "splitting rules that are not regular expressions now apply to a large corpus",
        _on_fast_path(_has_ignored_rules),
    ),
)
