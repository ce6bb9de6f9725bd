"""Token caches: made from text, or imported from upstream Marin."""

import dataclasses
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.graph.checks import Check
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import FileSource, Source
from marin_assets.errors import ConfigError
from marin_assets.fields import check_flags, normalize, reject, suggests_keywords
from marin_assets.steps.preview import preview_skipped
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.hub import hf_download, means_hub
from marin_assets.steps.sources.origins import write_files_read
from marin_assets.steps.tokens.corrections import FAST_PATH_CORRECTIONS
from marin_assets.steps.tokens.recipe import IDS_IN_RANGE, WritesTokens, summarize

if TYPE_CHECKING:
    from marin_assets.data.cache_parts import SharedSplit
    from marin_assets.data.cache_writer import CacheWriter, Splits
    from marin_assets.data.chats.writer import ChatWriter
    from marin_assets.data.token_cache import TokenizedCache
    from marin_assets.data.tokenizer import Tokenizer

marin_tokenizer = "marin-community/marin-tokenizer"


@dataclass(frozen=True, kw_only=True)
class Tokenize(WritesTokens, corpus.ReadsCorpus):
    corrections = (*WritesTokens.corrections, *corpus.ReadsCorpus.corrections, *FAST_PATH_CORRECTIONS)
    payload = corpus.WITHOUT_ORIGINS
    rounds = 2  # The second is only for a file that several workers share.

    validation: tuple[corpus.Part, ...] = ()
    special_tokens: bool = False

    def __post_init__(self) -> None:
        corpus.ReadsCorpus.__post_init__(self)
        WritesTokens.__post_init__(self)
        normalize(self, "validation", tuple(self.validation))
        check_flags(self, "special_tokens")

    def describe(self) -> str:
        source, tokenizer = corpus.describe_parts(self.source), corpus.describe_parts([self.tokenizer])
        return f"Tokens of {source}, by the tokenizer {tokenizer}."

    def sources(self) -> list[Source]:
        return [*corpus.file_sources([*self.source, *self.validation], self), *self.tokenizer_sources()]

    def _splits(self, job: Job) -> dict[str, dict[str, str]]:
        splits = {"train": corpus.resolve_files(self.source, job, self)}
        if validation := corpus.resolve_files(self.validation, job, self):
            splits["validation"] = validation
        return splits

    def _reporter(self, job: Job) -> Callable[[int, int, int], None]:
        return lambda done, files, tokens: job.report(Progress(done, files, "files", {"tokens": f"{tokens:,}"}))

    def _writer(self, job: Job) -> "CacheWriter | ChatWriter":
        from marin_assets.data.cache_writer import CacheWriter
        from marin_assets.data.markup import MarkupTokenizer

        # The encoding thread needs the GIL only briefly, and by default would wait 5 ms for it each time.
        sys.setswitchinterval(0.0003)
        plain = self.load_tokenizer(job)
        return CacheWriter(
            job.output, MarkupTokenizer(plain) if self.special_tokens else plain, self, self._reporter(job)
        )

    def _shared(self, job: Job, writer: "CacheWriter | ChatWriter", splits: "Splits") -> list["SharedSplit"]:
        from marin_assets.data.cache_parts import SharedSplit
        from marin_assets.data.cache_writer import CacheWriter

        if not isinstance(writer, CacheWriter):
            return []
        return [SharedSplit(writer, split, splits, job.rank.count) for split in splits]

    def build_share(self, job: Job) -> bool:
        splits, writer = self._splits(job), self._writer(job)
        shared = self._shared(job, writer, splits)
        if job.round:
            for each in shared:
                each.assemble(job.rank.index)
            return True
        tokens = sum(each.tokenize(job.rank.index) for each in shared)
        if left_out := [task for each in shared for task in each.tasks]:
            writer = dataclasses.replace(shared[0].writer, left_out=left_out)
        shards = writer.write_share(splits, job.rank.index, job.rank.count)
        tokens += sum(shard["tokens"] for split in shards.values() for shard in split)
        print(f"worker {job.rank.index + 1} of {job.rank.count} has written {tokens:,} tokens")
        return not left_out

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.cache_files import DROPPED

        splits, writer = self._splits(job), self._writer(job)
        for shared in self._shared(job, writer, splits):
            shared.collect()
        shards = writer.write_share(splits)
        dropped = sum(shard.get(DROPPED, 0) for split in shards.values() for shard in split)
        manifest = writer.finish(splits, shards)
        write_files_read(splits["train"], job)
        return summarize(job.output, manifest, writer.losses, dropped) | preview_skipped(job.output)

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
        from marin_assets.data.lost_text import LossCounter

        tokenizer = self.load_tokenizer(job)
        manifest = finalize_cache(job.output, tokenizer, self._import(job, tokenizer))
        return summarize(job.output, manifest, LossCounter(tokenizer))


