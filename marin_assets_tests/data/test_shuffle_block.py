"""The order that `shuffle_block` gives, and what reading it from a bucket takes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

from marin_assets import AdamConfig, storage
from marin_assets.data import batches as batches_module
from marin_assets.data.block_cache import BlockCache
from marin_assets.data.masked_cache import write_masked_cache
from marin_assets.data.mixture import SPAN_BLOCKS, Mixture, position_of
from marin_assets.data.token_cache import FORMAT, INDEX_TYPE, MANIFEST_FILE
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.training.config import TrainingSettings
from marin_assets.training.data_settings import DataSettings, Stage
from marin_assets.training.stages import BatchStage
from marin_assets.training.token_data import open_token_data

SEQ_LEN, BLOCK, BATCH = 4, 64, 128
SPAN = SPAN_BLOCKS * BLOCK


def order(size, block, epoch=0, seed=0):
    mixture = Mixture([size], [(0, [1])], seed, {0: block} if block else None)
    return [mixture.draw(epoch * size + number)[1] for number in range(size)]


@pytest.mark.parametrize(
    ("size", "block"), [(1, 1), (1, 64), (7, 1), (100, 1000), (129, 2), (256, 64), (1000, 7), (2177, 17), (5000, 35)]
)
def test_an_epoch_has_each_window_once_and_can_be_followed_backwards(size, block):
    for epoch in (0, 1):
        drawn = order(size, block, epoch)
        assert sorted(drawn) == list(range(size))
        assert [position_of(index, size, 0, 0, epoch, block) for index in drawn] == list(range(size))


def test_both_orders_stay_as_released():
    assert order(1000, None)[:6] == [930, 449, 749, 409, 100, 420]
    assert order(10_001, 40)[4000:4008] == [7683, 1985, 1986, 1987, 5694, 5695, 5696, 6395]


@pytest.mark.parametrize(("size", "block"), [(100, 1000), (3 * SPAN + 5, BLOCK)])
def test_epochs_and_seeds_differ(size, block):
    assert len({tuple(each) for each in (order(size, block), order(size, block, 1), order(size, block, seed=1))}) == 3


def test_a_span_mixes_whole_blocks_from_anywhere():
    blocks = np.array(order(4 * SPAN, BLOCK)).reshape(4, SPAN) // BLOCK
    assert [len(set(span)) for span in blocks] == [SPAN_BLOCKS] * 4
    assert all(np.ptp(span) > 3 * SPAN_BLOCKS for span in blocks)
    assert min(len(set(batch)) for batch in blocks.reshape(-1, BATCH)) > 16


@pytest.fixture
def bucket():
    yield "memory://blocks"
    storage.remove("memory://blocks")


def counting_cache(path, tokens, bos_id=None):
    """Each id is its own place."""
    storage.write_bytes(f"{path}/train/0.tokens", np.arange(tokens, dtype="<u4").tobytes())
    storage.write_bytes(f"{path}/train/0.index", np.array([(tokens, tokens)], INDEX_TYPE).tobytes())
    shards = [{"name": "train/0", "documents": 1, "tokens": tokens, "bytes": tokens}]
    manifest = {"format": FORMAT, "dtype": "<u4", "bos_id": bos_id, "eos_id": 9, "splits": {"train": shards}}
    storage.write_json(f"{path}/{MANIFEST_FILE}", manifest)
    return path


def opened(datasets, batch_size=BATCH, batch_stages=(), block=BLOCK, **data):
    settings = TrainingSettings(
        optimizer=AdamConfig(), batch_size=batch_size, batch_stages=batch_stages, seq_len=SEQ_LEN
    )
    return open_token_data(
        DataSettings(datasets=datasets, num_train_epochs=1, shuffle_block=block, **data), settings, str
    )


def chat_cache(path, tokenizer):
    chats = [([n, n + 1, n + 2], [False, True, True]) for n in range(41)]
    write_masked_cache(path, Tokenizer.from_folder(str(tokenizer)), "chats", {"train": chats})
    return path


@pytest.mark.parametrize("hosts", [1, 2, 8])
def test_any_number_of_hosts_reads_the_schedules_rows(bucket, small_tokenizer, hosts):
    long, short = counting_cache(f"{bucket}/long", 1803), counting_cache(f"{bucket}/short", 41, bos_id=10)
    chats = chat_cache(f"{bucket}/chats", small_tokenizer)
    data = opened({long: 3, short: 2, chats: 1}, 16, (BatchStage(4, 40),), 48, stages=(Stage(8, {long: 1}),))
    assert (data.schedule.plan.blocks, data.warnings) == ({long: 48, short: 48}, [])
    for number in range(data.schedule.steps):
        shares = np.arange(data.schedule.draws.batch_size(number)).reshape(hosts, -1).tolist()
        parts = [data.batches(number, rows) for rows in shares]
        expected = [data.batches.sources[name][index] for name, index in data.schedule.rows(number)]
        for name in ("inputs", "targets", "segments", "weights"):
            found = np.concatenate([part[name] for part in parts])
            np.testing.assert_array_equal(found[: len(expected)], [row[name] for row in expected], strict=True)
            assert not found[len(expected) :].any()
    assert len(expected) < len(found)


def test_chats_keep_their_order_with_a_warning(bucket, small_tokenizer):
    plain, blocked = (opened({chat_cache(bucket, small_tokenizer): 1}, 8, block=block) for block in (None, BLOCK))
    assert plain.schedule.rows(0) == blocked.schedule.rows(0)
    assert "shuffle_block changes nothing" in blocked.warnings[0]


@pytest.mark.parametrize(
    ("hosts", "cached_bytes", "rows_in_request"), [(1, 1 << 30, BLOCK), (8, 1 << 30, 4), (32, 1 << 30, 4), (1, 1000, 4)]
)
def test_a_host_fetches_only_what_it_uses_and_in_large_pieces(
    bucket, monkeypatch, hosts, cached_bytes, rows_in_request
):
    monkeypatch.setattr(batches_module, "CACHED_BYTES", cached_bytes)
    data, sizes, read = opened({counting_cache(bucket, 4 * SPAN * SEQ_LEN): 1}), [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda *call: sizes.append(len(content := read(*call))) or content)
    own, steps = range(BATCH - BATCH // hosts, BATCH), range(SPAN // BATCH)
    with ThreadPoolExecutor(4) as pool:
        rows = sum(len(batch["inputs"]) for batch in pool.map(lambda number: data.batches(number, own), steps))
    assert len(sizes) <= rows // rows_in_request + 1  # The first window wraps around, and so takes two.
    assert sum(sizes) // 4 <= rows * SEQ_LEN + len(sizes)


def test_the_cache_keeps_the_latest_blocks_and_no_failure():
    asked, fails = [], threading.Event()

    def read(number):
        if fails.is_set():
            raise OSError("gone")
        return asked.append(number) or np.array([number])

    cache = BlockCache(read, capacity=2)
    assert [cache[number][0] for number in (1, 2, 1, 3, 1, 2)] == [1, 2, 1, 3, 1, 2]
    assert asked == [1, 2, 3, 2]
    fails.set()
    with pytest.raises(OSError, match="gone"):
        cache[4]
    fails.clear()
    assert cache[4][0] == 4


def test_s3_has_connections_for_all_readers_unless_the_user_says_otherwise(monkeypatch):
    def options(**own):
        monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True, "config_kwargs": own})
        return storage.filesystem("s3://never-asked").config_kwargs

    assert options(read_timeout=7) == {"max_pool_connections": 256, "read_timeout": 7}
    assert options(max_pool_connections=3) == {"max_pool_connections": 3}
