"""Learning a score from a labelled sample, and giving it to every document."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from marin_assets import storage
from marin_assets.artifacts.graph.checks import Check, CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import RESULTS_FILE, Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.data.curation.documents import Processor
from marin_assets.fields import check_numbers, check_texts, suggests_keywords
from marin_assets.steps.curation.corrections import WORDS
from marin_assets.steps.curation.recipe import Curate, check_output_field, curation_handle
from marin_assets.steps.preview import preview_skipped
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.model import check_kind

LEARNED = Check("beats_a_constant", "On held-out documents it errs less than one score for all would.", blocking=False)


@dataclass(frozen=True, kw_only=True)
class TrainClassifier(corpus.ReadsCorpus):
    extras = ("curation",)
    kind = "classifier"
    corrections = (*corpus.ReadsCorpus.corrections, WORDS)

    key: str = "score"
    held_out: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_texts(self, "key")
        check_numbers(self, "held_out", below=0.6)

    def describe(self) -> str:
        return f"A classifier that predicts the {self.key} of {corpus.describe_parts(self.source)}."

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.curation.classifier import train_on
        from marin_assets.data.curation.shards import read_good_documents

        files = corpus.resolve_files(self.source, job, self)
        model, results = train_on(read_good_documents(files, self, job.output), self.key, self.held_out)
        model.save(job.output)
        storage.write_json(storage.join(job.output, RESULTS_FILE), results)
        print(_describe_results(results))
        return {**results, **preview_skipped(job.output)}

    def checks(self) -> tuple[Check, ...]:
        return (LEARNED,)

    def run_checks(self, job: Job) -> CheckResults:
        results = storage.read_json(storage.join(job.output, RESULTS_FILE))
        has_learned = results["mean_absolute_error"] < results["mean_absolute_error_of_a_constant"]
        return LEARNED.result(has_learned, _describe_results(results))


def _describe_results(results: dict[str, Any]) -> str:
    return (
        "on {held_out_documents:,} held-out documents its mean error is {mean_absolute_error:.3f}, against "
        "{mean_absolute_error_of_a_constant:.3f} for a constant, and its rank correlation is {rank_correlation:.2f}"
    ).format_map(results)


@dataclass(frozen=True, kw_only=True)
class ScoreDocuments(Curate):
    extras = ("curation",)

    classifier: Pointer
    key: str = "score"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kind("classifier", self.classifier, "classifier", "a handle from `train_classifier`")
        check_output_field(self)

    def action(self) -> str:
        return f"scored by {self.classifier}"

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        from marin_assets.data.curation.classifier import Classifier

        return partial(Classifier.load(job.path(self.classifier)).add_scores, key=self.key)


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
    """Train a small model to predict a document's score from its text.

    It is a ridge regression on the TF-IDF of words and word pairs, and needs the `curation` extra.

    Args:
        name: The artifact's name in the store, such as `"shop/classifier"`.
        source: At least 20 documents with scores: a handle from `label_documents`, or a Hub dataset id, a file, folder,
            glob or URL, a handle, `handle / "glob"`, or a list of those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        key: The field with the score to learn.
        held_out: The fraction of the documents on which the model is tested, above 0 and below 0.6.
        resources: What to run on, by default the CPU.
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
        A handle for `score_documents`. Its `results.json` has the held-out error and rank correlation.

    Example:
        classifier = train_classifier("shop/classifier", "labelled.jsonl", "dev", key="stars")
    """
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
    """Add a classifier's predicted score to every document.

    It needs the `curation` extra.

    Args:
        name: The artifact's name in the store, such as `"shop/scored"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        classifier: A handle from `train_classifier`.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        key: The field that gets the score.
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
        A handle to the documents, as Parquet files in `data/`.

    Example:
        classifier = train_classifier("shop/classifier", "labelled.jsonl", "dev")
        scored = score_documents("shop/scored", "pool.jsonl", classifier, "dev")
        best = keep_top("shop/best", scored, "dev", share=0.1)
    """
    return curation_handle(ScoreDocuments, name, source, version, resources, reading, classifier=classifier, key=key)
