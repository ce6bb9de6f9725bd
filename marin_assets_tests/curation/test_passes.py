import errno
import os

import pytest

from marin_assets import MarinError, storage
from marin_assets.data.curation import passes
from marin_assets.data.curation.documents import Decision, removed
from marin_assets.data.curation.shards import to_output
from marin_assets.data.reading import Reading
from marin_assets_tests.curation.corpora import random_texts, rows
from marin_assets_tests.support.text import jsonl


def halve(batch):
    return to_output(
        batch, [Decision(each) if len(each.text) % 2 else removed(each, "even") for each in batch.documents]
    )


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "BATCH_CHARACTERS", 5000)
    files = {str(tmp_path / f"{number}.jsonl"): f"{number}.jsonl" for number in range(3)}
    for number, path in enumerate(files):
        storage.write_bytes(
            path, (jsonl(random_texts(50, seed=number)) + "broken\n" + jsonl(random_texts(50))).encode()
        )

    def run(name, process=halve, cores=1, share=(0, 1)):
        sizes, folder = {"task_bytes": 1, "shard_characters": 20_000}, tmp_path / name
        reading = Reading(skip_bad_records=True)
        corpus_pass = passes.Pass(name="a", folder=str(folder), files=files, reading=reading, cores=cores, **sizes)
        corpus_pass.run(lambda: process, *share)
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.parquet")}

    return run


def test_the_shards_are_the_same_for_any_cores_and_workers(run, tmp_path):
    expected = run("one")
    assert len(expected) > 12
    assert run("cores", cores=3) == expected
    assert [run("workers", share=(index, 2)) == expected for index in range(2)] == [False, True]
    found = rows(tmp_path / "one/data") + rows(tmp_path / "one/removed")
    assert sorted(row["id"] for row in found) == sorted(f"{f}.jsonl#{n + 1}" for f in range(3) for n in range(101))


def test_a_full_disk_keeps_the_finished_shards(run, monkeypatch):
    expected, written, write_table = run("unbroken"), [], passes.write_table

    def fill_up_once(path, table):
        written.append(path)
        if path.endswith("data/00001-00002.parquet") and written.count(path) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_table(path, table)

    monkeypatch.setattr(passes, "write_table", fill_up_once)
    with pytest.raises(OSError, match="No space"):
        run("resumed")
    assert run("resumed") == expected
    assert len(written) - len(set(written)) <= 2


def test_a_process_that_dies_fails_the_pass(run):
    with pytest.raises(MarinError, match="one of its processes died"):
        run("a", lambda batch: os._exit(9), cores=2)
