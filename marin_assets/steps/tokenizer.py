"""Tokenizers trained on the user's own text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from marin_assets.artifacts.handle import ArtifactStep, make_handle
from marin_assets.artifacts.names import check_name
from marin_assets.artifacts.recipe import Job, Progress, Recipe
from marin_assets.artifacts.resources import ResourceConfig
from marin_assets.artifacts.sources import FileSource
from marin_assets.errors import MarinError
from marin_assets.fields import check_integers, check_text_list, check_texts, normalize
from marin_assets.steps import corpus
from marin_assets.steps.preview import CHARACTERS, preview

EOS_TOKEN = "<|endoftext|>"


@dataclass(frozen=True, kw_only=True)
class TrainTokenizer(Recipe):
    kind = "tokenizer"

    source: tuple[corpus.Part, ...]
    vocab_size: int
    special_tokens: tuple[str, ...] = ()
    sample_count: int | None = None
    text_key: str = "text"

    def __post_init__(self) -> None:
        normalize(self, "source", tuple(self.source))
        check_text_list(self, "special_tokens")
        check_integers(self, "vocab_size", minimum=256 + len(self._all_special_tokens()))
        check_integers(self, "sample_count", optional=True)
        check_texts(self, "text_key")

    def _all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([EOS_TOKEN, *self.special_tokens]))

    def describe(self) -> str:
        return f"A byte-level BPE of {self.vocab_size:,} tokens, trained on {corpus.describe_parts(self.source)}."

    def sources(self) -> list[FileSource]:
        return corpus.file_sources(self.source)

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.bpe import train_bpe
        from marin_assets.data.readers import read_documents

        paths = corpus.resolve_files(self.source, job)
        documents = 0

        def texts() -> Iterator[str]:
            nonlocal documents
            for done, path in enumerate(paths):
                job.report(Progress(done, len(paths), "files"))
                for text in filter(None, read_documents(path, self.text_key, self.sample_count)):
                    documents += 1
                    yield text

        tokenizer = train_bpe(texts(), self.vocab_size, EOS_TOKEN, self._all_special_tokens())
        if not documents:
            raise MarinError(f"there is no text in {corpus.describe_parts(paths)}")
        if tokenizer.vocab_size < self.vocab_size:
            print(f"the text has only enough pairs for {tokenizer.vocab_size:,} of {self.vocab_size:,} tokens")
        tokenizer.save(job.output)
        first = (text[:CHARACTERS] for text in read_documents(paths[0], self.text_key, limit=1))
        pieces = ("|".join(tokenizer.decode([id_]) for id_ in tokenizer.encode(text)) for text in first)
        return {"vocab_size": tokenizer.vocab_size, "documents": documents, **preview(pieces)}


def train_tokenizer(
    name: str,
    source: corpus.Sources,
    vocab_size: int,
    version: str,
    *,
    special_tokens: Sequence[str] | None = None,
    sample_count: int | None = None,
    text_key: str = "text",
    subset: str | None = None,
    revision: str | None = None,
    resources: ResourceConfig | None = None,
) -> ArtifactStep[Any]:
    """A byte-level BPE tokenizer that `transformers` loads.

    `source` is as for `tokenized`; a Hub id adds the asset `raw/<name>`. Id 0 is the EOS, `<|endoftext|>`, and
    `special_tokens` follow it. All of them count towards `vocab_size`.
    """
    check_name(name)
    given = corpus.as_parts(source, "source")
    tokens: Any = special_tokens
    recipe = TrainTokenizer(
        source=corpus.with_downloads(
            given, f"raw/{name}", version, revision=revision, subset=subset, sample_count=sample_count
        ),
        vocab_size=vocab_size,
        special_tokens=tokens,
        sample_count=sample_count,
        text_key=text_key,
    )
    return make_handle(name, version, recipe, resources)
