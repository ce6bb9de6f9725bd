"""Cutting a task whose file is too large for one worker into pieces, which have the batches that one worker would make.

Where a batch ends, and the id of a document without one, depend on all records before it. So in a first round the
workers measure the records of the file's parts. From those measurements each can tell where any piece starts.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from marin_assets import storage
from marin_assets.data.curation import passes
from marin_assets.data.curation.documents import Decision
from marin_assets.data.curation.passes import Pass, Piece, weight_of
from marin_assets.data.curation.shards import read_corpus
from marin_assets.data.readers.parts import FilePart
from marin_assets.data.shared_tasks import cut_large_files
from marin_assets.data.tasks import PROGRESS_FOLDER

PART_BYTES = 1 << 25


class _Measurement(msgspec.Struct):
    weights: bytes
    """Of each record. The first part of a task also has those of the small files before the large one."""
    records: int
    """Those of the large file."""
    lines: int
    bad: list[tuple[int, int]]
    """The position of each bad record, and its line in the part."""


@dataclass(frozen=True)
class LargeFiles:
    corpus: Pass
    workers: int

    @cached_property
    def parts(self) -> dict[int, list[FilePart]]:
        return cut_large_files(self.corpus.tasks, self.corpus.reading, self.workers, PART_BYTES, 2 * PART_BYTES)

    def _path(self, task: int, number: int) -> str:
        return storage.join(self.corpus.folder, PROGRESS_FOLDER, self.corpus.name, f"{task:05d}-part-{number:05d}")

    def measure(self, index: int) -> None:
        """Measure a worker's share of the parts."""
        numbered = [(task, number, part) for task, parts in self.parts.items() for number, part in enumerate(parts)]
        for done, (task, number, part) in enumerate(own := numbered[index :: self.workers]):
            self.corpus.report(done, len(own), 0)
            if not storage.exists(path := self._path(task, number)):
                storage.write_bytes(path, msgspec.msgpack.encode(self._measure(task, part)))

    def _measure(self, task: int, part: FilePart) -> _Measurement:
        # A bad record fails the step in the next round, which knows its line.
        reading = dataclasses.replace(self.corpus.reading, skip_bad_records=True)
        *small, large = ({path: self.corpus.files[path]} for path in self.corpus.tasks[task])
        weights, bad, before = list[int](), list[tuple[int, int]](), 0
        for file in [large] if part.start else [*small, large]:
            before = len(weights)
            for item in read_corpus(file, reading, markup=self.corpus.markup, part=part if file is large else None):
                if isinstance(item, Decision):
                    bad.append((len(weights), item.document.origin[1]))
                weights.append(min(weight_of(item), passes.BATCH_CHARACTERS))
        return _Measurement(np.array(weights, "<u4").tobytes(), len(weights) - before, part.lines, bad)

    def shared(self) -> Pass:
        """The pass with its pieces, once all parts are measured."""
        if not self.parts:
            return self.corpus
        return dataclasses.replace(self.corpus, pieces={task: self._pieces(task) for task in self.parts})

    def _pieces(self, task: int) -> list[Piece]:
        contents = (storage.read_bytes(self._path(task, number)) for number in range(len(self.parts[task])))
        measurements = (msgspec.msgpack.decode(content, type=_Measurement) for content in contents)
        starts = list(_piece_starts(task, zip(self.parts[task], measurements, strict=True)))
        return [
            piece._replace(records=starts[after][0] - position if after < len(starts) else None)
            for after, (position, piece) in enumerate(starts, start=1)
        ]


def _piece_starts(task: int, parts: Iterable[tuple[FilePart, _Measurement]]) -> Iterator[tuple[int, Piece]]:
    """For each part in which a batch starts: a piece from there, and how many of the task's records come before it."""
    held = position = documents = lines = records = 0
    for number, (part, measured) in enumerate(parts):
        weights = np.frombuffer(measured.weights, "<u4").astype(np.int64)
        for bad, line in measured.bad:  # The line is one of a bad record's fields, so its digits count.
            weights[bad] += len(str(lines + line)) - len(str(line))
        totals = held + np.cumsum(weights)
        ends, batch_start = [] if held else [0], 0
        while (last := int(totals.searchsorted(batch_start + passes.BATCH_CHARACTERS))) < len(totals):
            ends.append(last + 1)
            batch_start = int(totals[last])
        if ends and (skip := ends[0]) < len(weights):
            start = documents + skip - sum(bad < skip for bad, _ in measured.bad)
            rest = FilePart(part.start, None, lines, records) if number else None
            yield position + skip, Piece(task, number, start, rest, skip, size=PART_BYTES)
        held += int(weights.sum()) - batch_start
        position, documents = position + len(weights), documents + len(weights) - len(measured.bad)
        lines, records = lines + measured.lines, records + measured.records
