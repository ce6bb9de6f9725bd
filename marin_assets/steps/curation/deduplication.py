"""Steps that remove duplicates, and documents that overlap with evaluation items."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source
from marin_assets.data.curation.documents import Processor
from marin_assets.errors import ConfigError, MarinError
from marin_assets.fields import (
    check_choice,
    check_integers,
    check_numbers,
    check_text_list,
    check_texts,
    normalize,
    reject,
    suggests_keywords,
)
from marin_assets.steps.curation.recipe import Curate, TwoPassCurate, curation_handle
from marin_assets.steps.sources import corpus

if TYPE_CHECKING:
    from marin_assets.data.curation.passes import Pass
    from marin_assets.data.curation.signatures import Signer


@dataclass(frozen=True, kw_only=True)
class Deduplicate(TwoPassCurate):
    method: str = "minhash"
    threshold: float = 0.8
    ngram: int = 5
    against: tuple[corpus.Part, ...] = ()
    against_key: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize(self, "against", tuple(self.against))
        check_choice(self, "method", ("minhash", "exact"))
        check_texts(self, "against_key", optional=True)
        check_numbers(self, "threshold")
        check_integers(self, "ngram", maximum=100)
        if not 0.3 <= self.threshold <= 1:
            reject("threshold", self.threshold, "a similarity from 0.3 to 1")
        if self.method == "exact" and (self.threshold, self.ngram) != (Deduplicate.threshold, Deduplicate.ngram):
            raise ConfigError("threshold and ngram apply to method='minhash', not to 'exact'")

    @property
    def extras(self) -> tuple[str, ...]:
        return ("curation",) if self.method == "minhash" else ()

    def action(self) -> str:
        kind = "exact" if self.method == "exact" else "near"
        return f"without {kind} duplicates of {corpus.describe_parts(self.against) or 'each other'}"

    def sources(self) -> list[Source]:
        return [*super().sources(), *corpus.file_sources(self.against, self)]

    def _method(self) -> Any:
        from marin_assets.data.curation.duplicates import ExactHash, MinHash

        return ExactHash() if self.method == "exact" else MinHash(self.threshold, self.ngram)

    def signer(self) -> "Signer":
        return self._method().sign

    def signature_passes(self, job: Job) -> list["Pass"]:
        reading = dataclasses.replace(self, sample_count=None, text_key=self.against_key or self.text_key)
        others = [self.pass_over(job, "others", self.against, reading)] if self.against else []
        return [*others, *super().signature_passes(job)]

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        from marin_assets.data.curation.duplicates import remove_duplicates

        if not (signatures := self.signatures(job)).last_start and self.against:
            raise MarinError(f"there is no document in {corpus.describe_parts(self.against)} to compare with")
        return remove_duplicates(signatures, self._method())


@dataclass(frozen=True, kw_only=True)
class Decontaminate(Curate):
    against: tuple[corpus.Part, ...]
    ngram: int = 13
    against_keys: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize(self, "against", tuple(self.against))
        check_integers(self, "ngram", maximum=100)
        check_text_list(self, "against_keys")

    def action(self) -> str:
        return f"without those that share {self.ngram} words in a row with {corpus.describe_parts(self.against)}"

    def sources(self) -> list[Source]:
        return [*super().sources(), *corpus.file_sources(self.against)]

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        from marin_assets.data.curation.contamination import EvaluationIndex

        index = EvaluationIndex(corpus.resolve_files(self.against, job), self.against_keys, self.ngram)
        if index.too_short:
            print(f"{index.too_short:,} of {index.items:,} evaluation items are too short to be looked for")
        return index.process


@suggests_keywords
def deduplicate(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    method: str = "minhash",
    threshold: float = 0.8,
    ngram: int = 5,
    against: corpus.Sources | None = None,
    against_key: str | None = None,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Remove each document that is a copy of an earlier one or, with `against`, of one in that corpus.

    `method="exact"` compares whole texts. `"minhash"` finds documents that share `threshold` of their runs of `ngram`
    words, and many that share a little less. `against` is read like `source`, with `against_key` for its `text_key`.
    """
    given = () if against is None else corpus.as_parts(against, "against")
    others = corpus.with_downloads(given, f"{corpus.raw_name_of(name)}-against", version)
    fields = {"method": method, "threshold": threshold, "ngram": ngram, "against": others, "against_key": against_key}
    return curation_handle(Deduplicate, name, source, version, resources, reading, **fields)


@suggests_keywords
def decontaminate(
    name: str,
    source: corpus.Sources,
    against: corpus.Sources,
    version: str,
    *,
    ngram: int = 13,
    against_keys: str | Sequence[str] | None = None,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Remove each document that shares `ngram` words in a row with an evaluation item, or holds a shorter one whole.

    Every text in a record of `against` counts, or only those under `against_keys`.
    """
    raw_name = f"{corpus.raw_name_of(name)}-against"
    items = corpus.with_downloads(corpus.as_parts(against, "against"), raw_name, version, use="evaluation")
    fields = {"against": items, "ngram": ngram, "against_keys": against_keys}
    return curation_handle(Decontaminate, name, source, version, resources, reading, **fields)
