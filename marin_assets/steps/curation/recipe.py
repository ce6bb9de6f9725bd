"""What all curation steps have in common: passes over the source, and the files that they write."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from marin_assets import storage
from marin_assets.artifacts.graph.checks import Check, CheckResults
from marin_assets.artifacts.graph.handle import ArtifactStep, make_handle
from marin_assets.artifacts.graph.recipe import Job, Progress
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.data.curation.documents import COUNTS_FILE, KEPT, Processor
from marin_assets.data.reading import Reading
from marin_assets.data.tasks import PROGRESS_FOLDER
from marin_assets.errors import ConfigError
from marin_assets.fields import check_texts, reject
from marin_assets.steps.cores import usable_cores
from marin_assets.steps.curation.funnel import finish
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.corrections import FIELD_CORRECTIONS
from marin_assets.steps.sources.origins import write_files_read

if TYPE_CHECKING:
    from marin_assets.data.curation.exchange import Worker
    from marin_assets.data.curation.passes import BatchFunction, Pass
    from marin_assets.data.curation.signatures import Comparison, Signatures, Signer

SOME_KEPT = Check("documents_kept", "The step keeps at least one document.", blocking=False)


@dataclass(frozen=True, kw_only=True)
class Curate(corpus.ReadsCorpus):
    kind = "documents"
    payload = corpus.WITHOUT_ORIGINS
    is_sharded = True
    corrections = (*corpus.ReadsCorpus.corrections, *FIELD_CORRECTIONS)
    cores = math.inf
    rounds = 3  # The first and the last are only for a file that several workers share.
    reads_markup: ClassVar[bool] = False

    @property
    def scratch_folder(self) -> str:
        return PROGRESS_FOLDER

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        """Load what it takes to process documents. The result runs in several processes, until `cleanup` closes."""
        raise NotImplementedError

    def action(self) -> str:
        """What it does to the documents of its source, for `describe`."""
        raise NotImplementedError

    def describe(self) -> str:
        return f"The documents of {corpus.describe_parts(self.source)}, {self.action()}."

    def processes(self, job: Job) -> int:
        return usable_cores(job)

    def pass_over(
        self, job: Job, name: str, parts: Sequence[corpus.Part], reading: Reading, *, all_splits: bool = False
    ) -> "Pass":
        from marin_assets.data.curation.passes import Pass

        return Pass(
            name=name,
            folder=job.output,
            files=corpus.resolve_files(parts, job, reading, all_splits=all_splits),
            reading=reading,
            markup=self.reads_markup,
            cores=self.processes(job),
            report=_reporter(job, "documents" if name == "documents" else "signatures"),
        )

    def corpora(self, job: Job) -> list["Pass"]:
        """A pass over each corpus that it reads. The last is over its source."""
        return [self.pass_over(job, "documents", self.source, self)]

    def _processor(self, job: Job, corpora: Sequence["Pass"], cleanup: ExitStack) -> Processor:
        return self.processor(job, cleanup)

    def _write(self, job: Job, corpora: Sequence["Pass"]) -> list[dict[str, Any]]:
        from marin_assets.data.curation.assembly import storing_batches
        from marin_assets.data.curation.shards import to_output

        def prepare() -> "BatchFunction":
            process = self._processor(job, corpora, cleanup)
            return lambda batch: to_output(batch, process(batch) if batch.documents else [])

        with ExitStack() as cleanup:
            tasks = storing_batches(corpora[-1]).run(prepare, job.rank.index, job.rank.count)
        return [shard for task in tasks for shard in task]

    def _write_share(self, job: Job, corpora: Sequence["Pass"]) -> None:
        documents = sum(shard["documents"] for shard in self._write(job, corpora))
        print(f"worker {job.rank.index + 1} of {job.rank.count} has processed {documents:,} documents")

    def _share_rounds(self, job: Job, corpora: Sequence["Pass"]) -> list[Callable[[], None]]:
        return [partial(self._write_share, job, corpora)]

    def build_share(self, job: Job) -> bool:
        from marin_assets.data.curation.assembly import assemble
        from marin_assets.data.curation.large_files import LargeFiles

        large = [LargeFiles(each, job.rank.count) for each in self.corpora(job)]
        if (is_measured := any(files.parts for files in large)) and not job.round:
            for files in large:
                files.measure(job.rank.index)
            return False
        rounds = self._share_rounds(job, corpora := [files.shared() for files in large])
        rounds += [partial(assemble, corpora[-1], job.rank.index, job.rank.count)] if corpora[-1].pieces else []
        rounds[job.round - is_measured]()
        return job.round - is_measured == len(rounds) - 1

    def build(self, job: Job) -> dict[str, Any]:
        from marin_assets.data.shared_tasks import collect_shards

        corpora, folders = self.corpora(job), ("train", "validation") if self.has_splits else (KEPT,)
        collect_shards(corpora[-1].log)
        summary = finish(job, self._write(job, corpora), self.source, folders)
        write_files_read(corpora[-1].files, job)
        return summary

    def checks(self) -> tuple[Check, ...]:
        return (SOME_KEPT,)

    def run_checks(self, job: Job) -> CheckResults:
        counts = storage.read_json(storage.join(job.output, COUNTS_FILE))
        return SOME_KEPT.result(counts["kept"] > 0, f"it keeps {counts['kept']:,} of {counts['read']:,} documents")


@dataclass(frozen=True, kw_only=True)
class TwoPassCurate(Curate):
    """A step whose first pass computes a signature of every document, for the second to compare."""

    rounds = Curate.rounds + 3

    def signer(self) -> "Signer":
        raise NotImplementedError

    def comparison(self, worker: "Worker", signatures: "Signatures") -> "Comparison":
        raise NotImplementedError

    def _signed(self, job: Job, corpora: Sequence["Pass"]) -> "Comparison":
        """Sign what is left of this worker's documents."""
        from marin_assets.data.curation.exchange import Worker
        from marin_assets.data.curation.signatures import Signatures

        # An interrupted run resumes by this name.
        source = dataclasses.replace(corpora[-1], name="noted", report=_reporter(job, "signatures"))
        signatures = Signatures.write([*corpora[:-1], source], self.signer(), job.rank.index, job.rank.count)
        scratch = storage.join(job.output, PROGRESS_FOLDER)
        return self.comparison(Worker(scratch, job.rank.index, job.rank.count, self.processes(job)), signatures)

    def _share_rounds(self, job: Job, corpora: Sequence["Pass"]) -> list[Callable[[], None]]:
        comparison = self._signed(job, corpora)
        return [*comparison.rounds(), partial(self._write_share, job, corpora)]

    def _processor(self, job: Job, corpora: Sequence["Pass"], cleanup: ExitStack) -> Processor:
        comparison = self._signed(job, corpora)
        for compare in comparison.rounds() if job.rank.count == 1 else ():
            compare()
        return comparison.processor(cleanup.enter_context(tempfile.TemporaryDirectory()))


def _reporter(job: Job, unit: str) -> Callable[[int, int, int], None]:
    return lambda done, files, documents: job.report(Progress(done, files, "files", {unit: f"{documents:,}"}))


def check_output_field(recipe: Any) -> None:
    check_texts(recipe, "key")
    if recipe.key in ("id", "text", "labelled_by"):
        reject("key", recipe.key, "a field other than id, text and labelled_by")


def curation_handle(
    recipe: type[corpus.ReadsCorpus],
    name: str,
    source: corpus.Sources,
    version: str,
    resources: ResourceConfig | None,
    reading: corpus.Options,
    **fields: Any,
) -> ArtifactStep[Any]:
    for part in corpus.as_parts(source, "source") if issubclass(recipe, Curate) else ():
        if isinstance(part, ArtifactStep) and corpus.split_of(part, "train"):
            raise ConfigError(f'{part} has two splits. Split last, or pass one of them, as `handle / "train"`.')
    read = corpus.source_fields(source, corpus.raw_name_of(name), version, reading)
    return make_handle(name, version, recipe(**read, **fields), resources)
