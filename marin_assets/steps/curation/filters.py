"""Steps that choose among documents: by language, by rules of quality, by a score, or for a held-out split."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import FileSource, Source
from marin_assets.data.curation.documents import Processor, per_document
from marin_assets.fields import check_integers, check_numbers, check_text_list, check_texts, reject, suggests_keywords
from marin_assets.steps.curation.corrections import STOP_WORDS
from marin_assets.steps.curation.recipe import Curate, TwoPassCurate, curation_handle
from marin_assets.steps.sources import corpus

if TYPE_CHECKING:
    from marin_assets.data.curation.exchange import Worker
    from marin_assets.data.curation.signatures import Comparison, Signatures, Signer

RULES = ("gopher_repetition", "gopher_quality", "c4", "fineweb")
# FineWeb found that this one rule of C4 removes more good text than bad.
_FINEWEB_PIPELINE = {name: {"filter_no_terminal_punct": False} if name == "c4" else {} for name in RULES}


@dataclass(frozen=True, kw_only=True)
class SplitDocuments(Curate):
    has_splits = True

    validation: float = 0.01
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, "validation", below=1)
        check_integers(self, "seed", minimum=0)

    def action(self) -> str:
        return f"with {self.validation * 100:g}% of them held out"

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        from marin_assets.data.curation.ranking import assign_split

        return per_document(lambda document: assign_split(document, self.validation, self.seed))


@dataclass(frozen=True, kw_only=True)
class KeepTop(TwoPassCurate):
    share: float = 0.1
    key: str = "score"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, "share")
        check_texts(self, "key")
        if self.share > 1:
            reject("share", self.share, "at most 1")

    def action(self) -> str:
        return f"the {self.share * 100:g}% with the highest {self.key}"

    def signer(self) -> "Signer":
        from marin_assets.data.curation.ranking import sort_keys

        return lambda documents: sort_keys(documents, self.key)

    def comparison(self, worker: "Worker", signatures: "Signatures") -> "Comparison":
        from marin_assets.data.curation.selection import Selection

        return Selection(worker, signatures, self.share, self.key)


@dataclass(frozen=True, kw_only=True)
class FilterLanguage(Curate):
    extras = ("curation",)

    languages: tuple[str, ...] = ("en",)
    min_score: float = 0.65
    model: str | Pointer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text_list(self, "languages")
        check_numbers(self, "min_score", zero=True, below=1)
        if not isinstance(self.model, str | Pointer | None) or self.model == "":
            reject("model", self.model, "the path of a fastText model, or `handle / name`")

    def action(self) -> str:
        return f"filtered to the languages {', '.join(self.languages)}" if self.languages else "with their language"

    def sources(self) -> list[Source]:
        return [*super().sources(), *([FileSource(self.model, role="model")] if isinstance(self.model, str) else [])]

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        from marin_assets.data.curation.language import language_filter

        path = job.path(self.model) if isinstance(self.model, Pointer) else None
        path = job.source(self.sources()[-1]).location if isinstance(self.model, str) else path
        return per_document(language_filter(self.languages, self.min_score, path))


@dataclass(frozen=True, kw_only=True)
class FilterQuality(Curate):
    corrections = (*Curate.corrections, STOP_WORDS)
    extras = ("curation",)

    rules: dict[str, dict[str, Any]]
    language: str = "en"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_texts(self, "language")

    def action(self) -> str:
        return f"filtered by the rules {', '.join(filter(self.rules.__contains__, RULES))}"

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        from marin_assets.data.curation.quality import QualityRules

        return per_document(QualityRules(self.rules, self.language).process)


def _named_rules(rules: Any) -> dict[str, dict[str, Any]]:
    given = [rules] if isinstance(rules, str) else rules
    if isinstance(given, list | tuple) and all(isinstance(name, str) for name in given):
        given = {each: {} for name in given for each in (RULES[:2] if name == "gopher" else [name])}
    is_valid = isinstance(given, Mapping) and all(n in RULES and isinstance(v, Mapping) for n, v in given.items())
    if not is_valid or not given:
        reject("rules", rules, f"'gopher' or some of {', '.join(RULES)}, as a list or as a dict of their settings")
    return codec.snapshot(given, "rules")


@suggests_keywords
def split_documents(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    validation: float = 0.01,
    seed: int = 0,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Split documents into a training set and a validation set.

    A document's split depends only on its text and the seed, so exact duplicates stay together. Make it the last
    curation step.

    Args:
        name: The artifact's name in the store, such as `"curated/split"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        validation: The fraction to hold out, above 0 and below 1. It is each document's probability, so the count is
            not exact.
        seed: Another seed gives another split.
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
        A handle with the folders `train` and `validation`. `tokenized` takes both; `handle / "train"` is one.

    Example:
        splits = split_documents("curated/split", "pages.jsonl", "dev", validation=0.1)
        cache = tokenized("tokenized/pages", splits, "openai-community/gpt2", "dev")
    """
    return curation_handle(SplitDocuments, name, source, version, resources, reading, validation=validation, seed=seed)


