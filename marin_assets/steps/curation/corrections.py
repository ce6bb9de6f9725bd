"""What earlier releases curated wrongly, and which artifacts that can concern."""

from typing import Any

from marin_assets.artifacts.graph.recipe import Correction, KnownFiles
from marin_assets.data.curation.cleaning import has_unusual_address
from marin_assets.steps.sources.corrections import may_hold_text


def _splits_other_words(recipe: Any, files: KnownFiles) -> bool:
    if getattr(recipe, "method", None) == "exact":
        return False
    from marin_assets.data.curation.words import depends_on_marks

    return may_hold_text(recipe, files, depends_on_marks)


def _had_english_stop_words(recipe: Any, files: KnownFiles) -> bool:
    settings = recipe.rules.get("gopher_quality")
    uses_defaults = settings is not None and settings.get("stop_words") is None and settings.get("min_stop_words", 2)
    return bool(uses_defaults) and recipe.language.partition("_")[0] not in ("en", "eng")


WORDS = Correction(2, "a vowel sign or other mark is part of its word", _splits_other_words)
STOP_WORDS = Correction(2, "Gopher's rules use the stop words of the language", _had_english_stop_words)
ADDRESSES = Correction(
    2,
    "an e-mail address ends in a real top-level domain",
    lambda recipe, files: recipe.emails and may_hold_text(recipe, files, has_unusual_address),
)
