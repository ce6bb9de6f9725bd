"""The Hugging Face Hub: a repository as a source, identified by its commit, and downloads of its datasets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from marin_assets import storage
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.recipe import Job, Recipe
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import SourceState
from marin_assets.data.splits import choose_splits
from marin_assets.errors import MarinError, shorten_list
from marin_assets.fields import check_choice, check_integers, check_text_list, check_texts, reject, suggests_keywords
from marin_assets.globs import is_hidden, matching
from marin_assets.steps.preview import preview_folder

if TYPE_CHECKING:
    from marin_assets.data.hub import HubFile, Repository

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# `dclm-baseline-1.0` and `corpus.v2` end in a version, not in a file extension.
_FILE_EXTENSION = re.compile(r"\.(?!v\d+$)[A-Za-z][A-Za-z0-9]{0,7}$")
_COMMIT = re.compile(r"[0-9a-f]{40}")
SPLITS_FILE = "splits.json"


def is_repository_id(text: object) -> bool:
    return isinstance(text, str) and _HUB_ID.fullmatch(text) is not None


def is_commit(revision: str) -> bool:
    return _COMMIT.fullmatch(revision) is not None


def means_hub(text: object) -> bool:
    """Whether something that could also be a path means a Hub repository."""
    return is_repository_id(text) and _FILE_EXTENSION.search(str(text)) is None


@dataclass(frozen=True)
class HubSource:
    id: str
    type: Literal["dataset", "model"]
    revision: str | None = None
    role: str = ""

    @property
    def label(self) -> str:
        return f"{self.id} ({self.role})" if self.role else self.id

    def observe(self, known: SourceState | None, pinned: bool) -> SourceState:
        if self.revision and is_commit(self.revision):
            return SourceState(self.revision)
        if pinned and known:
            return known
        from marin_assets.data.hub import Repository

        return SourceState(Repository(self.id, self.type, self.revision).info().sha)


@dataclass(frozen=True, kw_only=True)
class _Download(Recipe):
    kind = "download"
    is_sharded = True
    needs_internet = True

    hf_id: str
    revision: str | None = None
    sample_count: int | None = None

    def __post_init__(self) -> None:
        if not is_repository_id(self.hf_id):
            reject("hf_id", self.hf_id, "a Hub dataset id such as 'roneneldan/TinyStories'")
        check_texts(self, "revision", optional=True)
        check_integers(self, "sample_count", optional=True)

    def sources(self) -> list[HubSource]:
        return [HubSource(self.hf_id, "dataset", self.revision)]

    def _repository(self, job: Job) -> "Repository":
        from marin_assets.data.hub import Repository

        return Repository(self.hf_id, "dataset", job.source(self.sources()[0]).identity)

    def _fetch(self, job: Job, files: Sequence["HubFile"]) -> None:
        from marin_assets.data.download import download
        from marin_assets.steps.sources.shared_files import fetch_once

        share, once = files[job.rank.index :: job.rank.count], partial(fetch_once, job)
        download(self._repository(job), share, job.output, self.sample_count, job.reporter("B"), once)

    def build(self, job: Job) -> dict[str, Any]:
        self.build_share(job)
        return {"commit": self._repository(job).revision, **preview_folder(job.output)}


@dataclass(frozen=True, kw_only=True)
class HubDownload(_Download):
    urls_glob: tuple[str, ...] = ()
    max_files: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text_list(self, "urls_glob")
        check_integers(self, "max_files", optional=True)

    def describe(self) -> str:
        return f"Files of the Hub dataset {self.hf_id}."

    def build_share(self, job: Job) -> None:
        repository = self._repository(job)
        repository.info()  # Unlike the listing, this fails within seconds if the Hub is unreachable.
        files = {file.name: file for file in repository.files()}
        visible = [name for name in files if not is_hidden(name)]
        wanted: set[str] = set()
        for pattern in self.urls_glob or ("**",):
            if not (found := matching(files if is_hidden(pattern) else visible, pattern)):
                examples = shorten_list(visible, 8)
                raise MarinError(f"urls_glob {pattern!r} matches no file of {self.hf_id}, which has {examples}")
            wanted.update(sorted(found)[: self.max_files])
        self._fetch(job, [files[name] for name in sorted(wanted)])


@dataclass(frozen=True, kw_only=True)
class HubSplits(_Download):
    """The splits that a step reads when it is given a Hub id. `splits.json` lists the files of each."""

    subset: str | None = None
    split: str | None = None
    """The split to train on, if not `train`."""
    use: str = "train"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_texts(self, "subset", "split", optional=True)
        check_choice(self, "use", ("train", "validation", "evaluation"))

    def describe(self) -> str:
        sample = f", the first {self.sample_count:,} documents of each file" if self.sample_count else ""
        return f"The Hub dataset {self.hf_id}{sample}."

    def build_share(self, job: Job) -> None:
        from marin_assets.data.download import stored_name

        repository = self._repository(job)
        card = found.to_dict() if (found := repository.info().card_data) else {}
        files = {file.name: file for file in repository.files()}
        splits = choose_splits(self.hf_id, list(files), card, self.use, self.subset, self.split)
        wanted = sorted({name for names in splits.values() for name in names})
        self._fetch(job, [files[name] for name in wanted])
        stored = {split: [stored_name(files[name], self.sample_count) for name in splits[split]] for split in splits}
        if job.rank.count == 1:
            storage.write_json(storage.join(job.output, SPLITS_FILE), stored)


@suggests_keywords
def hf_download(
    name: str,
    hf_id: str,
    revision: str | None = None,
    *,
    version: str,
    urls_glob: str | Sequence[str] | None = None,
    max_files: int | None = None,
    sample_count: int | None = None,
    resources: ResourceConfig | None = None,
) -> ArtifactStep[Any]:
    """Download files of a Hugging Face dataset, as they are at one commit.

    A step that is given a Hub id downloads it by itself. Use this function to choose the files yourself.

    Args:
        name: The artifact's name in the store, such as `"raw/stories"`.
        hf_id: The dataset's id on the Hub, such as `"roneneldan/TinyStories"`. A gated one needs `HF_TOKEN`.
        revision: A commit, tag or branch, by default the main branch. A dated version keeps the commit that it first
            resolved to.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        urls_glob: A glob such as `"data/*.parquet"`, or several. Each must match a file. By default all files but
            hidden ones.
        max_files: Keep only the first N files of each glob, in the order of their names.
        sample_count: Fetch only the first N documents of each Parquet, JSON Lines or text file. Other files come whole.
        resources: What to run on, by default the CPU. `ResourceConfig.with_cpu(replicas=4)` spreads the files over four
            workers.

    Returns:
        A handle to the files, under their names in the repository.

    Example:
        raw = hf_download("raw/stories", "roneneldan/TinyStories", version="2026.06.28", urls_glob="data/*.parquet")
        cache = tokenized("tokenized/stories", raw / "data/train-*", "openai-community/gpt2", "2026.06.28")
    """
    globs: Any = urls_glob
    recipe = HubDownload(
        hf_id=hf_id, revision=revision, urls_glob=globs, max_files=max_files, sample_count=sample_count
    )
    return make_handle(name, version, recipe, resources)
