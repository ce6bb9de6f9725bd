import errno
import os

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_assets import MarinError, TokenizedCache, storage
from marin_assets.data import cache_writer
from marin_assets.data.cache_writer import CacheWriter
from marin_assets.data.reading import Reading
from marin_assets.data.token_cache import TokenStream
from marin_assets.data.tokenizer import Tokenizer
from marin_assets_tests.support.text import jsonl, sentences


@pytest.fixture(scope="module")
def tokenizer(small_tokenizer):
    return Tokenizer.from_folder(str(small_tokenizer))


def write_cache(folder, tokenizer, files, **options):
    paths = [f"{folder}-{number}.jsonl" for number in range(len(files))]
    for path, texts in zip(paths, files, strict=True):
        storage.write_bytes(path, jsonl(texts).encode())
    CacheWriter(str(folder), tokenizer, **options).write({"train": {path: path for path in paths}})
    return TokenizedCache.open(folder)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.text(), max_size=8), max_size=4), st.integers(1, 60), st.integers(1, 200))
def test_any_documents_round_trip_through_any_sharding(tokenizer, files, shard_tokens, task_bytes):
    files = [*files, ["the end"]]
    cache = write_cache("memory://caches/a", tokenizer, files, shard_tokens=shard_tokens, task_bytes=task_bytes)
    texts = [text for file in files for text in file]
    assert [tokenizer.decode(ids.tolist()) for ids in cache] == texts
    stream, joined = TokenStream("memory://caches/a", "train"), np.concatenate(list(cache))
    assert stream.end_of(len(texts)) == (len(joined), len("".join(texts).encode()))
    assert stream.tokens(-1, 2 * len(joined)).tolist() == np.roll(np.tile(joined, 2), 1).tolist()
    storage.remove("memory://caches")


@pytest.mark.parametrize(
    ("words", "added", "ids"),
    [(65_536, 0, [65_535]), (128_256, 0, [65_535, 65_536, 128_255]), (65_535, 3, [65_535, 65_537])],
)
def test_large_ids_round_trip(tmp_path, words, added, ids):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(words)}, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_tokens([f"w{words + i}" for i in range(added)])
    cache = write_cache(tmp_path / "cache", Tokenizer(backend, "w0"), [[" ".join(f"w{i}" for i in ids)]])
    assert cache[0].tolist() == [*ids, 0]


def test_indexing(tmp_path, tokenizer):
    cache = write_cache(tmp_path / "cache", tokenizer, [["a", "b"], ["c"]], reading=Reading(sample_count=1))
    assert (len(cache), tokenizer.decode(cache[np.int64(-1)])) == (2, "c")
    assert [tokenizer.decode(cache[index]) for index in (0.0, 1e0)] == ["a", "c"]
    with pytest.raises(TypeError):
        cache[0.5]
    with pytest.raises(IndexError):
        cache[2]
    with pytest.raises(MarinError, match="no split 'validation'"):
        TokenizedCache.open(tmp_path / "cache", "validation")
    with pytest.raises(MarinError, match="not a finished token cache"):
        TokenizedCache.open(tmp_path)


@pytest.mark.parametrize("name", ["00000-00001.tokens", "00000-00001.index"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 4)])
def test_a_damaged_shard_is_named_and_never_read_as_zeros(tmp_path, tokenizer, name, damage):
    opened_before = write_cache(tmp_path / "cache", tokenizer, [sentences(30)], shard_tokens=200)
    damage(tmp_path / "cache" / "train" / name)
    for read in (lambda: TokenizedCache.open(tmp_path / "cache"), lambda: list(opened_before)):
        with pytest.raises(MarinError, match=name):
            read()


def test_reading_a_document_reads_little_more_than_it(tmp_path, tokenizer, monkeypatch):
    cache = write_cache(tmp_path / "cache", tokenizer, [sentences(5000)])
    sizes, read_bytes = [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda *args: sizes.append(len(data := read_bytes(*args))) or data)
    assert 2 * len(cache[2500]) + 32 == sum(sizes)


def test_a_full_disk_keeps_the_finished_shards_and_the_result_is_the_same(tmp_path, tokenizer, monkeypatch):
    files, options = [sentences(40), sentences(40, seed=1)], {"shard_tokens": 300, "task_bytes": 1}
    write_cache(tmp_path / "unbroken", tokenizer, files, **options)
    written, write_shard = [], cache_writer.write_shard

    def fill_up_once(folder, name, *arguments):
        written.append(name)
        if written.count(name) == 1 and name == "train/00001-00001":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_shard(folder, name, *arguments)

    monkeypatch.setattr(cache_writer, "write_shard", fill_up_once)
    with pytest.raises(OSError, match="No space"):
        write_cache(tmp_path / "resumed", tokenizer, files, **options)
    with pytest.raises(MarinError, match="not a finished token cache"):
        TokenizedCache.open(tmp_path / "resumed")
    write_cache(tmp_path / "resumed", tokenizer, files, **options)
    assert len(written) == len(set(written)) + 1

    def contents(folder):
        return {name: (folder / name).read_bytes() for name in storage.list_files(str(folder))}

    assert contents(tmp_path / "resumed") == contents(tmp_path / "unbroken")
