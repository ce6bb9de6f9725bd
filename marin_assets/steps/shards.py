"""The shards of a `@step`: each writes into a folder of its own, and their files are then moved together.

In one shared folder, two shards could write the same file unnoticed, and a disk would not behave as a bucket does.
Whatever moment an attempt ends at, the next can go on from what it left.
"""

import dataclasses
import pathlib
from collections.abc import Callable

from marin_assets import storage
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import count_processes
from marin_assets.artifacts.store.output_files import close_files_under, hash_large_files
from marin_assets.errors import MarinError
from marin_assets.globs import is_junk_file
from marin_assets.steps.context import StepContext, reporting_context
from marin_assets.steps.shard_report import Reporter, ShardReport, read_report

SHARDS_FOLDER = ".marin-shards"
_ADVICE = "Give each shard's files names of their own, such as f'part-{context.shard}.jsonl'."


class Shards:
    def __init__(self, job: Job) -> None:
        self._job, self._root = job, storage.join(job.output, SHARDS_FOLDER)
        self.count = count_processes(job.resources)
        # Work that was divided by another number is of no use, so the number is part of each name.
        self._folders = [storage.join(self._root, f"{shard}-of-{self.count}") for shard in range(self.count)]

    def run(self, shard: int, write: Callable[[Job, StepContext], None]) -> None:
        """Call `write` with the shard's folder as the job's output, unless an earlier attempt has finished it."""
        folder = self._folders[shard]
        earlier = read_report(path := f"{folder}.json")
        reporter = Reporter(
            earlier or ShardReport(),
            path,
            lambda progress: self._job.report(dataclasses.replace(progress, share=shard)),
        )
        if earlier is None:
            if shard == 0 and self._of_other_counts():
                print("the earlier attempt had another number of shards, so its work is not resumed")
            storage.remove(folder)
            reporter.save()
        if reporter.report.files is None:
            storage.make_folder(folder)
            try:
                write(dataclasses.replace(self._job, output=folder), reporting_context(shard, self.count, reporter))
                close_files_under(folder)
                hash_large_files(folder)
                reporter.report.files = [name for name in storage.list_files(folder) if not is_junk_file(name)]
            finally:
                reporter.save()
        if self.count > 1:
            reporter.show()

    def reports(self) -> list[ShardReport]:
        reports = storage.in_parallel(self._root, lambda folder: read_report(f"{folder}.json"), self._folders)
        if unfinished := [shard for shard, report in enumerate(reports) if report is None or report.files is None]:
            raise MarinError(f"shard {unfinished[0]} has not finished, or its work was deleted. Run again.")
        return list(filter(None, reports))

    def merge(self) -> None:
        output, sources = self._job.output, self._sources()
        # A report stands for its files, so it goes first.
        for path in sorted(self._of_other_counts(), key=lambda path: not path.endswith(".json")):
            storage.remove(path)
        present = storage.list_files(output)
        stale = [name for name in present if name not in sources and not name.startswith(f"{SHARDS_FOLDER}/")]
        storage.in_parallel(output, lambda name: storage.remove_file(storage.join(output, name)), stale)
        storage.remove_empty_folders(output)

        def move(name: str) -> None:
            if sources[name].removeprefix(f"{output}/") in present:
                storage.move(sources[name], storage.join(output, name))
            elif name not in present:
                raise MarinError(f"{name} was deleted after its shard had finished")

        storage.in_parallel(output, move, sources)

    def _sources(self) -> dict[str, str]:
        """Where each file of the artifact was written. Several shards may write one, if they agree on every byte."""
        writers: dict[str, int] = {}
        for shard, report in enumerate(self.reports()):
            for name in report.files or ():
                if name.split("/")[0] == SHARDS_FOLDER:
                    raise MarinError(f"the step wrote {name}, a name that the store keeps for itself")
                first = writers.setdefault(name, shard)
                if first != shard and self._hash(first, name) != self._hash(shard, name):
                    raise MarinError(f"shards {first} and {shard} both wrote {name}, with different content. {_ADVICE}")
        for name, shard in writers.items():
            for parent in writers.keys() & map(str, pathlib.PurePosixPath(name).parents):
                raise MarinError(
                    f"{parent} is a file in shard {writers[parent]} and a folder in shard {shard}. {_ADVICE}"
                )
        return {name: storage.join(self._folders[shard], name) for name, shard in writers.items()}

    def _hash(self, shard: int, name: str) -> str:
        """An earlier attempt may have moved the file already."""
        return storage.hash_once(storage.locate(self._folders[shard], name) or storage.join(self._job.output, name))

    def _of_other_counts(self) -> list[str]:
        paths = (storage.join(self._root, name) for name in storage.children(self._root) if not name.startswith("."))
        return [path for path in paths if path.removesuffix(".json") not in self._folders]
