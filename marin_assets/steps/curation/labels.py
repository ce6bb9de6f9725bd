"""`label_documents`: a language model scores a sample of documents against a rubric."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets import storage, visuals
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source
from marin_assets.errors import ConfigError, MarinError
from marin_assets.fields import check_integers, check_texts, operational, reject, suggests_keywords
from marin_assets.redaction import redact
from marin_assets.steps.curation.funnel import finish
from marin_assets.steps.curation.recipe import check_output_field, curation_handle
from marin_assets.steps.evaluation.recipe import UsesModel, model_fields
from marin_assets.steps.preview import excerpt, preview_skipped
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.corrections import FIELD_CORRECTIONS
from marin_assets.steps.sources.model import ModelName, identity_of
from marin_assets.steps.sources.model_corrections import DECLARED_TOKENS
from marin_assets.steps.sources.origins import write_files_read
from marin_assets.url_credentials import redact_url

if TYPE_CHECKING:
    from marin_assets.data.curation.rubric import Label, Labeller


@dataclass(frozen=True, kw_only=True)
class _Label(corpus.ReadsCorpus):
    kind = "documents"
    payload = corpus.WITHOUT_ORIGINS
    corrections = (*corpus.ReadsCorpus.corrections, *FIELD_CORRECTIONS)

    rubric: str
    count: int = 1000
    max_score: int = 5
    max_characters: int = 2000
    seed: int = 0
    key: str = "score"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_texts(self, "rubric")
        check_output_field(self)
        check_integers(self, "count", "max_score", "max_characters")
        check_integers(self, "seed", minimum=0)

    def describe(self) -> str:
        return f"A sample of {self.count:,} documents of {corpus.describe_parts(self.source)}, labelled by a model."

    def label(self, job: Job, texts: Sequence[str], labeller: "Labeller") -> list["Label"]:
        raise NotImplementedError

    def write_labels(self, job: Job, model: str) -> dict[str, Any]:
        from marin_assets.data.curation.labels import AnswerCache
        from marin_assets.data.curation.ranking import sample_documents
        from marin_assets.data.curation.rubric import Labeller, write_labelled
        from marin_assets.data.curation.shards import read_good_documents

        files = corpus.resolve_files(self.source, job, self)
        if not (sample := sample_documents(read_good_documents(files, self, job.output), self.count, self.seed)):
            raise MarinError(f"there is no text in {corpus.describe_parts(self.source)}")
        cache = AnswerCache(storage.join(job.cache, "labels"))
        labeller = Labeller(self.rubric, self.max_score, cache, job.reporter("labels"))
        labels = self.label(job, [document.text[: self.max_characters] for document in sample], labeller)
        scores = [label["score"] for label in labels if "score" in label]
        if 2 * len(scores) < len(sample):
            first = excerpt(next(label["answer"] for label in labels if "score" not in label))
            raise MarinError(f"only {len(scores):,} of {len(sample):,} answers hold a score. One without: {first!r}")
        summary = finish(job, [write_labelled(job.output, sample, labels, self.key, model)], self.source, ["data"])
        write_files_read(files, job)
        histogram = visuals.table(["score", "documents"], sorted(Counter(map(round, scores)).items()))
        return {"model_labelled_by": model, "scores": histogram, **preview_skipped(job.output), **summary}


@dataclass(frozen=True, kw_only=True)
class LabelByEndpoint(_Label):
    needs_internet = True

    endpoint: str
    model: str
    request: dict[str, Any] | None = None
    concurrency: int = operational(8)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_texts(self, "endpoint", "model")
        check_integers(self, "concurrency")
        if not re.match(r"https?://[^/\s@?]+(/[^\s?]*)?$", self.endpoint):
            expected = "a URL such as 'http://localhost:8000/v1'. A key goes in OPENAI_API_KEY"
            reject("endpoint", redact_url(self.endpoint), expected)
        if not isinstance(self.request, dict | None):
            reject("request", self.request, "a dict of fields for each request")

    def label(self, job: Job, texts: Sequence[str], labeller: "Labeller") -> list["Label"]:
        from marin_assets.data.curation.labels import Endpoint

        settings = {"model": self.model, **(self.request or {})}
        labels = labeller.ask_endpoint(texts, Endpoint(self.endpoint, self.concurrency), settings)
        # A refusal may quote the key.
        return [
            each | {"answer": redact(each["answer"])} if each.get("reason") == "refused" else each for each in labels
        ]

    def build(self, job: Job) -> dict[str, Any]:
        return self.write_labels(job, self.model)


@dataclass(frozen=True, kw_only=True)
class LabelByModel(_Label, UsesModel):
    corrections = (*_Label.corrections, *UsesModel.corrections, DECLARED_TOKENS)
    is_distributed = False

    def __post_init__(self) -> None:
        _Label.__post_init__(self)
        UsesModel.__post_init__(self)
        if self.max_score > 9:
            reject("max_score", self.max_score, "at most 9 for a local model, which answers with one digit")

    def sources(self) -> list[Source]:
        return [*_Label.sources(self), *UsesModel.sources(self)]

    def label(self, job: Job, texts: Sequence[str], labeller: "Labeller") -> list["Label"]:
        tokenizer, window = self.files(job).tokenizer(), self.scoring_window(job)
        identity = [identity_of(self.model, job), job.config.get("architecture"), self.precision]
        identity += ["own head"] * self.files(job).stores_other_head()  # Release 0.1 cached labels made without it.
        return labeller.ask_local_model(texts, tokenizer, window, identity, lambda: self.load(job, window))

    def use(self, job: Job) -> dict[str, Any]:
        return self.write_labels(job, str(self.model))


@suggests_keywords
def label_documents(
    name: str,
    source: corpus.Sources,
    rubric: str,
    model: ModelName,
    version: str,
    *,
    count: int = 1000,
    max_score: int = 5,
    max_characters: int = 2000,
    seed: int = 0,
    key: str = "score",
    endpoint: str | None = None,
    request: Mapping[str, Any] | None = None,
    concurrency: int = 8,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Have a language model score a sample of documents against a rubric.

    Every answer is kept in the store, so no label is computed or paid for twice there.

    Args:
        name: The artifact's name in the store, such as `"shop/labels"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        rubric: The instructions for the model. The document and the request for a score are added after them.
        model: A checkpoint's handle, a Hub id or a folder. With `endpoint`, the name of a model that it serves.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        count: How many documents to sample. A larger sample contains the smaller one.
        max_score: The top of the scale, which starts at 0. At most 9 without an endpoint.
        max_characters: How much of the start of each document the model sees.
        seed: Another seed gives another sample.
        key: The field that gets the score.
        endpoint: An OpenAI-compatible URL, such as `"http://localhost:8000/v1"`. Its key is read from `OPENAI_API_KEY`.
            Without one, the model runs in the step's worker and the score is its expected digit.
        request: More fields for each request to the endpoint. The temperature is 0 unless it is set here, and None
            leaves a field out.
        concurrency: How many requests the endpoint gets at once.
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
        A handle to the model-labelled sample, for `train_classifier`. Documents that got no score are in `removed/`.

    Example:
        rubric = "Rate from 0 to 5 how much a schoolchild would learn from this text."
        labels = label_documents(
            "shop/labels", "pool.jsonl", rubric, "my-model", "dev", count=200, endpoint="http://localhost:8000/v1"
        )
    """
    fields = {"rubric": rubric, "count": count, "max_score": max_score, "max_characters": max_characters, "seed": seed}
    fields["key"] = key
    if endpoint is None and request is not None:
        raise ConfigError("request applies to an endpoint, and there is none")
    if endpoint is None:
        return curation_handle(LabelByModel, name, source, version, resources, reading, **fields, **model_fields(model))
    fields |= {"endpoint": endpoint, "model": model, "concurrency": concurrency}
    fields["request"] = codec.snapshot(request, "request") or None
    return curation_handle(LabelByEndpoint, name, source, version, resources, reading, **fields)