@suggests_keywords
def keep_top(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    share: float = 0.1,
    key: str = "score",
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Keep the documents with the highest scores.

    Args:
        name: The artifact's name in the store, such as `"curated/best"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        share: The fraction to keep, above 0 and at most 1. The count is rounded up, and a hash of the text breaks ties.
        key: The field with the score, such as the one that `score_documents` adds. Every document must have it.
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
        A handle to the kept documents, in `data/`. The others are in `removed/`, each with its reason.

    Example:
        best = keep_top("curated/best", "scored.jsonl", "dev", share=0.25, key="stars")
    """
    return curation_handle(KeepTop, name, source, version, resources, reading, share=share, key=key)


@suggests_keywords
def filter_language(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    languages: str | Sequence[str] | None = "en",
    min_score: float = 0.65,
    model: str | os.PathLike[str] | Pointer | None = None,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Keep the documents in some languages, and add the fields `language` and `language_score`.

    It needs the `curation` extra.

    Args:
        name: The artifact's name in the store, such as `"curated/languages"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        languages: The code of a language to keep, such as `"en"`, or several. None keeps every document, whatever its
            score.
        min_score: The lowest probability of its language at which a document is kept, from 0 to below 1.
        model: A fastText model such as `lid.176.bin`, as a path or as `handle / "file"`. By default py3langid.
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
        A handle to the kept documents, in `data/`. The others are in `removed/`, each with its reason.

    Example:
        kept = filter_language("curated/languages", "pages.jsonl", "dev", languages=["en", "de"])
    """
    file = os.fspath(model) if isinstance(model, os.PathLike) else model
    fields = {"languages": languages, "min_score": min_score, "model": file}
    return curation_handle(FilterLanguage, name, source, version, resources, reading, **fields)


@suggests_keywords
def filter_quality(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    rules: str | Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
    language: str = "en",
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Keep the documents that pass the Gopher, C4 and FineWeb quality rules, as datatrove applies them.

    C4's rules also drop lines from a document. It needs the `curation` extra.

    Args:
        name: The artifact's name in the store, such as `"curated/quality"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        rules: Any of "gopher_repetition", "gopher_quality", "c4" and "fineweb", where "gopher" stands for the first
            two. Or a dict from those four names to the settings of datatrove's filters. By default all apply as FineWeb
            used them, so without C4's rule for terminal punctuation.
        language: The code of the language, which decides how text is split into words, and Gopher's stop words.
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
        A handle to the kept documents, in `data/`. The others are in `removed/`, each with its reason.

    Example:
        rules = {"gopher_quality": {"min_doc_words": 20}, "fineweb": {}}
        good = filter_quality("curated/quality", "pages.jsonl", "dev", rules=rules)
    """
    named = _named_rules(_FINEWEB_PIPELINE if rules is None else rules)
    return curation_handle(FilterQuality, name, source, version, resources, reading, rules=named, language=language)
