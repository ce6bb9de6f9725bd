"""What each worker spends on comparing signatures, for `deduplicate` and `keep_top`, beside one machine's NumPy.

python benchmarks/comparison.py [--documents 1000000 10000000] [--workers 1 4 16] [--methods minhash exact top]

The signatures are made up. A fifth of the documents copy an earlier one anywhere, and a hundredth copy the very first.
Workers take turns, each round in a new process on one core, so the figures are CPU time and not wall time.
"""

import argparse
import math
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas  # noqa: F401  Arrow imports it on first use, which is start-up and not work.
import psutil
import pyarrow
import pyarrow.parquet

from marin_assets.data.curation.duplicates import ExactHash, MinHash
from marin_assets.data.curation.exchange import Worker
from marin_assets.data.curation.matching import Matching
from marin_assets.data.curation.selection import Selection
from marin_assets.data.curation.shards import write_table
from marin_assets.data.curation.signatures import Signatures, document_number
from marin_assets.data.curation.sorting import as_column, as_matrix

CAP_MB = 1024
TASK_DOCUMENTS, SHARE = 12_500, 0.1
METHODS = {"minhash": MinHash(0.8, 5), "exact": ExactHash(), "top": None}


class Cost(NamedTuple):
    seconds: float
    read_mb: float
    peak_mb: float
    result: Any


def _random(seeds: np.ndarray, salt: int, width: int = 1) -> np.ndarray:
    """A row of 64-bit numbers for each seed, by SplitMix64."""
    values = ((seeds[:, None] << 16) + np.arange(width, dtype=np.uint64) + (salt << 8)) * 0x9E3779B97F4A7C15
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


