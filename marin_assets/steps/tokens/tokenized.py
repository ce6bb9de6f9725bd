"""Token caches: made from text, or imported from upstream Marin."""

import dataclasses
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.graph.checks import Check
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import FileSource, Source
from marin_assets.errors import ConfigError
from marin_assets.fields import normalize, reject, suggests_keywords
from marin_assets.steps.preview import preview_skipped
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.hub import hf_download, means_hub
from marin_assets.steps.tokens.recipe import IDS_IN_RANGE, WritesTokens, summarize

if TYPE_CHECKING:
    from marin_assets.data.cache_writer import CacheWriter
    from marin_assets.data.token_cache import TokenizedCache
    from marin_assets.data.tokenizer import Tokenizer

marin_tokenizer = "marin-community/marin-tokenizer"


@dataclass(frozen=True, kw_only=True)
class Tokenize(WritesTokens, corpus.ReadsCorpus):
    validation: tuple[corpus.Part, ...] = ()

    def __post_init__(self) -> None:
        corpus.ReadsCorpus.__post_init__(self)
        WritesTokens.__post_init__(self)
        normalize(self, "validation", tuple(self.validation))

    def describe(self) -> str:
        source, tokenizer = corpus.describe_parts(self.source), corpus.describe_parts([self.tokenizer])
        return f"Tokens of {source}, by the tokenizer {tokenizer}."

    def sources(self) -> list[Source]:
        return [*corpus.file_sources([*self.source, *self.validation], self), *self.tokenizer_sources()]

    def _prepare(self, job: Job) -> tuple["CacheWriter", dict[str, dict[str, str]]]:
        from marin_assets.data.cache_writer import CacheWriter

        def report(files_done: int, files: int, tokens: int) -> None:
            job.report(Progress(files_done, files, "files", {"tokens": f"{tokens:,}"}))

        # The encoding thread needs the GIL only briefly, and by default would wait 5 ms for it each time.
        sys.setswitchinterval(0.0003)
        splits = {"train": corpus.resolve_files(self.source, job, self)}
        if validation := corpus.resolve_files(self.validation, job, self):
            splits["validation"] = validation
        return CacheWriter(job.output, self.load_tokenizer(job), self, report), splits

    def build_share(self, job: Job) -> None:
        writer, splits = self._prepare(job)
        shards = writer.write_share(splits, job.rank.index, job.rank.count)
        tokens = sum(shard["tokens"] for split in shards.values() for shard in split)
        print(f"worker {job.rank.index + 1} of {job.rank.count} has written {tokens:,} tokens")

    def build(self, job: Job) -> dict[str, Any]:
        writer, splits = self._prepare(job)
        return summarize(job.output, writer.write(splits), writer.tokenizer) | preview_skipped(job.output)

    def checks(self) -> tuple[Check, ...]:
        return super().checks() if self.validation else (IDS_IN_RANGE,)


@dataclass(frozen=True, kw_only=True)
class Pretokenized(WritesTokens):
    source: str | Pointer

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.source, str | Pointer) or self.source == "":
            reject("source", self.source, "a Hub dataset id, a folder, a URL or a handle")

    def describe(self) -> str:
        return f"The tokens of the Levanter cache {corpus.describe_parts([self.source])}."

    def sources(self) -> list[Source]:
        return [*([FileSource(self.source)] if isinstance(self.source, str) else []), *self.tokenizer_sources()]

    def _import(self, job: Job, tokenizer: "Tokenizer") -> dict[str, Any]:
        from marin_assets.data.cache_import import import_share

        root = job.source(self.sources()[0]).location if isinstance(self.source, str) else job.path(self.source)
        return import_share(root, job.output, tokenizer, job.reporter("parts"), job.rank.index, job.rank.count)

    def build_share(self, job: Job) -> None:
        self._import(job, self.load_tokenizer(job))

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.cache_files import finalize_cache

        tokenizer = self.load_tokenizer(job)
        return summarize(job.output, finalize_cache(job.output, tokenizer, self._import(job, tokenizer)), tokenizer)


@suggests_keywords
def tokenized(
    name: str,
    source: corpus.Sources,
    tokenizer: str | os.PathLike[str] | Pointer,
    version: str,
    *,
    validation: corpus.Sources | None = None,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> "ArtifactStep[TokenizedCache]":
    """A token cache of `source`, with a validation split if there is `validation`.

    Both may be a Hub dataset id, a path, glob or fsspec URL, a handle, `handle / "glob"`, or a list of those. A Hub id
    adds the asset `raw/<rest of the name>`. It brings its validation split along, and so does `split_documents`.
    `reading` takes `text_key`, `sample_count` and the other options of docs/data.md.
    """
    raw_name = corpus.short_raw_name_of(name)
    fields = corpus.source_fields(source, raw_name, version, reading)
    own_validation = {
        written: held_out
        for written, part in zip(corpus.as_parts(source, "source"), fields["source"], strict=True)
        if (held_out := corpus.split_of(written, "validation") or corpus.split_of(part, "validation"))
    }
    wanted = own_validation if validation is None else corpus.as_parts(validation, "validation")
    recipe = Tokenize(**fields, tokenizer=corpus.path_text(tokenizer))
    parts = corpus.with_downloads(
        (own_validation.get(part) or corpus.split_of(part, "validation") or part for part in wanted),
        f"{raw_name}-validation",
        version,
        use="validation",
        sample_count=recipe.sample_count if recipe.counts_lines else None,
    )
    return make_handle(name, version, dataclasses.replace(recipe, validation=parts), resources)


@suggests_keywords
def pretokenized(
    name: str,
    source: corpus.OneSource,
    tokenizer: str | os.PathLike[str] | Pointer,
    version: str,
    *,
    revision: str | None = None,
    resources: ResourceConfig | None = None,
) -> "ArtifactStep[TokenizedCache]":
    """A copy of one of Levanter's token caches, with the same ids. `tokenizer` is the one that it was made with.

    `source` is a Hub dataset id, which adds the asset `raw/<rest of the name>`, or a folder, a URL or a handle.
    """
    found = corpus.path_text(source)
    if means_hub(found):
        found = hf_download(corpus.short_raw_name_of(name), found, revision, version=version)
    elif revision is not None:
        raise ConfigError(f"revision={revision!r} applies to a Hub dataset id, and the source is none")
    return make_handle(name, version, Pretokenized(source=found, tokenizer=corpus.path_text(tokenizer)), resources)
