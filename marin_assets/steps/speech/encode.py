"""`encode_audio`: clips with their transcripts in, documents out."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Unpack

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import Pointer, as_path
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import Source, SourceState
from marin_assets.data.curation.documents import Processor, per_document
from marin_assets.data.speech import transcripts
from marin_assets.errors import MarinError
from marin_assets.fields import check_integers, check_numbers, check_texts, normalize, suggests_keywords
from marin_assets.steps.curation.recipe import Curate, curation_handle
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.model import ModelName, checked_model, model_sources, open_model
from marin_assets.steps.sources.prefetch import prefetch_models

_MIMI_DEFAULTS: dict[str, Any] = {"num_quantizers": 32, "codebook_size": 2048}


@dataclass(frozen=True, kw_only=True)
class EncodeAudio(Curate):
    extras = ("speech",)

    model: str | Pointer = "kyutai/mimi"
    codebooks: int = 8
    audio_key: str = "audio"
    max_seconds: float = 36.0

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize(self, "model", checked_model("model", self.model))
        check_integers(self, "codebooks")
        check_texts(self, "audio_key")
        check_numbers(self, "max_seconds")

    def action(self) -> str:
        return f"each after the codes that {self.model} gives its audio"

    def sources(self) -> list[Source]:
        return [*super().sources(), *model_sources(self.model)]

    def prefetch(self, sources: Mapping[str, SourceState], cache: str) -> None:
        prefetch_models([self.model], sources, cache)

    def processes(self, job: Job) -> int:
        return 1 if job.resources.platform == "gpu" else super().processes(job)

    def _tokens(self, job: Job) -> list[str]:
        files = open_model(self.model, job)
        config = _MIMI_DEFAULTS | (storage.read_json(path) if (path := files.locate("config.json")) else {})
        if config.get("model_type") != "mimi":
            raise MarinError(f"{files.label} has no config.json of a Mimi model")
        if self.codebooks > config["num_quantizers"]:
            raise MarinError(f"codebooks={self.codebooks} is more than the {config['num_quantizers']} of {files.label}")
        return transcripts.audio_tokens(self.codebooks, config["codebook_size"])

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        self._tokens(job)
        from marin_assets.data.speech.clips import ClipEncoder
        from marin_assets.data.speech.mimi import Mimi

        files, scratch = open_model(self.model, job), cleanup.enter_context(tempfile.TemporaryDirectory())
        device = "cuda:0" if job.resources.platform == "gpu" else "cpu"
        # Files are read only from inside an artifact, so that a change to one is noticed.
        paths, part = list(corpus.resolve_files(self.source, job, self)), self.source[0]
        table = (job.path(as_path(part).artifact), paths[0]) if len(paths) == 1 and isinstance(part, Pointer) else None
        options = (self.codebooks, self.audio_key, self.max_seconds, self.skip_bad_records)
        return per_document(ClipEncoder(Mimi(files.locate, files.label, device, scratch), table, *options).process)

    def build(self, job: Job) -> dict[str, Any]:
        summary = super().build(job)
        storage.write_bytes(storage.join(job.output, transcripts.TOKENS_FILE), "\n".join(self._tokens(job)).encode())
        return summary


@suggests_keywords
def encode_audio(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    model: ModelName = "kyutai/mimi",
    codebooks: int = 8,
    audio_key: str = "audio",
    max_seconds: float = 36,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Turn audio clips with transcripts into documents that a language model can learn.

    A document is the Mimi codec's codes frame by frame, such as `<a0_1049><a1_243>`, then `<transcript>`, then the
    text. The text alone stays in the field `transcript`. It needs the `speech` extra.

    Args:
        name: The artifact's name in the store, such as `"speech/clips"`.
        source: Records with audio and a text: a Hub dataset id, a file, folder, glob or URL, a handle, `handle /
            "glob"`, or a list of those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        model: The Mimi model, as a Hub id, a folder or a handle.
        codebooks: How many of Mimi's codebooks to use. Each adds 12.5 tokens a second.
        audio_key: The field with the audio: its bytes, as `datasets` stores them, or a file's name. For names, `source`
            must be one table inside an artifact that also holds the files.
        max_seconds: Longer clips are removed.
        resources: What to run on, by default the CPU. `ResourceConfig.with_gpu()` encodes on a GPU.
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
        A handle to the documents. Its file `audio.tokens` lists the tokens for `train_tokenizer(added_tokens=...)`.

    Example:
        clips = encode_audio("speech/clips", adopt("raw/clips", "./clips", "dev") / "metadata.csv", "dev")
        tokens = clips / "audio.tokens"
        bpe = train_tokenizer("speech/bpe", clips, 2048, "dev", text_key="transcript", added_tokens=tokens)
    """
    fields = {"model": model, "codebooks": codebooks, "audio_key": audio_key, "max_seconds": max_seconds}
    return curation_handle(EncodeAudio, name, source, version, resources, reading, **fields)
