"""The stop words of a language that datatrove knows, from spaCy."""

import csv
import importlib
import importlib.util
import os

from datatrove.utils._import_utils import ASSETS_PATH


def _spacy_codes(language: str) -> list[str]:
    """For `de`, `deu` or `deu_Latn`. A proxy is another language, whose way of splitting words datatrove borrows."""
    code, _, script = language.partition("_")
    with open(os.path.join(ASSETS_PATH, "tokenizer_assignment.csv"), encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if code in (row["code_1"], row["code_3"])]
    rows = [row for row in rows if row["default_script"] == "TRUE" and script in ("", row["script"])]
    own = [row["tok_code"] for row in rows if row["proxy"] == "FALSE"]
    return [code, *(row["code_1"] for row in rows), *own] if rows else []


def stop_words_of(language: str) -> list[str]:
    """None are known for some languages."""
    for code in filter(str.isalpha, _spacy_codes(language)):
        if importlib.util.find_spec(f"spacy.lang.{code}"):
            return sorted(getattr(importlib.import_module(f"spacy.lang.{code}"), "STOP_WORDS", ()))
    return []
