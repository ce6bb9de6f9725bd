import gzip
import io
import json
import random
import socket

import pyarrow
import pyarrow.parquet
import pytest

from marin_assets import TokenizedCache, hf_download, tokenized
from marin_assets.data.download import download as download_files
from marin_assets.data.hub import Repository
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences

FILES = {
    ".gitattributes": "x",
    "README.md": "A dataset.",
    "data/train-0.jsonl": jsonl(sentences(50)),
    "data/train-1.jsonl": jsonl(sentences(30, seed=1)),
    "data/validation.jsonl": jsonl(sentences(10, seed=2)),
}


def download(version=VERSION, **options):
    return hf_download(name="raw/a", hf_id="org/corpus", version=version, **options)


def contents(project, handle):
    return {name: (project.path(handle) / name).read_text() for name in project.folder(handle).record().files}


def test_globs_and_a_pinned_revision(project, hub):
    commit = hub.commit("org/corpus", FILES)
    hub.commit("org/corpus", {"data/train-0.jsonl": "newer"})
    handle = download(revision=commit, urls_glob=["data/train-*", "*.md"])
    project.build(handle)
    assert contents(project, handle) == {name: FILES[name] for name in list(FILES)[1:4]}
    assert "'*.csv' matches no file" in project.error(download("dev", urls_glob=["data/*", "*.csv"]))


def test_a_calendar_version_keeps_its_commit_and_dev_follows_the_branch(project, hub):
    commit = hub.commit("org/corpus", FILES)
    project.build(download())
    project.build(download("dev"))
    hub.commit("org/corpus", {"new.txt": "new"})
    requests = hub.requests
    assert project.build(download()).cached == ["raw/a"]
    assert hub.requests == requests
    assert project.folder(download()).record().sources["org/corpus"].identity == commit
    project.build(download("dev"))
    assert contents(project, download("dev")) == {"new.txt": "new"}
    hub.repositories.clear()
    assert project.build(download("dev")).cached == ["raw/a"]


@pytest.mark.parametrize(
    "fault", ["page 2", "page 2 error", *(f"{kind} data/train-1.jsonl" for kind in ("cut", "short", "garbled"))]
)
def test_transient_errors_are_retried(project, hub, fault):
    hub.commit("org/corpus", FILES)
    hub.faults[fault] = 1
    project.build(download())
    assert hub.faults[fault] < 0
    assert contents(project, download()) == {name: FILES[name] for name in list(FILES)[1:]}


@pytest.mark.parametrize(("fault", "message"), [("page 2", "file list"), ("garbled README.md", "README.md")])
def test_persistent_errors_commit_nothing(project, hub, fault, message):
    hub.commit("org/corpus", FILES)
    hub.faults[fault] = 1000
    assert message in project.error(download())
    assert project.folder(download()).record() is None


def test_a_download_resumes_inside_a_file_and_at_its_first_commit(project, hub):
    name = "data/train-0.jsonl"
    hub.commit("org/corpus", FILES)
    hub.faults[f"stuck {name}"] = 2
    assert name in project.error(download(urls_glob=name))
    hub.commit("org/corpus", {name: "newer"})
    project.build(download(urls_glob=name))
    assert contents(project, download()) == {name: FILES[name]}
    assert hub.bytes_sent[name] == len(FILES[name])


def test_the_token_is_sent_and_not_stored(project, hub, monkeypatch):
    hub.commit("org/corpus", FILES)
    hub.token = "a-made-up-token"
    assert "HF_TOKEN" in project.error(download())
    monkeypatch.setenv("HF_TOKEN", hub.token)
    project.build(download())
    assert not any(hub.token in path.read_text() for path in (project.root / "store").rglob("*") if path.is_file())


def test_mistaken_ids_and_revisions(project, hub, small_tokenizer):
    hub.commit("org/corpus", FILES)
    assert "no revision 'v9'" in project.error(download(revision="v9"))
    project.write("my/data/a.txt", "text")
    assert "write ./my/data" in project.error(tokenized("tokenized/a", "my/data", small_tokenizer, VERSION))


