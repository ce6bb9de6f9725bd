"""`transcribe`: a model's transcripts of held-out clips, and its word error rate."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import RESULTS_FILE, Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.errors import MarinError
from marin_assets.fields import check_integers, suggests_keywords
from marin_assets.inference.config import SamplingSettings
from marin_assets.steps.evaluation.recipe import UsesModel, model_fields
from marin_assets.steps.preview import excerpt
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.model import ModelName, check_kind
from marin_assets.steps.sources.model_corrections import WRITTEN_TEXT

_BATCH_CLIPS, _EXAMPLES = 256, 5


@dataclass(frozen=True, kw_only=True)
class Transcribe(UsesModel):
    kind = "evaluation"
    corrections = (*UsesModel.corrections, *WRITTEN_TEXT)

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

    def use(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.speech.recognition import read_prompts, word_errors, words_of

        files, shards = self.files(job), corpus.resolve_files([self.clips], job)
        tokenizer, window = files.tokenizer(), self.seq_len or files.window()

        def clips() -> Iterator[tuple[dict[str, Any], list[int]]]:
            return itertools.islice(read_prompts(shards, tokenizer, window, self.max_tokens), self.limit)

        rows, prompts = [row for row, _ in clips()], (prompt for _, prompt in clips())
        if not (words := sum(len(words_of(row["said"])) for row in rows)):
            raise MarinError(f"there is no clip with a transcript in {self.clips}")
        model, settings = self.load(job, window), SamplingSettings(max_tokens=self.max_tokens, temperature=0)
        for start in range(0, len(rows), _BATCH_CLIPS):
            job.report(Progress(start, len(rows), "clips"))
            completions = model.complete(list(itertools.islice(prompts, _BATCH_CLIPS)), settings)
            for row, text in zip(rows[start:], (each.text for each in completions), strict=False):
                row |= {"written": text, "errors": word_errors(words_of(row["said"]), words_of(text))}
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
    """Transcribe encoded clips with a model, by greedy decoding, and measure its word error rate.

    Args:
        name: The artifact's name in the store, such as `"speech/errors"`.
        model: A model that was trained on documents from `encode_audio`: a checkpoint's handle, a Hub id or a folder.
        clips: A handle from `encode_audio`, or from a step after it. Of one from `split_documents`, the validation
            split is used.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        limit: Transcribe only the first N clips.
        max_tokens: The most tokens to generate for each clip.
        precision: The precision of the computation: `"f32"` or `"bf16"`.
        resources: What to run on, by default the CPU.

    Returns:
        A handle with `word_error_rate` in `results.json`, and each clip's transcript in `transcripts.jsonl`.

    Example:
        clips = encode_audio("speech/held-out", "held-out.parquet", "dev")
        errors = transcribe("speech/errors", "./speech-model", clips, "dev", limit=100)
    """
    fields: dict[str, Any] = {"limit": limit, "max_tokens": max_tokens, "precision": precision}
    fields["clips"] = corpus.split_of(clips, "validation") or clips
    return make_handle(name, version, Transcribe(**model_fields(model), **fields), resources)
