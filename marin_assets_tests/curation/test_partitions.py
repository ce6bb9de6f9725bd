"""Partitioned comparisons, beside plain ones that see all documents at once."""

import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest

from marin_assets import MarinError
from marin_assets.data.curation import exchange, selection, signatures, sorting
from marin_assets_tests.curation.comparisons import TASK_DOCUMENTS, compared, find_matches, position_of


@pytest.fixture
def small_batches(monkeypatch):
    """So that buckets and documents reach over the ends of batches."""
    monkeypatch.setattr(sorting, "_ROWS_AT_ONCE", 37)
    monkeypatch.setattr(signatures, "_ROWS_AT_ONCE", 70)
    monkeypatch.setattr(exchange, "_RANGE_BYTES", 2000)
    monkeypatch.setattr(selection, "_STRIDE", 8)


def plain_matches(keys, sketches, min_agreement, originals):
    matches = list(range(len(keys)))
    for column in keys.T.tolist():
        buckets = {}
        for position, key in enumerate(column):
            bucket = buckets.setdefault(key, [])
            for earlier in bucket[:1] + bucket[-1:] if position >= originals else ():
                if (sketches[earlier] == sketches[position]).sum() >= min_agreement:
                    matches[position] = min(matches[position], earlier)
            if position < originals or not originals:
                bucket.append(position)
    return matches


@pytest.mark.parametrize("first_task", [0, 2])
@pytest.mark.parametrize(("columns", "workers"), [(1, 1), (1, 3), (3, 1), (3, 2), (3, 7)])
def test_any_number_of_workers_finds_the_matches_of_a_plain_comparison(small_batches, columns, workers, first_task):
    generator = np.random.default_rng(columns)
    keys = generator.zipf(1.3, (550, columns)).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    sketches = generator.integers(0, 2, (550, 8), np.uint8)
    expected = plain_matches(keys, sketches, 5, first_task * TASK_DOCUMENTS)
    assert 80 < np.sum(np.arange(550) != expected) < 500
    method = SimpleNamespace(keys=columns, min_agreement=5)
    assert find_matches(keys, sketches, method, workers, first_task).tolist() == expected


@pytest.mark.parametrize("workers", [1, 3, 7])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_any_number_of_workers_finds_the_last_of_the_best(tmp_path, small_batches, workers, is_sorted):
    ranks = np.random.default_rng(0).choice([-1.0, -0.0, 0.0, 2.5], (555, 2))
    ranks = ranks[np.argsort(ranks[:, 0])] if is_sorted else ranks
    order = np.lexsort(ranks.T[::-1])
    last = compared(tmp_path, {"rank": ranks}, lambda *given: selection.Selection(*given, 1, "score"), workers)[-1]
    for share in [number / 100 for number in range(1, 101)] + [1e-9]:
        *_, number = selection.Selection(last.worker, last.signatures, share, "score").last_kept()
        assert position_of(number) == order[math.ceil(Fraction(str(share)) * 555) - 1]


def test_a_file_that_is_cut_short_is_an_error_to_its_reader_and_is_written_again(tmp_path):
    ranks = {"rank": np.random.default_rng(0).random((200, 2))}
    first, second = compared(tmp_path, ranks, lambda *given: selection.Selection(*given, 0.5, "score"), 2)
    expected = second.last_kept()
    (tmp_path / "2-workers/ranks-00000").write_bytes(b"")
    with pytest.raises(MarinError, match="ranks-00000 is cut short"):
        second.last_kept()
    first.rounds()[0]()
    assert second.last_kept() == expected


def test_a_sort_that_does_not_fit_says_where_it_was(monkeypatch):
    monkeypatch.setattr(sorting, "MEGABYTES_PER_THREAD", 1)
    tables = [pyarrow.table({"text": ["a" * 2_000_000]})]
    with (
        pytest.raises(MarinError, match=r"cannot sort in .*marin-sort"),
        sorting.sorter(1) as sort,
    ):
        list(sort(tables, "text"))
