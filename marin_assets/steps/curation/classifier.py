"""Learning a score from a labelled sample, and giving it to every document."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets import storage
from marin_assets.artifacts.graph.checks import Check, CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import RESULTS_FILE, Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.fields import (
    check_numbers,
    check_texts,
    suggests_keywords,
)
from marin_assets.steps.curation.recipe import Curate, check_own_field, curation_handle
from marin_assets.steps.preview import preview_skipped
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.model import check_kind

if TYPE_CHECKING:
    from marin_assets.data.curation.documents import Batch, Judge

LEARNED = Check("beats_a_constant", "On held-out documents it errs less than one score for all would.", blocking=False)


@dataclass(frozen=True, kw_only=True)
class TrainClassifier(corpus.ReadsCorpus):
    kind = "classifier"

    key: str = "score"
    held_out: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_texts(self, "key")
        check_numbers(self, "held_out", below=0.6)

    @property
    def extras(self) -> tuple[str, ...]:
        return ("curation",)

    def describe(self) -> str:
        return f"A classifier that predicts the {self.key} of {corpus.describe_parts(self.source)}."

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.curation.classifier import train
        from marin_assets.data.curation.documents import read_good_documents
        from marin_assets.data.curation.ranking import number_in

        files = corpus.resolve_files(self.source, job, self)
        labelled = [(each.text, number_in(each, self.key)) for each in read_good_documents(files, self, job.output)]
        model, results = train([text for text, _ in labelled], [score for _, score in labelled], self.held_out)
        model.save(job.output)
        storage.write_json(storage.join(job.output, RESULTS_FILE), results)
        print(_verdict(results))
        return {**results, **preview_skipped(job.output)}

    def checks(self) -> tuple[Check, ...]:
        return (LEARNED,)

    def run_checks(self, job: Job) -> CheckResults:
        results = storage.read_json(storage.join(job.output, RESULTS_FILE))
        has_learned = results["mean_absolute_error"] < results["mean_absolute_error_of_a_constant"]
        return LEARNED.result(has_learned, _verdict(results))


def _verdict(results: dict[str, Any]) -> str:
    return (
        "on {held_out_documents:,} held-out documents its mean error is {mean_absolute_error:.3f}, against "
        "{mean_absolute_error_of_a_constant:.3f} for a constant, and its rank correlation is {rank_correlation:.2f}"
    ).format_map(results)


@dataclass(frozen=True, kw_only=True)
class ScoreDocuments(Curate):
    classifier: Pointer
    key: str = "score"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kind("classifier", self.classifier, "classifier", "a handle from `train_classifier`")
        check_own_field(self)

    @property
    def extras(self) -> tuple[str, ...]:
        return ("curation",)

    def action(self) -> str:
        return f"scored by {self.classifier}"

    def judge(self, job: Job) -> "Judge":
        from marin_assets.data.curation.classifier import Classifier
        from marin_assets.data.curation.documents import Verdict

        model = Classifier.load(job.path(self.classifier))

        def judge(batch: "Batch") -> list[Verdict]:
            scores = model.predict([document.text for document in batch.documents]).round(4).tolist()
            return [Verdict(each.with_fields(**{self.key: n})) for each, n in zip(batch.documents, scores, strict=True)]

        return judge


@suggests_keywords
def train_classifier(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    key: str = "score",
    held_out: float = 0.2,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """A small model that predicts the number in the field `key`. `results.json` has its figures on a held-out share."""
    return curation_handle(TrainClassifier, name, source, version, resources, reading, key=key, held_out=held_out)


@suggests_keywords
def score_documents(
    name: str,
    source: corpus.Sources,
    classifier: Pointer,
    version: str,
    *,
    key: str = "score",
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Add the classifier's prediction to each document, as the field `key`."""
    return curation_handle(ScoreDocuments, name, source, version, resources, reading, classifier=classifier, key=key)
