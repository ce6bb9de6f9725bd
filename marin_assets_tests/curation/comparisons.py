"""Comparing given signatures, with workers that take turns in this process."""

import tempfile

import numpy as np
import pyarrow

from marin_assets.data.curation.exchange import Worker
from marin_assets.data.curation.matching import Matching
from marin_assets.data.curation.shards import write_table
from marin_assets.data.curation.signatures import Signatures, document_number
from marin_assets.data.curation.sorting import as_column

TASK_DOCUMENTS = 100


def compared(folder, columns, make, workers, first_task=0):
    """Each worker's comparison after all its rounds. A document's id is its position."""
    total, files = len(next(iter(columns.values()))), []
    for task, start in enumerate(range(0, total, TASK_DOCUMENTS)):
        rows = range(total)[start : start + TASK_DOCUMENTS]
        table = pyarrow.table({"id": list(map(str, rows))} | {name: as_column(a[rows]) for name, a in columns.items()})
        write_table(path := f"{folder}/{task}.parquet", table)
        files.append((document_number(task, 0), path))
    starts, owners = np.array([number for number, _ in files], np.uint64), np.arange(len(files)) % workers
    comparisons = [
        make(Worker(str(folder), index, workers), Signatures(files[index::workers], starts, owners, first_task))
        for index in range(workers)
    ]
    for turns in zip(*(each.rounds() for each in comparisons), strict=True):
        for turn in turns:
            turn()
    return comparisons


def position_of(number):
    task, position = divmod(number, document_number(1, 0))
    return task * TASK_DOCUMENTS + position


def find_matches(keys, sketches, method, workers=1, first_task=0):
    """For each document the position of its match, or its own."""
    matches, columns = np.arange(len(keys)), {"keys": keys, "sketch": sketches}
    with tempfile.TemporaryDirectory() as folder:
        for each in compared(folder, columns, lambda *given: Matching(*given, method), workers, first_task):
            for found in each.matches():
                matches[list(map(position_of, found["later"].to_pylist()))] = list(map(int, found["id"].to_pylist()))
    return matches
