"""Validation loss and bits per byte."""

import math
from collections.abc import Iterator

from marin_assets import storage
from marin_assets.artifacts.recipe import Job
from marin_assets.artifacts.reference import as_path
from marin_assets.data.batches import ValidationSet
from marin_assets.data.token_cache import TokenStream, read_manifest
from marin_assets.lm.custom import Model
from marin_assets.lm.scoring import total_loss
from marin_assets.lm.sharding import Runtime
from marin_assets.lm.step import Batch
from marin_assets.steps.train import TrainLm


class Validation:
    def __init__(self, recipe: TrainLm, job: Job, runtime: Runtime) -> None:
        self._runtime = runtime
        self._shape = (recipe.rows_per_pass(runtime.platform, runtime.shards("batch")), recipe.seq_len)
        self._sets: dict[str, ValidationSet] = {}
        for cache in recipe.caches if recipe.validation is None else recipe.validation:
            has_split = "validation" in read_manifest(job.path(cache))["splits"]
            if has_split or recipe.validation is not None:
                stream = TokenStream(job.path(cache), "validation" if has_split else "train")
                label = storage.join(as_path(cache).artifact.name, as_path(cache).relative)
                self._sets[label] = ValidationSet(stream, recipe.batch_size, recipe.seq_len, recipe.max_eval_batches)

    def _batches(self, text: ValidationSet) -> Iterator[Batch]:
        for start in range(0, text.count_windows(), self._shape[0]):

            def read(rows: list[int], start: int = start) -> Batch:
                return Batch(**text.read([start + row for row in rows]))

            yield self._runtime.place_rows(self._shape, read)

    def figures(self, model: Model) -> dict[str, float]:
        """Over all sets together and, if there are several, for each."""
        totals = {
            label: (*total_loss(model, self._batches(text), self._runtime), text.bytes)
            for label, text in self._sets.items()
        }
        result = _figures("", *map(sum, zip(*totals.values(), strict=True))) if totals else {}
        for label, total in totals.items() if len(totals) > 1 else ():
            result |= _figures(f"/{label}", *total)
        return result


def _figures(suffix: str, nats: float, tokens: float, text_bytes: float) -> dict[str, float]:
    return {
        f"validation_loss{suffix}": nats / max(tokens, 1),
        f"bits_per_byte{suffix}": nats / math.log(2) / text_bytes,
    }
