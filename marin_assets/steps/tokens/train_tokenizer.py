"""Tokenizers trained on the user's own text."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import ArtifactPath
from marin_assets.artifacts.graph.recipe import Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.data.reading import Reading
from marin_assets.errors import MarinError
from marin_assets.fields import check_integers, check_text_list, suggests_keywords
from marin_assets.steps.preview import CHARACTERS, preview, preview_skipped
from marin_assets.steps.sources import corpus

EOS_TOKEN = "<|endoftext|>"


@dataclass(frozen=True, kw_only=True)
class TrainTokenizer(corpus.ReadsCorpus):
    kind = "tokenizer"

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
        first = (text[:CHARACTERS] for text in itertools.islice(read_documents(next(iter(paths)), self), 1))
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
    """A byte-level BPE tokenizer that `transformers` loads.

    `source` is as for `tokenized`; a Hub id adds the asset `raw/<name>`. Id 0 is the EOS, `<|endoftext|>`, and
    `special_tokens` follow it. All of them count towards `vocab_size`. `added_tokens`, a list or an artifact's file
    with one on each line, come after that. Unlike special tokens, they are recognized in text.
    """
    tokens: dict[str, Any] = {"special_tokens": special_tokens, "added_tokens": added_tokens}
    fields = corpus.source_fields(source, corpus.raw_name_of(name), version, reading)
    return make_handle(name, version, TrainTokenizer(**fields, vocab_size=vocab_size, **tokens), resources)
