"""What the recipes of token caches share: their tokenizer, their summary and their checks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from marin_assets.artifacts.graph.checks import Check, CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.pointers import Pointer
from marin_assets.artifacts.graph.recipe import Correction, Job, Recipe
from marin_assets.artifacts.graph.sources import FileSource, Source, SourceState
from marin_assets.data.tasks import PROGRESS_FOLDER
from marin_assets.fields import reject
from marin_assets.steps.cores import limit_tokenizer_threads
from marin_assets.steps.preview import preview
from marin_assets.steps.sources.hub import HubSource, means_hub
from marin_assets.steps.sources.model_corrections import DECLARED_TOKENS, STOP_IDS
from marin_assets.steps.sources.prefetch import prefetch_tokenizer
from marin_assets.steps.sources.tokenizer_files import TokenizerFiles

if TYPE_CHECKING:
    from marin_assets.data.lost_text import LossCounter
    from marin_assets.data.tokenizer import Tokenizer

# Far more than a preview shows, so that a secret which starts inside it is whole when it is looked for.
_PREVIEW_TOKENS = 1 << 15

IDS_IN_RANGE = Check("ids_in_range", "Every token id is within the tokenizer's vocabulary.", blocking=True)
NO_LEAK = Check("validation_held_out", "No validation document is also in the training split.", blocking=False)


@dataclass(frozen=True, kw_only=True)
class WritesTokens(Recipe):
    kind = "tokens"
    corrections: ClassVar[tuple[Correction, ...]] = (DECLARED_TOKENS, STOP_IDS)
    is_sharded = True

    tokenizer: str | Pointer

    def __post_init__(self) -> None:
        if not isinstance(self.tokenizer, str | Pointer) or self.tokenizer == "":
            reject("tokenizer", self.tokenizer, "a Hub id, a folder or a handle")
        if isinstance(self.tokenizer, ArtifactStep) and self.tokenizer.recipe.kind == "documents":
            reject("tokenizer", self.tokenizer, "a step that has a tokenizer (the source comes before it)")

    @property
    def scratch_folder(self) -> str | None:
        return PROGRESS_FOLDER

    def tokenizer_sources(self) -> list[Source]:
        if not isinstance(self.tokenizer, str):
            return []
        if means_hub(self.tokenizer):
            return [HubSource(self.tokenizer, "model", role="tokenizer")]
        hint = (
            "A tokenizer is a folder with a tokenizer.json, or a Hub id with its owner, such as openai-community/gpt2."
        )
        folder = re.sub(r"(^|(?<=/))tokenizer\.json$", "", self.tokenizer) or "."
        wanted = TokenizerFiles(folder, ("tokenizer", "hf"))
        return [FileSource(folder, wanted, "tokenizer.json", role="tokenizer", hint=hint)]

    def prefetch(self, sources: Mapping[str, SourceState], cache: str) -> None:
        for source in self.tokenizer_sources():
            if isinstance(source, HubSource):
                prefetch_tokenizer(source.id, sources[source.label].identity)

    def load_tokenizer(self, job: Job) -> "Tokenizer":
        from marin_assets.data.tokenizer import Tokenizer

        limit_tokenizer_threads(job)
        if not isinstance(self.tokenizer, str):
            return Tokenizer.from_folder(job.path(self.tokenizer))
        state = job.source(self.tokenizer_sources()[0])
        if state.files:
            return Tokenizer.from_folder(state.location)
        from marin_assets.data.hub import Repository

        return Tokenizer.load(Repository(self.tokenizer, "model", state.identity).cached_file, self.tokenizer)

    def checks(self) -> tuple[Check, ...]:
        return IDS_IN_RANGE, NO_LEAK

    def run_checks(self, job: Job) -> CheckResults:
        from marin_assets.data.cache_checks import count_ids, count_shared_documents
        from marin_assets.data.token_cache import TokenStream, read_manifest

        manifest = read_manifest(job.output)
        streams = {split: TokenStream(job.output, split) for split in manifest["splits"]}
        (low, high, _), size = count_ids(streams.values()), manifest["vocab_size"]
        results = IDS_IN_RANGE.result(low >= 0 and high < size, f"ids run from {low:,} to {high:,}, of {size:,} tokens")
        if "validation" not in streams:
            return results | (NO_LEAK.result(True, "there is no validation split") if NO_LEAK in self.checks() else {})
        shared = count_shared_documents(streams["train"], validation := streams["validation"])
        message = f"{shared:,} of {validation.num_documents:,} validation documents are in the training split"
        return results | NO_LEAK.result(not shared, message)


def summarize(folder: str, manifest: dict[str, Any], losses: "LossCounter", dropped: int = 0) -> dict[str, Any]:
    from marin_assets.data.cache_checks import count_ids
    from marin_assets.data.lost_text import report_losses
    from marin_assets.data.token_cache import TokenStream

    counts = {
        f"{split}_{unit}": sum(shard[unit] for shard in shards)
        for split, shards in manifest["splits"].items()
        for unit in ("documents", "tokens")
    }
    streams, unknown = {split: TokenStream(folder, split) for split in manifest["splits"]}, 0
    if losses.unknown_id is not None:
        framed = 0 if "content" in manifest else sum(stream.num_documents for stream in streams.values())
        unknown = count_ids(streams.values(), losses.unknown_id).unknown - losses.unknown_in_framing(framed)
    counts |= report_losses(unknown, dropped, "the documents")
    documents = (streams["train"].document(number)[0] for number in range(streams["train"].num_documents))
    texts = (losses.tokenizer.decode(ids[:_PREVIEW_TOKENS].tolist()) for ids in documents)
    return {**counts, "vocab_size": manifest["vocab_size"], **preview(texts)}
