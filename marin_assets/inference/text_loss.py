"""Loss and bits per byte on held-out text."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from marin_assets.data.held_out import HeldOutText
from marin_assets.inference.language_model import LanguageModel, OnProgress
from marin_assets.inference.packing import Scored
from marin_assets.inference.scoring import score


class TextLoss(NamedTuple):
    nats: float
    tokens: int
    bytes: int

    @property
    def loss(self) -> float:
        return self.nats / max(self.tokens, 1)

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / max(self.bytes, 1)


def total(losses: Iterable[TextLoss]) -> TextLoss:
    return TextLoss._make(map(sum, zip(*losses, strict=True)))


def measure(model: LanguageModel, text: HeldOutText, on_progress: OnProgress = lambda done, total: None) -> TextLoss:
    nats, tokens = 0.0, 0
    for documents in text.groups():
        size = sum(len(document) - 1 for document in documents)

        def report(done: int, pieces: int, before: int = tokens, size: int = size) -> None:
            on_progress(before + size * done // pieces, text.tokens)

        scores = score(model.weights, [Scored(each, 1) for each in documents], model.runtime, model.window, report)
        nats, tokens = nats - math.fsum(each.log_probability for each in scores), tokens + size
    return TextLoss(nats, tokens, text.bytes)