def test_with_no_hub_in_reach_the_error_says_what_to_do(project, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")
        output = project.cli("run", "tinystories", status=1)
    assert "could not fetch the dataset roneneldan/TinyStories" in output
    assert "Check the network and HF_ENDPOINT" in output
    assert not (project.root / "store").exists()


def test_a_hub_id_adds_a_raw_asset_and_brings_validation_along(project, hub, small_tokenizer):
    hub.commit("org/corpus", FILES)
    hub.commit_folder("org/tokenizer", small_tokenizer, kind="model")
    handle = tokenized("tokenized/stories/v1", "org/corpus", "org/tokenizer", VERSION)
    assert project.build(handle).built == ["raw/stories/v1", "tokenized/stories/v1"]
    assert [len(TokenizedCache.open(project.path(handle), split)) for split in ("train", "validation")] == [80, 10]
    assert hub.bytes_sent["README.md"] == 0


def test_a_sample_never_stands_in_for_the_full_download(project, hub, small_tokenizer):
    hub.commit("org/corpus", FILES)
    for version in (VERSION, "dev"):
        project.build(tokenized("tokenized/a", "org/corpus", small_tokenizer, version, sample_count=5))
    assert "sample_count: 5 -> null" in project.error(tokenized("tokenized/a", "org/corpus", small_tokenizer, VERSION))
    project.build(full := tokenized("tokenized/a", "org/corpus", small_tokenizer, "dev"))
    assert len(TokenizedCache.open(project.path(full))) == 80


def parquet(texts, row_group_size):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), buffer, row_group_size=row_group_size)
    return buffer.getvalue()


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_sample_fetches_a_small_part_of_each_file(project, hub, small_tokenizer, ignores_ranges):
    generator = random.Random(0)
    texts = [generator.randbytes(200).hex() for _ in range(20_000)]
    files = {
        "train-0.parquet": parquet(texts, 500),
        "train-1.parquet": parquet(texts, len(texts)),
        "train-2.jsonl": jsonl(texts).encode(),
        "train-3.jsonl.gz": gzip.compress(jsonl(texts).encode(), 1),
    }
    hub.commit("org/corpus", files)
    hub.ignores_ranges = ignores_ranges
    handle = tokenized("tokenized/a", "org/corpus", small_tokenizer, VERSION, sample_count=7)
    project.build(handle)
    cache = [ids.tolist() for ids in TokenizedCache.open(project.path(handle))]
    assert cache == cache[:7] * 4
    assert ignores_ranges or all(hub.bytes_sent[name] < len(content) / 3 for name, content in files.items())


def test_a_subset_from_the_card_and_validation_from_another_dataset(project, hub, small_tokenizer):
    card = {"configs": [{"config_name": name, "data_files": f"data/train-{name}.jsonl"} for name in "01"]}
    hub.commit("org/corpus", FILES, card=card)
    hub.commit("org/held-out", {"train.txt": "a\nb\n", "test.txt": "c\n"})
    handle = tokenized("tokenized/a", "org/corpus", small_tokenizer, VERSION, subset="1", validation="org/held-out")
    assert sorted(project.build(handle).built) == ["raw/a", "raw/a-validation", "tokenized/a"]
    summary = json.loads((project.path(handle) / "artifact.json").read_text())["summary"]
    assert (summary["train_documents"], summary["validation_documents"]) == (30, 1)


def test_a_download_that_was_killed_while_moving_a_copy_leaves_no_second_name(hub, tmp_path):
    commit, folder = hub.commit("org/corpus", {"a.txt": "text"}), tmp_path / "attempt"
    folder.mkdir()
    for name in ("a.txt", "a.txt.unchecked"):
        (folder / name).write_text("text")
    repository = Repository("org/corpus", "dataset", commit)
    download_files(repository, repository.files(), str(folder), None, lambda *done: None, pytest.fail)
    assert [path.name for path in folder.iterdir()] == ["a.txt"]


def test_two_caches_of_one_dataset_fetch_its_files_once(project, hub, small_tokenizer):
    hub.commit("org/corpus", FILES)
    data = {name: len(content) for name, content in FILES.items() if name.startswith("data/")}
    caches = [tokenized(f"tokenized/{name}", "org/corpus", small_tokenizer, VERSION) for name in "ab"]
    assert sorted(project.build(*caches).built) == ["raw/a", "raw/b", "tokenized/a", "tokenized/b"]
    assert +hub.bytes_sent == data
    first, second = (cache.recipe.source[0].download for cache in caches)
    assert project.folder(first).record().digest == project.folder(second).record().digest

    damaged, lost = "data/train-0.jsonl", "data/train-1.jsonl"
    (project.path(first) / damaged).write_text(FILES[damaged][::-1])
    (project.path(first) / lost).unlink()
    (project.path(second) / damaged).unlink()
    project.build(third := download("dev", urls_glob="data/*"))
    assert contents(project, third) == {name: FILES[name] for name in data}
    assert +hub.bytes_sent == data | {damaged: 2 * data[damaged]}
