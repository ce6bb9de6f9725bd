"""Choosing documents by a number: their rank, a split, or a sample."""

import heapq
import math
from collections.abc import Iterable, Sequence

import numpy as np

from marin_assets.data.curation.documents import Decision, Document
from marin_assets.data.curation.words import text_hash
from marin_assets.data.readers.records import describe_fields, find_name
from marin_assets.errors import MarinError
from marin_assets.redaction import redacted_start


def hash_fraction(text: str, seed: int, purpose: int) -> float:
    """A number from 0 to 1 that depends on the text alone, so that copies share it and other documents do not move it.

    Each purpose has its own hash. Otherwise a sample would be just the documents that a split holds out.
    """
    return int.from_bytes(text_hash(text, seed * 4 + purpose)[:6], "little") / (1 << 48)


SPLIT, SAMPLE, TIE, HOLD_OUT = range(4)


def assign_split(document: Document, validation: float, seed: int) -> Decision:
    return Decision(document, "validation" if hash_fraction(document.text, seed, SPLIT) < validation else "train")


def number_in(document: Document, key: str) -> float:
    if (name := find_name(document.fields, key)) is None:
        fields = describe_fields(document.as_dict())
        raise MarinError(f"the document {document.id} has no field {key!r}. Its fields are {fields}.")
    try:
        if math.isfinite(number := float(document.fields[name])):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    shown = redacted_start(repr(document.fields[name]), 80)
    raise MarinError(f"the field {key!r} of the document {document.id} is {shown}, not a number")


def sort_keys(documents: Sequence[Document], key: str) -> dict[str, np.ndarray]:
    """The best sort first. Ties are broken by a hash of the text, so that they do not favour the first files."""
    return {"rank": np.array([(-number_in(each, key), hash_fraction(each.text, 0, TIE)) for each in documents], "<f8")}


def sample_documents(documents: Iterable[Document], count: int, seed: int) -> list[Document]:
    """Different texts, none of them blank. A larger sample holds the smaller one."""
    worst_first: list[tuple[float, Document]] = []
    drawn: set[float] = set()
    for document in documents:
        if (number := -hash_fraction(document.text, seed, SAMPLE)) not in drawn and document.text.strip():
            drawn.add(number)
            heapq.heappush(worst_first, (number, document))
            if len(worst_first) > count:
                drawn.remove(heapq.heappop(worst_first)[0])
    return [document for _, document in sorted(worst_first, reverse=True)]
