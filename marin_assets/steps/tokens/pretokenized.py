"""`pretokenized`: a token cache that upstream Marin made, as one of ours."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import FileSource, Source
from marin_assets.errors import ConfigError
from marin_assets.fields import reject, suggests_keywords
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.download import hf_download
from marin_assets.steps.sources.hub import means_hub
from marin_assets.steps.tokens.recipe import WritesTokens, summarize
from marin_assets.steps.tokens.tokenized import download_name

if TYPE_CHECKING:
    from marin_assets.data.token_cache import TokenizedCache
    from marin_assets.data.tokenizer import Tokenizer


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

        def report(done: int, total: int) -> None:
            job.report(Progress(done, total, "parts"))

        root = job.source(self.sources()[0]).location if isinstance(self.source, str) else job.path(self.source)
        return import_share(root, job.output, tokenizer, report, job.rank.index, job.rank.count)

    def build_share(self, job: Job) -> None:
        self._import(job, self.load_tokenizer(job))

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.cache_files import seal

        tokenizer = self.load_tokenizer(job)
        return summarize(job.output, seal(job.output, tokenizer, self._import(job, tokenizer)), tokenizer)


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
        found = hf_download(download_name(name), found, revision, version=version)
    elif revision is not None:
        raise ConfigError(f"revision={revision!r} applies to a Hub dataset id, and the source is none")
    return make_handle(name, version, Pretokenized(source=found, tokenizer=corpus.path_text(tokenizer)), resources)
