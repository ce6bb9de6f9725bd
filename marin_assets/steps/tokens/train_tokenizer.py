"""Tokenizers trained on the user's own text."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import ArtifactPath
from marin_assets.artifacts.graph.recipe import Correction, Job, KnownFiles, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.data.byte_level import is_misread
from marin_assets.data.reading import Reading
from marin_assets.errors import MarinError
from marin_assets.fields import check_integers, check_text_list, suggests_keywords
from marin_assets.inference.model_files import ModelFiles
from marin_assets.redaction import redacted_start
from marin_assets.steps.cores import limit_tokenizer_threads
from marin_assets.steps.preview import CHARACTERS, preview, preview_skipped
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.model_corrections import added_tokens_of, in_any_folder

EOS_TOKEN = "<|endoftext|>"


def _has_misread_tokens(recipe: "TrainTokenizer", files: KnownFiles) -> bool:
    def is_affected(folder: ModelFiles) -> bool:
        return any(is_misread(token["content"]) for token in added_tokens_of(folder))

    if isinstance(recipe.added_tokens, ArtifactPath):
        return in_any_folder("tokenizer.json", is_affected)(recipe, KnownFiles(files.written))
    return any(map(is_misread, [*recipe.special_tokens, *recipe.added_tokens]))


@dataclass(frozen=True, kw_only=True)
class TrainTokenizer(corpus.ReadsCorpus):
    kind = "tokenizer"
    corrections = (
        *corpus.ReadsCorpus.corrections,
        Correction(2, "added tokens with letters such as é now decode as themselves", _has_misread_tokens),
    )

    vocab_size: int
    special_tokens: tuple[str, ...] = ()
    added_tokens: tuple[str, ...] | ArtifactPath = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text_list(self, "special_tokens")
        if not isinstance(self.added_tokens, ArtifactPath):
            check_text_list(self, "added_tokens")
        check_integers(self, "vocab_size", minimum=256 + len(self._all_special_tokens()))

    def _all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([EOS_TOKEN, *self.special_tokens]))

    def describe(self) -> str:
        return f"A byte-level BPE of {self.vocab_size:,} tokens, trained on {corpus.describe_parts(self.source)}."

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.bpe import train_bpe
        from marin_assets.data.readers import read_documents
        from marin_assets.data.skipped import read_texts

        limit_tokenizer_threads(job)
        paths = corpus.resolve_files(self.source, job, self)
        documents = 0

        def texts() -> Iterator[str]:
            nonlocal documents
            for done, (path, name) in enumerate(paths.items()):
                job.report(Progress(done, len(paths), "files"))
                for text in filter(None, read_texts({path: name}, self, job.output, f"{done:05d}")):
                    documents += 1
                    yield text

        added = self.added_tokens
        if isinstance(added, ArtifactPath):
            added = tuple(read_documents(job.path(added), Reading(format="text")))
        tokenizer = train_bpe(texts(), self.vocab_size, EOS_TOKEN, self._all_special_tokens(), added)
        if not documents:
            raise MarinError(f"there is no text in {corpus.describe_parts(paths)}")
        if (learned := tokenizer.vocab_size - len(added)) < self.vocab_size:
            print(f"the text has only enough pairs for {learned:,} of {self.vocab_size:,} tokens")
        tokenizer.save(job.output)
        first = (
            redacted_start(text, CHARACTERS) for text in itertools.islice(read_documents(next(iter(paths)), self), 1)
        )
        pieces = ("|".join(tokenizer.decode([id_]) for id_ in tokenizer.encode(text)) for text in first)
        counts = {"vocab_size": tokenizer.vocab_size, "documents": documents}
        return {**counts, **preview_skipped(job.output), **preview(pieces)}


@suggests_keywords
def train_tokenizer(
    name: str,
    source: corpus.Sources,
    vocab_size: int,
    version: str,
    *,
    special_tokens: Sequence[str] | None = None,
    added_tokens: Sequence[str] | ArtifactPath | None = None,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Train a byte-level BPE tokenizer.

    Args:
        name: The artifact's name in the store, such as `"tokenizers/notes"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        vocab_size: The number of tokens, counting the 256 bytes, the EOS and `special_tokens`. A small corpus may give
            fewer.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        special_tokens: Tokens that follow the EOS, `<|endoftext|>`, which has id 0. Their text inside a document stays
            plain text.
        added_tokens: Tokens that come after the `vocab_size` others, and are recognized in text: a list, or `handle /
            "file"` with one on each line.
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
        A handle to the tokenizer, which `tokenized` takes and `transformers` loads.

    Example:
        bpe = train_tokenizer("tokenizers/notes", "notes.txt", 1000, "dev", special_tokens=["<sep>"])
        cache = tokenized("tokenized/notes", "notes.txt", bpe, "dev")
    """
    tokens: dict[str, Any] = {"special_tokens": special_tokens, "added_tokens": added_tokens}
    fields = corpus.source_fields(source, corpus.raw_name_of(name), version, reading)
    return make_handle(name, version, TrainTokenizer(**fields, vocab_size=vocab_size, **tokens), resources)
