"""Steps that choose among documents: a held-out split, and the best by a score."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.fields import (
    check_integers,
    check_numbers,
    check_texts,
    reject,
    suggests_keywords,
)
from marin_assets.steps.curation.recipe import Compare, Curate, curation_handle
from marin_assets.steps.sources import corpus

if TYPE_CHECKING:
    from marin_assets.data.curation.documents import Judge
    from marin_assets.data.curation.notes import Note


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

    def judge(self, job: Job) -> "Judge":
        from marin_assets.data.curation.documents import Verdict, one_by_one
        from marin_assets.data.curation.ranking import SPLIT, lot

        return one_by_one(
            lambda each: Verdict(each, "validation" if lot(each.text, self.seed, SPLIT) < self.validation else "train")
        )


@dataclass(frozen=True, kw_only=True)
class KeepTop(Compare):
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

    def note(self) -> "Note":
        from marin_assets.data.curation.ranking import note_scores

        return lambda documents: note_scores(documents, self.key)

    def judge(self, job: Job) -> "Judge":
        from marin_assets.data.curation.ranking import keep_best

        return keep_best(self.notes(job), self.share, self.key)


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