def _signatures(name: str, numbers: np.ndarray) -> dict[str, np.ndarray]:
    if (method := METHODS[name]) is None:
        return {"rank": np.hstack([_random(numbers, 0) % 600 / -100, _random(numbers, 1) / 2.0**64])}
    pages = np.where(numbers % 5 == 4, _random(numbers, 0)[:, 0] % (numbers // 5 + 1) * 5, numbers)
    pages[numbers % 100 == 3] = 0
    keys, sketch = _random(pages, 1, method.keys), _random(pages, 2, method.sketch_bytes // 8).view(np.uint8)
    if name == "minhash":  # A copy has a similarity of 0.9, and so shares 43% of its keys.
        own, noise = _random(numbers, 3, method.keys), _random(numbers, 4, method.sketch_bytes // 8).view(np.uint8)
        is_copy = (pages != numbers)[:, None]
        keys, sketch = np.where(is_copy & (own % 100 >= 43), own, keys), sketch ^ (is_copy & (noise < 26))
    return {"keys": keys, "sketch": sketch}


def write_signatures(folder: Path, name: str, documents: int) -> None:
    for task, start in enumerate(range(0, documents, TASK_DOCUMENTS)):
        numbers = np.arange(start, min(start + TASK_DOCUMENTS, documents), dtype=np.uint64)
        columns = {"id": [f"crawl/part-00000.jsonl#{number}" for number in numbers.tolist()]}
        columns |= {column: as_column(rows) for column, rows in _signatures(name, numbers).items()}
        write_table(str(folder / f"{task:06d}.parquet"), pyarrow.table(columns))


def _position(numbers: Any) -> Any:
    tasks, positions = divmod(numbers, document_number(1, 0))
    return tasks * TASK_DOCUMENTS + positions


def _checksum(later: np.ndarray, earlier: np.ndarray) -> int:
    return int((_random(later.astype(np.uint64), 0) * _random(earlier.astype(np.uint64), 1) >> 32).sum())


def take_turn(folder: Path, name: str, index: int, count: int, number: int) -> int | None:
    """One worker's round. The last gives its part of the result, which the step then applies as it writes."""
    files = [(document_number(task, 0), str(path)) for task, path in enumerate(sorted(folder.glob("*.parquet")))]
    starts, owners = np.array([start for start, _ in files], np.uint64), np.arange(len(files)) % count
    given = Worker(str(folder / "scratch"), index, count), Signatures(files[index::count], starts, owners)
    comparison = Matching(*given, method) if (method := METHODS[name]) else Selection(*given, SHARE, "score")
    if number < len(rounds := comparison.rounds()):
        return rounds[number]()
    if isinstance(comparison, Selection):
        return _position(comparison.last_kept()[2]) * (index == 0)
    found = ([_position(rows[column].to_numpy()) for column in ("later", "earlier")] for rows in comparison.matches())
    return sum(_checksum(*pair) for pair in found)


def on_one_machine(folder: Path, name: str, documents: int) -> int:
    """The peer: all signatures in memory, and each column of keys sorted by NumPy."""

    def load(column: str, dtype: Any) -> np.ndarray:
        array = None
        for task, path in enumerate(sorted(folder.glob("*.parquet"))):
            table = pyarrow.parquet.ParquetFile(path).read([column], use_threads=False)
            rows = as_matrix(table[column].combine_chunks(), dtype)
            if array is None:
                array = np.empty((documents, rows.shape[1]), dtype, "C" if column == "sketch" else "F")
            array[task * TASK_DOCUMENTS :][: len(rows)] = rows
        return array

    if (method := METHODS[name]) is None:
        return int(np.lexsort(load("rank", "<f8").T[::-1])[math.ceil(SHARE * documents) - 1])
    sketches, matches, positions = load("sketch", np.uint8), np.arange(documents), np.arange(documents)
    for keys in load("keys", "<u8").T:
        order = np.argsort(keys, kind="stable")
        is_first = np.concatenate([[True], np.diff(keys[order]) != 0])
        for before in (np.maximum.accumulate(np.where(is_first, positions, 0)), positions - 1):
            later, earlier = order[~is_first], order[before[~is_first]]
            later, earlier = later[is_new := earlier < matches[later]], earlier[is_new]
            is_copy = (sketches[later] == sketches[earlier]).sum(axis=1) >= method.min_agreement
            matches[later[is_copy]] = earlier[is_copy]
    return _checksum(copies := np.flatnonzero(matches != positions), matches[copies])


def _measured(function: Callable[..., Any], *arguments: Any) -> Cost:
    seconds, read = time.process_time(), psutil.Process().io_counters().read_chars
    result = function(*arguments)
    read = psutil.Process().io_counters().read_chars - read
    return Cost(time.process_time() - seconds, read / 2**20, resource.getrusage(0).ru_maxrss / 2**10, result)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *arguments).result()


def compare(folder: Path, name: str, documents: int, counts: list[int]) -> None:
    def show(side: object, workers: list[list[Cost]]) -> float:
        seconds = [sum(cost.seconds for cost in worker) for worker in workers]
        read = max(sum(cost.read_mb for cost in worker) for worker in workers)
        peak = max(cost.peak_mb for worker in workers for cost in worker)
        stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / documents
        figures = f"{max(seconds):.1f} | {sum(seconds):.1f} | {read:,.0f} | {peak:,.0f} | {stored:,.0f}"
        print(f"| {name} | {documents:,} | {side} | {figures} |", flush=True)
        return peak

    in_new_process(write_signatures, folder, name, documents)
    show("NumPy", [[peer := in_new_process(on_one_machine, folder, name, documents)]])
    for count in counts:
        workers: list[list[Cost]] = [[] for _ in range(count)]
        while not workers[0] or workers[0][-1].result is None:
            for index, worker in enumerate(workers):
                worker.append(in_new_process(take_turn, folder, name, index, count, len(worker)))
        if show(count, workers) > CAP_MB:
            raise SystemExit(f"a worker took more than {CAP_MB} MB")
        if sum(worker[-1].result for worker in workers) != peer.result:
            raise SystemExit("the workers' result is not the peer's")
        shutil.rmtree(folder / "scratch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=list(METHODS))
    options = parser.parse_args()
    print("| Method | Documents | Workers | CPU seconds | Of all workers | MB read | Peak MB | Scratch bytes each |")
    print("|---" * 8 + "|")
    for name in options.methods:
        for documents in options.documents:
            with tempfile.TemporaryDirectory() as folder:
                compare(Path(folder), name, documents, options.workers)


if __name__ == "__main__":
    main()
