"""On a disk, each worker hashes its own files, and the process that puts them together reads none of them."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest

from marin_assets import ResourceConfig, StepContext, step, storage, tokenized
from marin_assets.artifacts.store.output_files import hash_files
from marin_assets.artifacts.store.record import content_mismatches
from marin_assets.data.cache_checks import count_ids
from marin_assets.data.cache_writer import CacheWriter
from marin_assets.data.token_cache import TokenStream
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.storage.stamps import settle
from marin_assets.storage.work_paths import LARGE_BYTES
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences

TWO = ResourceConfig.with_cpu(replicas=2)


@pytest.fixture
def hashed(monkeypatch):
    """The large files that were read for their hash."""
    paths, sha256 = [], storage.sha256

    def record(path):
        paths.extend([path] if os.path.getsize(path) >= LARGE_BYTES else [])
        return sha256(path)

    monkeypatch.setattr(storage, "sha256", record)
    return paths


@step
def parts(output, *, context: StepContext):
    Path(output, f"part-{context.shard}").write_bytes(bytes([context.shard]) * LARGE_BYTES)


@pytest.mark.usefixtures("quick_workers")
def test_each_shard_of_a_step_hashes_its_own_files(project, hashed):
    project.build(handle := parts(name="parts", version=VERSION, resources=TWO))
    assert sorted(Path(path).parent.name for path in hashed) == ["0-of-2", "1-of-2"]
    folder = project.folder(handle)
    assert not content_mismatches(folder.record().files, folder.path)
    assert storage.children(folder.private()) == ["attempts", "placed.json"]


@pytest.mark.usefixtures("quick_workers")
def test_a_token_cache_is_hashed_and_checked_without_reading_a_shard(project, hashed, small_tokenizer, monkeypatch):
    project.write("train.jsonl", jsonl(training := [f"{n} {text}" for n, text in enumerate(sentences(1500))]))
    project.write("valid.jsonl", jsonl([*sentences(500, seed=1), *training[:2]]))
    monkeypatch.setattr(TokenStream, "ids_of_shard", lambda *arguments: pytest.fail("a shard was read"))
    handle = tokenized("tokens", "train.jsonl", small_tokenizer, VERSION, validation="valid.jsonl", resources=TWO)
    project.build(handle)
    assert not [path for path in hashed if "/work/" in path]
    record = project.folder(handle).record()
    assert not content_mismatches(record.files, project.folder(handle).path)
    assert record.checks["validation_held_out"]["message"].startswith("2 of 502 ")


def test_a_shard_that_was_written_again_is_read_again(project, small_tokenizer):
    work = str(project.root / "a/dev/.marin/attempts/1/work")
    splits = {"train": {str(project.write("train.jsonl", jsonl(sentences(500)))): "train.jsonl"}}
    writer = CacheWriter(work, Tokenizer.from_folder(str(small_tokenizer)))
    writer.finish(splits, writer.write_share(splits))
    shard = Path(work, name := "train/00000-00000.tokens")
    assert storage.known_sha256(str(shard))
    assert count_ids([TokenStream(work, "train")]).highest < 320
    with shard.open("r+b") as file:
        file.write(np.uint16(999).tobytes())
    assert count_ids([TokenStream(work, "train")]).highest == 999
    assert hash_files(work)[name]["sha256"] == hashlib.sha256(shard.read_bytes()).hexdigest()


def test_a_note_does_not_pass_for_a_later_file_with_the_same_size_and_time(tmp_path):
    """Archives and `copy2` set a file's time, and a disk soon gives a deleted file's inode to another."""
    (work := tmp_path / "a/dev/.marin/attempts/1/work").mkdir(parents=True)
    for content in (b"a" * LARGE_BYTES, b"b" * LARGE_BYTES):
        settle()
        (work / "part").write_bytes(content)
        os.utime(work / "part", (0, 0))
        assert hash_files(str(work))["part"]["sha256"] == hashlib.sha256(content).hexdigest()
