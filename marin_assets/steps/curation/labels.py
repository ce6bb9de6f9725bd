"""`label_documents`: a language model scores a sample of documents against a rubric."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets import storage, visuals
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source
from marin_assets.artifacts.redaction import redact, redact_url
from marin_assets.errors import ConfigError, MarinError
from marin_assets.fields import (
    check_integers,
    check_texts,
    operational,
    reject,
    suggests_keywords,
)
from marin_assets.steps.curation.recipe import check_own_field, curation_handle
from marin_assets.steps.evaluation.recipe import UsesModel, model_fields
from marin_assets.steps.preview import excerpt, preview_skipped
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.model import ModelName, identity_of

if TYPE_CHECKING:
    from marin_assets.data.curation.labels import AnswerCache
    from marin_assets.data.tokenizer import Tokenizer

_LOCAL_GROUP = 16


@dataclass(frozen=True, kw_only=True)
class _Label(corpus.ReadsCorpus):
    kind = "documents"

    rubric: str
    count: int = 1000
    max_score: int = 5
    max_characters: int = 2000
    seed: int = 0
    key: str = "score"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_texts(self, "rubric")
        check_own_field(self)
        check_integers(self, "count", "max_score", "max_characters")
        check_integers(self, "seed", minimum=0)

    def describe(self) -> str:
        return f"A sample of {self.count:,} documents of {corpus.describe_parts(self.source)}, labelled by a model."

    def question(self, text: str, request: str) -> str:
        return f"{self.rubric.strip()}\n\n<document>\n{text[: self.max_characters]}\n</document>\n\n{request}"

    def label(self, job: Job, texts: Sequence[str], cache: "AnswerCache") -> list[dict[str, Any]]:
        """For each text, fields to add: a `score` if it got one, and otherwise a `reason`."""
        raise NotImplementedError

    def write_labels(self, job: Job, labeller: str) -> dict[str, Any]:
        from marin_assets.data.curation.documents import Batch, Verdict, judged, read_good_documents, removed
        from marin_assets.data.curation.labels import AnswerCache
        from marin_assets.data.curation.passes import write_table
        from marin_assets.data.curation.ranking import draw_sample
        from marin_assets.steps.curation.funnel import finish

        files = corpus.resolve_files(self.source, job, self)
        if not (sample := draw_sample(read_good_documents(files, self, job.output), self.count, self.seed)):
            raise MarinError(f"there is no text in {corpus.describe_parts(self.source)}")
        labels = self.label(job, [each.text for each in sample], AnswerCache(storage.join(job.cache, "labels")))
        scores = [label["score"] for label in labels if "score" in label]
        if 2 * len(scores) < len(sample):
            first = excerpt(next(label["answer"] for label in labels if "score" not in label))
            raise MarinError(f"only {len(scores):,} of {len(sample):,} answers hold a score. One without: {first!r}")
        verdicts, fields = [], {"score": self.key, "answer": "label_answer"}
        for document, label in zip(sample, labels, strict=True):
            reason = label.pop("reason", None)
            labelled = document.with_fields(**{fields[name]: label[name] for name in label}, labelled_by=labeller)
            verdicts.append(removed(labelled, reason) if reason else Verdict(labelled))
        tables, counts = judged(Batch(0, 0, sample, []), verdicts)
        counts.update(records=len(sample), documents=len(sample))
        names = {f"{folder}/00000-00000.parquet": table for folder, table in tables.items()}
        shard = {"files": {n: write_table(storage.join(job.output, n), t) for n, t in names.items()}, "counts": counts}
        spread = visuals.table(["score", "documents"], sorted(Counter(map(round, scores)).items()))
        summary = finish(job, [shard], self.source, ["data"])
        return {"model_labelled_by": labeller, "scores": spread, **preview_skipped(job.output), **summary}


@dataclass(frozen=True, kw_only=True)
class LabelByEndpoint(_Label):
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

    def label(self, job: Job, texts: Sequence[str], cache: "AnswerCache") -> list[dict[str, Any]]:
        from marin_assets.data.curation.labels import Endpoint, parse_score

        endpoint = Endpoint(self.endpoint, self.concurrency)
        request = f'End your answer with a line "Score: N", where N is a whole number from 0 to {self.max_score}.'
        settings = {"model": self.model, "temperature": 0, **(self.request or {})}
        settings = {key: value for key, value in settings.items() if value is not None}
        questions = [self.question(text, request) for text in texts]
        bodies = {each: {**settings, "messages": [{"role": "user", "content": each}]} for each in questions}
        known = cache.get_all([[endpoint.url, body] for body in bodies.values()])
        answers = {question: answer for question, answer in zip(bodies, known, strict=True) if answer}
        missing = [question for question in bodies if question not in answers]
        print(f"asking for {len(missing):,} labels; {len(answers):,} are known already")

        def keep(number: int, answer: dict[str, Any]) -> None:
            if "answer" in answer:
                cache.put([endpoint.url, bodies[missing[number]]], answer)
            answers[missing[number]] = answer
            job.report(Progress(len(answers), len(bodies), "labels"))

        def fields(answer: dict[str, Any]) -> dict[str, Any]:
            if "refused" in answer:
                return {"answer": redact(answer["refused"]), "reason": "refused"}
            score = parse_score(answer["answer"], self.max_score)
            return {**answer, "reason": "no_score"} if score is None else {**answer, "score": score}

        endpoint.ask_all([bodies[question] for question in missing], keep)
        return [fields(answers[question]) for question in questions]

    def build(self, job: Job) -> dict[str, Any]:
        return self.write_labels(job, self.model)


@dataclass(frozen=True, kw_only=True)
class LabelByModel(_Label, UsesModel):
    """The score is the mean of the possible ones, by how likely the model finds each, so there always is one."""

    is_distributed = False

    def __post_init__(self) -> None:
        _Label.__post_init__(self)
        UsesModel.__post_init__(self)
        if self.max_score > 9:
            reject("max_score", self.max_score, "at most 9 for a local model, which answers with one digit")

    def sources(self) -> list[Source]:
        return [*_Label.sources(self), *UsesModel.sources(self)]

    def _prompt(self, text: str, tokenizer: "Tokenizer", window: int) -> list[int]:
        from marin_assets.data.chat import encode_chat

        request, text = f"Answer with one digit from 0 to {self.max_score}.", text[: self.max_characters]
        while text:
            question = self.question(text, request)
            if "chat_template" in tokenizer.settings:
                ids = encode_chat(tokenizer, [{"role": "user", "content": question}]) + tokenizer.encode("Score:")
            else:
                ids = tokenizer.encode_prompt(f"{question}\nScore:")
            if len(ids) + 2 <= window:
                return ids
            text = text[: len(text) * 3 // 4]
        raise MarinError(f"the rubric leaves no room for a document in the {window:,} tokens that the model sees")

    def label(self, job: Job, texts: Sequence[str], cache: "AnswerCache") -> list[dict[str, Any]]:
        tokenizer, window = self.files(job).tokenizer(), self.scoring_window(job)
        prompts = [self._prompt(text, tokenizer, window) for text in texts]
        start = len(tokenizer.encode("Score:"))
        digits = [tokenizer.encode(f"Score: {digit}")[start:] for digit in range(self.max_score + 1)]
        asked = [identity_of(self.model, job), job.config.get("architecture"), self.precision, digits]
        answers = cache.get_all([[*asked, prompt] for prompt in prompts])
        missing = [number for number, answer in enumerate(answers) if answer is None]
        print(f"computing {len(missing):,} labels; {len(answers) - len(missing):,} are known already")
        model = self.load(job, window) if missing else None
        for first in range(0, len(missing), _LOCAL_GROUP):
            assert model is not None
            group = missing[first : first + _LOCAL_GROUP]
            for number, chances in zip(group, model.choose([prompts[n] for n in group], digits), strict=True):
                answers[number] = answer = {"score": round(sum(n * chance for n, chance in enumerate(chances)), 2)}
                cache.put([*asked, prompts[number]], answer)
            job.report(Progress(first + len(group), len(missing), "labels"))
        return [answer or {} for answer in answers]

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
    """A sample of `count` documents, each with a model-labelled score from 0 to `max_score` in `key`.

    `model` is a checkpoint's handle, a Hub id or a folder or, with `endpoint`, the name of a model behind that
    OpenAI-compatible URL. `request` adds fields to each call. No label is computed or paid for twice in one store.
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
