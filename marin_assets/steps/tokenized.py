"""Token caches."""

import dataclasses
import os
import posixpath
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.checks import Check, CheckResults
from marin_assets.artifacts.handle import ArtifactStep, make_handle
from marin_assets.artifacts.names import check_name
from marin_assets.artifacts.recipe import Job, Progress
from marin_assets.artifacts.reference import Pointer
from marin_assets.artifacts.resources import ResourceConfig
from marin_assets.artifacts.sources import FileSource, Source
from marin_assets.data.formats import TOKENIZER_FILES
from marin_assets.fields import normalize, reject
from marin_assets.steps import corpus
from marin_assets.steps.hub_source import HubSource, means_hub
from marin_assets.steps.preview import CHARACTERS, preview, preview_skipped

if TYPE_CHECKING:
    from marin_assets.data.cache_writer import CacheWriter
    from marin_assets.data.token_cache import TokenizedCache
    from marin_assets.data.tokenizer import Tokenizer

marin_tokenizer = "marin-community/marin-tokenizer"


IDS_IN_RANGE = Check("ids_in_range", "Every token id is within the tokenizer's vocabulary.", blocking=True)
NO_LEAK = Check("validation_held_out", "No validation document is also in the training split.", blocking=False)


def _is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or posixpath.split(name) in (
        (folder, file) for folder in ("tokenizer", "hf") for file in TOKENIZER_FILES
    )


@dataclass(frozen=True, kw_only=True)
class Tokenize(corpus.ReadsCorpus):
    kind = "tokens"
    is_sharded = True

    tokenizer: str | Pointer
    validation: tuple[corpus.Part, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize(self, "validation", tuple(self.validation))
        if not isinstance(self.tokenizer, str | Pointer) or self.tokenizer == "":
            reject("tokenizer", self.tokenizer, "a Hub id, a folder or a handle")

    def describe(self) -> str:
        source, tokenizer = corpus.describe_parts(self.source), corpus.describe_parts([self.tokenizer])
        return f"Tokens of {source}, by the tokenizer {tokenizer}."

    def _tokenizer_sources(self) -> list[Source]:
        if not isinstance(self.tokenizer, str):
            return []
        if means_hub(self.tokenizer):
            return [HubSource(self.tokenizer, "model", role="tokenizer")]
        hint = (
            "A tokenizer is a folder with a tokenizer.json, or a Hub id with its owner, such as openai-community/gpt2."
        )
        folder = re.sub(r"(^|(?<=/))tokenizer\.json$", "", self.tokenizer) or "."
        return [FileSource(folder, _is_tokenizer_file, "tokenizer.json", role="tokenizer", hint=hint)]

    def sources(self) -> list[Source]:
        return [*corpus.file_sources([*self.source, *self.validation], self), *self._tokenizer_sources()]

    def _load_tokenizer(self, job: Job) -> "Tokenizer":
        from marin_assets.data.tokenizer import Tokenizer

        if not isinstance(self.tokenizer, str):
            return Tokenizer.from_folder(job.path(self.tokenizer))
        state = job.source(self._tokenizer_sources()[0])
        if state.files:
            return Tokenizer.from_folder(state.location)
        from marin_assets.data.hub import Repository

        return Tokenizer.load(Repository(self.tokenizer, "model", state.identity).cached_file, self.tokenizer)

    def _prepare(self, job: Job) -> tuple["CacheWriter", dict[str, dict[str, str]]]:
        from marin_assets.data.cache_writer import CacheWriter

        def report(files_done: int, files: int, tokens: int) -> None:
            job.report(Progress(files_done, files, "files", {"tokens": f"{tokens:,}"}))

        # The encoding thread wants Python only for moments, and by default would wait 5 ms for each.
        sys.setswitchinterval(0.0003)
        splits = {"train": corpus.resolve_files(self.source, job, self)}
        if validation := corpus.resolve_files(self.validation, job, self):
            splits["validation"] = validation
        return CacheWriter(job.output, self._load_tokenizer(job), self, report), splits

    def build_share(self, job: Job) -> None:
        writer, splits = self._prepare(job)
        shards = writer.write_share(splits, job.rank.index, job.rank.count)
        tokens = sum(shard["tokens"] for split in shards.values() for shard in split)
        print(f"worker {job.rank.index + 1} of {job.rank.count} has written {tokens:,} tokens")

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.token_cache import TokenStream

        writer, splits = self._prepare(job)
        manifest, tokenizer = writer.write(splits), writer.tokenizer
        counts = {
            f"{split}_{unit}": sum(shard[unit] for shard in shards)
            for split, shards in manifest["splits"].items()
            for unit in ("documents", "tokens")
        }
        documents = TokenStream(job.output, "train").documents()
        texts = (tokenizer.decode(ids[:CHARACTERS].tolist()) for ids in documents)
        return {**counts, "vocab_size": manifest["vocab_size"], **preview_skipped(job.output), **preview(texts)}

    def checks(self) -> tuple[Check, ...]:
        return (IDS_IN_RANGE, NO_LEAK) if self.validation else (IDS_IN_RANGE,)

    def run_checks(self, job: Job) -> CheckResults:
        from marin_assets.data.cache_checks import count_shared_documents, id_range
        from marin_assets.data.token_cache import TokenStream, read_manifest

        manifest = read_manifest(job.output)
        streams = {split: TokenStream(job.output, split) for split in manifest["splits"]}
        lows, highs = zip(*map(id_range, streams.values()), strict=True)
        low, high, size = min(lows), max(highs), manifest["vocab_size"]
        results = IDS_IN_RANGE.result(low >= 0 and high < size, f"ids run from {low:,} to {high:,}, of {size:,} tokens")
        if "validation" not in streams:
            return results | (NO_LEAK.result(True, "the dataset has no validation split") if self.validation else {})
        shared, total = (
            count_shared_documents(streams["train"], streams["validation"]),
            streams["validation"].num_documents,
        )
        return results | NO_LEAK.result(
            not shared, f"{shared:,} of {total:,} validation documents are in the training split"
        )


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
    check_name(name)
    raw_name = "raw/" + name.split("/", 1)[-1] + ("-download" if name.startswith("raw/") else "")
    fields = corpus.source_fields(source, raw_name, version, reading)
    brought_along = {
        written: held_out
        for written, part in zip(corpus.as_parts(source, "source"), fields["source"], strict=True)
        if (held_out := corpus.split_of(written, "validation") or corpus.split_of(part, "validation"))
    }
    wanted = brought_along if validation is None else corpus.as_parts(validation, "validation")
    recipe = Tokenize(
        **fields, tokenizer=corpus.path_text(tokenizer) if isinstance(tokenizer, os.PathLike) else tokenizer
    )
    parts = corpus.with_downloads(
        (brought_along.get(part) or corpus.split_of(part, "validation") or part for part in wanted),
        f"{raw_name}-validation",
        version,
        use="validation",
        sample_count=recipe.sample_count if recipe.counts_lines else None,
    )
    return make_handle(name, version, dataclasses.replace(recipe, validation=parts), resources)