def recipe_of(
    kind: type[Tokenize],
    name: str,
    source: corpus.Sources,
    tokenizer: str | os.PathLike[str] | Pointer,
    version: str,
    validation: corpus.Sources | None,
    special_tokens: bool,
    reading: Any,
) -> Tokenize:
    """With the downloads that its Hub ids need, and the validation split that its source has."""
    raw_name = corpus.short_raw_name_of(name)
    fields = corpus.source_fields(source, raw_name, version, reading)
    own_validation = {
        written: held_out
        for written, part in zip(corpus.as_parts(source, "source"), fields["source"], strict=True)
        if (held_out := corpus.split_of(written, "validation") or corpus.split_of(part, "validation"))
    }
    wanted = own_validation if validation is None else corpus.as_parts(validation, "validation")
    recipe = kind(**fields, tokenizer=corpus.path_text(tokenizer), special_tokens=special_tokens)
    parts = corpus.with_downloads(
        (own_validation.get(part) or corpus.split_of(part, "validation") or part for part in wanted),
        f"{raw_name}-validation",
        version,
        use="validation",
        sample_count=recipe.sample_count if recipe.counts_lines else None,
    )
    return dataclasses.replace(recipe, validation=parts)


@suggests_keywords
def tokenized(
    name: str,
    source: corpus.Sources,
    tokenizer: str | os.PathLike[str] | Pointer,
    version: str,
    *,
    special_tokens: bool = False,
    validation: corpus.Sources | None = None,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> "ArtifactStep[TokenizedCache]":
    """Tokenize documents into a token cache, which `train_lm` reads.

    Each document becomes a BOS, if the tokenizer adds one, its ids, and an EOS. A Hub id as the source adds a download,
    whose name has `raw` in the place of the first part of `name`.

    Args:
        name: The artifact's name in the store, such as `"tokenized/stories"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        tokenizer: A Hub id with its owner, such as `"openai-community/gpt2"`, a folder with a `tokenizer.json`, or a
            handle such as one from `train_tokenizer`.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        special_tokens: Whether a special token's text in a document is that token, as in text that is already
            templated. By default it stays text.
        validation: Documents for a validation split, given and read like `source`. By default, the validation split of
            a Hub dataset or of a handle from `split_documents`, if the source has one.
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
        A handle to the cache. Once it is built, `TokenizedCache.open` reads it.

    Example:
        stories = tokenized("tokenized/stories", "roneneldan/TinyStories", "openai-community/gpt2", "2026.06.28")
        mine = tokenized("tokenized/mine", "a.csv", marin_tokenizer, "dev", validation="b.csv", text_key="body")
    """
    recipe = recipe_of(Tokenize, name, source, tokenizer, version, validation, special_tokens, reading)
    return make_handle(name, version, recipe, resources)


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
    """Import a token cache that Levanter or upstream Marin wrote, without tokenizing again.

    Args:
        name: The artifact's name in the store, such as `"tokenized/fineweb"`.
        source: Where the cache is: a Hub dataset id, a folder, a URL or a handle. It has a `shard_ledger.json`, itself
            or in `train/` and `validation/`.
        tokenizer: The tokenizer that the cache was made with: a Hub id, a folder with a `tokenizer.json`, or a handle.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        revision: A commit, tag or branch, if the source is a Hub id.
        resources: What to run on, by default the CPU. `ResourceConfig.with_cpu(replicas=4)` spreads the work over four
            workers.

    Returns:
        A handle to a token cache, like one from `tokenized`.

    Example:
        cache = pretokenized("tokenized/fineweb", "./marin-store/tokenized/fineweb", marin_tokenizer, "dev")
    """
    found = corpus.path_text(source)
    if means_hub(found):
        found = hf_download(corpus.short_raw_name_of(name), found, revision, version=version)
    elif revision is not None:
        raise ConfigError(f"revision={revision!r} applies to a Hub dataset id, and the source is none")
    return make_handle(name, version, Pretokenized(source=found, tokenizer=corpus.path_text(tokenizer)), resources)
