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
from marin_assets.steps.curation.recipe import Curate, TwoPassCurate, curation_handle
from marin_assets.steps.sources import corpus

if TYPE_CHECKING:
    from marin_assets.data.curation.signatures import Signer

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

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        from marin_assets.data.curation.ranking import keep_best

        return keep_best(self.signatures(job), self.share, self.key)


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
    """The folders `train` and `validation`. A document's side depends on its text and the seed, and on nothing else."""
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
    """Keep the `share` of the documents whose field `key` is highest."""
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
    """Add the fields `language` and `language_score`, and keep the documents in `languages`, or with None all.

    `model` is a fastText file, such as `lid.176.bin`, to use in the place of the built-in py3langid.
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
    """Apply the rules `gopher`, `c4` and `fineweb`. By default all apply, as FineWeb itself used them.

    A dict gives the settings of datatrove's filters, as in `{"gopher_quality": {"min_doc_words": 20}}`.
    """
    named = _named_rules(_FINEWEB_PIPELINE if rules is None else rules)
    return curation_handle(FilterQuality, name, source, version, resources, reading, rules=named, language=language)
