"""What a download, curated documents and a checkpoint cost on MinIO. The token cache is in the cluster suite."""

import pytest

from marin_assets import LlamaConfig, hf_download, split_documents, storage, tokenized
from marin_assets_tests.cluster.conftest import bucket, minio  # noqa: F401
from marin_assets_tests.cluster.test_bucket_traffic import assert_sound, shares_of_payload
from marin_assets_tests.cluster.test_bucket_traffic import traffic as traffic
from marin_assets_tests.steps.test_train import checkpoint
from marin_assets_tests.support.large_files import content
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences


def test_a_download_is_written_once_and_a_second_one_is_copied_once(project, traffic, hub):
    hub.commit("org/corpus", {"train.jsonl": jsonl(sentences(20)), "weights.bin": content(0, "") * 8})
    first, second = (hf_download(name=f"raw/{name}", hf_id="org/corpus", version=VERSION) for name in "ab")
    project.build(first)
    project.build(second)
    assert shares_of_payload(traffic, project.folder(first)) == pytest.approx((1, 0), abs=0.05)
    assert shares_of_payload(traffic, project.folder(second)) == pytest.approx((0, 1), abs=0.05)
    assert_sound(project.folder(second))


def test_curated_documents_are_written_once_and_not_copied(project, traffic):
    project.write("texts.jsonl", jsonl([content(number, "")[:32].hex() * 9 for number in range(20_000)]))
    project.build(handle := split_documents("split", "texts.jsonl", VERSION, validation=0.5))
    folder = project.folder(handle)
    assert shares_of_payload(traffic, folder)[0] < 1.05
    assert traffic.bytes("copy") < 0.05 * folder.record().size
    assert not [each for each in traffic.requests if each.operation == "download" and "/validation/" in each.key]
    assert_sound(folder)


def test_a_checkpoint_is_neither_read_back_nor_copied(project, traffic, small_tokenizer):
    project.write("train.jsonl", jsonl(sentences(400)))
    cache = tokenized("tokenized/a", "train.jsonl", small_tokenizer, VERSION)
    model = LlamaConfig(max_seq_len=32, hidden_dim=128, intermediate_dim=512, num_heads=4, num_kv_heads=2, num_layers=1)
    saves = {"num_train_steps": 6, "checkpoint_every": 1, "keep_checkpoint_every": 4}
    project.build(handle := checkpoint({cache: 1}, model=model, seq_len=32, **saves))
    folder = project.folder(handle)
    assert shares_of_payload(traffic, folder)[1] < 0.05
    assert storage.children(storage.join(folder.path, "state")) == ["step-4", "step-6"]
    # The states that were replaced were never in the artifact's folder, and are gone.
    assert len({each.key for each in traffic.requests if "/.marin/objects/" in each.key}) == 4
    assert_sound(folder)
