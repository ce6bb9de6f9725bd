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
from marin_assets.data.curation.documents import Document, Processor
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
from marin_assets.steps.curation.corrections import WORDS
from marin_assets.steps.curation.recipe import Curate, TwoPassCurate, curation_handle
from marin_assets.steps.sources import corpus

if TYPE_CHECKING:
    from marin_assets.data.curation.exchange import Worker
    from marin_assets.data.curation.passes import Pass
    from marin_assets.data.curation.signatures import Comparison, Signatures, Signer


@dataclass(frozen=True, kw_only=True)
class Deduplicate(TwoPassCurate):
    corrections = (*Curate.corrections, WORDS)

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

    def corpora(self, job: Job) -> list["Pass"]:
        from marin_assets.data.curation.shards import read_corpus

        if not self.against:
            return super().corpora(job)
        reading = dataclasses.replace(self, sample_count=None, text_key=self.against_key or self.text_key)
        others = self.pass_over(job, "others", self.against, reading, all_splits=True)
        if not any(isinstance(found, Document) for found in read_corpus(others.files, reading)):
            raise MarinError(f"there is no document in {corpus.describe_parts(self.against)} to compare with")
        return [others, *super().corpora(job)]

    def comparison(self, worker: "Worker", signatures: "Signatures") -> "Comparison":
        from marin_assets.data.curation.matching import Matching

        return Matching(worker, signatures, self._method())


@dataclass(frozen=True, kw_only=True)
class Decontaminate(Curate):
    corrections = (*Curate.corrections, WORDS)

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

        files = corpus.resolve_files(self.against, job, all_splits=True)
        index = EvaluationIndex(files, self.against_keys, self.ngram)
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
    """Remove documents that duplicate an earlier one or, with `against`, one of another corpus.

    Args:
        name: The artifact's name in the store, such as `"curated/distinct"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        method: `"minhash"` finds near duplicates, and needs the `curation` extra. `"exact"` compares whole texts.
        threshold: For MinHash: the Jaccard similarity of two documents' n-grams from which they are duplicates, from
            0.3 to 1. Many pairs that are a little below it are removed too.
        ngram: For MinHash: the number of words in an n-gram, at most 100.
        against: Another corpus, given and read like `source`. Only duplicates of its documents are then removed.
        against_key: The `text_key` of `against`, if it differs from that of `source`.
        resources: What to run on, by default the CPU. `ResourceConfig.with_cpu(replicas=4)` spreads the files over four
            workers.
        **reading: How the source is read.
            - `text_key="text"`: the field or column with the text. `"page.body"` reaches inside a record.
            - `sample_count`: read only the first N documents of each file.
            - `format`: "parquet", "arrow", "json", "csv", "tsv", "text", "html" or "warc". By default by extension.
            - `document`: "line", "paragraph" or "file", for text files. Or `separator`: the text between documents.
            - `encoding`: of files that are not UTF-8 and have no byte-order mark, such as "cp1252".
            - `delimiter`: of a CSV file, by default detected. With `quoted=False`, its quotes are only text.
            - `skip_bad_records=False`: skip and save records that cannot be read, instead of failing.
            - `subset`, `split`, `revision`: the config, the split and the commit, tag or branch of a Hub dataset.

    Returns:
        A handle to the kept documents, in `data/`. The others are in `removed/`, each with the id of its `match`.

    Example:
        distinct = deduplicate("curated/distinct", "pages.jsonl", "dev", threshold=0.9)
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
    """Remove documents that contain the text of an evaluation item.

    Args:
        name: The artifact's name in the store, such as `"curated/clean"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        against: The evaluation items, given like `source`. A Hub id stands for the held-out splits of all its subsets.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        ngram: How many words in a row a document must share with an item, at most 100. A shorter text must appear
            whole, and is ignored if it has fewer than 8 words.
        against_keys: The fields of an item to look for. By default all of its text.
        resources: What to run on, by default the CPU. `ResourceConfig.with_cpu(replicas=4)` spreads the files over four
            workers.
        **reading: How the source is read.
            - `text_key="text"`: the field or column with the text. `"page.body"` reaches inside a record.
            - `sample_count`: read only the first N documents of each file.
            - `format`: "parquet", "arrow", "json", "csv", "tsv", "text", "html" or "warc". By default by extension.
            - `document`: "line", "paragraph" or "file", for text files. Or `separator`: the text between documents.
            - `encoding`: of files that are not UTF-8 and have no byte-order mark, such as "cp1252".
            - `delimiter`: of a CSV file, by default detected. With `quoted=False`, its quotes are only text.
            - `skip_bad_records=False`: skip and save records that cannot be read, instead of failing.
            - `subset`, `split`, `revision`: the config, the split and the commit, tag or branch of a Hub dataset.

    Returns:
        A handle to the kept documents, in `data/`. The others are in `removed/`, each with the item as its `match`.

    Example:
        clean = decontaminate("curated/clean", "pages.jsonl", "quiz.jsonl", "dev", against_keys="question")
    """
    raw_name = f"{corpus.raw_name_of(name)}-against"
    items = corpus.with_downloads(corpus.as_parts(against, "against"), raw_name, version, use="evaluation")
    fields = {"against": items, "ngram": ngram, "against_keys": against_keys}
    return curation_handle(Decontaminate, name, source, version, resources, reading, **fields)
