"""The Gopher, C4 and FineWeb rules, as datatrove applies them."""

import re
from collections.abc import Mapping
from typing import Any

from datatrove.data import Document as TroveDocument
from datatrove.pipeline import filters
from datatrove.utils.text import split_into_words

from marin_assets.data.curation.documents import Decision, Document, removed
from marin_assets.data.curation.stop_words import stop_words_of
from marin_assets.errors import MarinError
from marin_assets.fields import check_keywords, keywords_of

MAX_CHARACTERS = 2_000_000
"""Splitting words takes about 100 bytes for each character, and time quadratic in the length of a run of symbols."""

_SYMBOL_RUN = re.compile(r"(?<![^\w\s])[^\w\s]{1000}")
_FILTERS = {
    "gopher_repetition": filters.GopherRepetitionFilter,
    "gopher_quality": filters.GopherQualityFilter,
    "c4": filters.C4QualityFilter,
    "fineweb": filters.FineWebQualityFilter,
}


def _with_stop_words(settings: Mapping[str, Any], language: str) -> Mapping[str, Any]:
    """datatrove's default is Gopher's own list, which is English."""
    if language.partition("_")[0] in ("en", "eng") or settings.get("stop_words") is not None:
        return settings
    if words := stop_words_of(language):
        return {**settings, "stop_words": words}
    print(f"spaCy has no stop words for {language!r}, so none are required. Give gopher_quality's stop_words yourself.")
    return {**settings, "min_stop_words": None}


class QualityRules:
    def __init__(self, rules: Mapping[str, Mapping[str, Any]], language: str) -> None:
        try:
            split_into_words("Loaded once, before any process is forked.", language)
        except (ValueError, ImportError) as error:
            raise MarinError(f"cannot split words of the language {language!r}: {error}") from None
        self._filters = {}
        for name in filter(rules.__contains__, _FILTERS):
            check_keywords(f"rules[{name!r}]", rules[name], keywords_of(_FILTERS[name]))
            settings = _with_stop_words(rules[name], language) if name == "gopher_quality" else rules[name]
            try:
                self._filters[name] = _FILTERS[name](**settings, language=language)
            except TypeError as error:
                raise MarinError(f"rules[{name!r}]: {error}") from None

    def process(self, document: Document) -> Decision:
        if not document.text.strip():
            return removed(document, "empty")
        if len(document.text) > MAX_CHARACTERS or _SYMBOL_RUN.search(document.text):
            return removed(document, "too_long" if len(document.text) > MAX_CHARACTERS else "run_of_symbols")
        copy = TroveDocument(document.text, document.id)
        for name, rule in self._filters.items():
            if (answer := rule.filter(copy)) is not True:
                return removed(document, f"{name}: {answer[1].removeprefix('gopher_')}")
        return Decision(document._replace(text=copy.text))
