"""`transcribe`: what a model hears in held-out clips, and its word error rate."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import RESULTS_FILE, Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.data.reading import Reading
from marin_assets.data.speech.transcripts import SEPARATOR, word_errors, words_of
from marin_assets.errors import MarinError
from marin_assets.fields import check_integers, suggests_keywords
from marin_assets.inference.config import SamplingSettings
from marin_assets.steps.evaluation.recipe import UsesModel, model_fields
from marin_assets.steps.preview import excerpt
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.model import ModelName, check_kind

if TYPE_CHECKING:
    from marin_assets.data.tokenizer import Tokenizer

_GROUP_CLIPS, _EXAMPLES = 256, 5


@dataclass(frozen=True, kw_only=True)
class Transcribe(UsesModel):
    kind = "evaluation"

    clips: Pointer
    limit: int | None = None
    max_tokens: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kind("clips", self.clips, "documents", "a handle from `encode_audio`, or from a step after it")
        check_integers(self, "limit", optional=True)
        check_integers(self, "max_tokens")

    def describe(self) -> str:
        return f"The word error rate of {self.model} on {self.clips}."

    def _read(self, job: Job, tokenizer: "Tokenizer", window: int) -> Iterator[tuple[dict[str, Any], list[int]]]:
        from marin_assets.data.curation.documents import Document, read_corpus

        for clip in itertools.islice(read_corpus(corpus.resolve_files([self.clips], job), Reading()), self.limit):
            assert isinstance(clip, Document)
            codes, separator, said = clip.text.partition(SEPARATOR)
            if not separator:
                raise MarinError(f"{clip.id} of {self.clips} is no clip from `encode_audio`")
            if len(tokenizer.encode(codes)) != codes.count("<") or len(tokenizer.encode(separator)) != 1:
                raise MarinError(f"the tokenizer of {self.model} lacks audio tokens. Train it with added_tokens=.")
            if len(prompt := tokenizer.encode_prompt(codes + separator)) + self.max_tokens > window:
                raise MarinError(
                    f"{clip.id} has {len(prompt):,} tokens, and the model sees {window:,} with the text. "
                    "Lower max_tokens, or the max_seconds of `encode_audio`."
                )
            # In training, a document follows the one before it, and attention starts at that one's EOS.
            yield {"id": clip.id, "said": said}, [tokenizer.eos_id] * (tokenizer.bos_id is None) + prompt

    def use(self, job: Job) -> dict[str, Any]:
        files = self.files(job)
        tokenizer, window = files.tokenizer(), self.seq_len or files.window()
        rows = [row for row, _ in self._read(job, tokenizer, window)]
        if not (words := sum(len(words_of(row["said"])) for row in rows)):
            raise MarinError(f"there is no clip with a transcript in {self.clips}")
        model, settings = self.load(job, window), SamplingSettings(max_tokens=self.max_tokens, temperature=0)
        prompts = (prompt for _, prompt in self._read(job, tokenizer, window))
        for start in range(0, len(rows), _GROUP_CLIPS):
            job.report(Progress(start, len(rows), "clips"))
            completions = model.complete(list(itertools.islice(prompts, _GROUP_CLIPS)), settings)
            for row, completion in zip(rows[start:], completions, strict=False):
                row |= {
                    "written": completion.text,
                    "errors": word_errors(words_of(row["said"]), words_of(completion.text)),
                }
        errors = sum(row["errors"] for row in rows)
        results = {"word_error_rate": errors / words, "errors": errors, "words": words, "clips": len(rows)}
        if job.rank.index == 0:
            storage.write_json(storage.join(job.output, RESULTS_FILE), results)
            storage.write_json_lines(storage.join(job.output, "transcripts.jsonl"), rows)
        examples = visuals.table(
            ["said", "written"], ([excerpt(row["said"]), excerpt(row["written"])] for row in rows[:_EXAMPLES])
        )
        return {**results, "results": visuals.table(list(results), [list(results.values())]), "examples": examples}


@suggests_keywords
def transcribe(
    name: str,
    model: ModelName,
    clips: Pointer,
    version: str,
    *,
    limit: int | None = None,
    max_tokens: int = 256,
    precision: str = "f32",
    resources: ResourceConfig | None = None,
) -> ArtifactStep[Any]:
    """Decode the first `limit` clips greedily. `results.json` has the word error rate.

    Of a step with splits, the validation split is taken.
    """
    fields: dict[str, Any] = {
        "clips": corpus.split_of(clips, "validation") or clips,
        "limit": limit,
        "max_tokens": max_tokens,
    }
    return make_handle(name, version, Transcribe(**model_fields(model), **fields, precision=precision), resources)
