"""Which files a source means, and which earlier artifacts a corrected reader concerns."""

import gzip
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from marin_assets import (
    MarinError,
    TokenizedCache,
    decontaminate,
    deduplicate,
    filter_quality,
    mask_pii,
    normalize_text,
    storage,
    tokenized,
    train_classifier,
    train_tokenizer,
)
from marin_assets.artifacts.graph.recipe import KnownFiles
from marin_assets.data.readers import read_documents
from marin_assets.steps.sources import corpus
from marin_assets.steps.sources.corrections import READING_CORRECTIONS
from marin_assets_tests.curation.corpora import kept, rows
from marin_assets_tests.data.test_odd_files import PDF, PNG, YEAR_10000


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    import datasets

    root = tmp_path_factory.mktemp("saved")
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (["a", "b"], ["c"]))
    train.save_to_disk(root / "clean")
    test.save_to_disk(root / "mapped")
    train.save_to_disk(root / "mapped", num_shards=2)
    loaded = datasets.load_from_disk(root / "mapped")
    loaded.map(lambda row: {"text": row["text"].upper()})
    loaded.shuffle(seed=0)
    loaded.map(lambda row: row, cache_file_name=str(root / "mapped/mine.arrow"))
    datasets.DatasetDict(train=train, test=test).save_to_disk(root / "splits")
    datasets.DatasetDict(train=train, test=test).save_to_disk(root / "one")
    datasets.DatasetDict(train=train).save_to_disk(root / "one")
    return root


def texts(source, **options):
    job = SimpleNamespace(source=lambda source: source.observe(None, False))
    return [text for path in corpus.resolve_files([str(source)], job, **options) for text in read_documents(path)]


@pytest.mark.parametrize("source", ["clean", "mapped", "mapped/*", "mapped/*.arrow", "splits/train", "one"])
def test_a_saved_dataset_is_the_rows_that_load_from_disk_gives(saved, source):
    assert texts(saved / source) == ["a", "b"]


def test_saved_splits_are_not_mixed(saved):
    for source in (saved / "splits", saved / "splits/**/*.arrow", saved):
        with pytest.raises(
            MarinError, match=r"splits train, test\. Name the folder of one split, such as .*splits/train"
        ):
            texts(source)
    assert texts(saved / "splits", all_splits=True) == ["c", "a", "b"]


def test_a_cache_of_datasets_changes_no_source_and_a_lost_shard_is_named(saved, tmp_path):
    shutil.copytree(saved / "mapped", folder := tmp_path / "a")
    (source,) = corpus.file_sources([str(folder)])
    before = source.observe(None, False)
    for cache in folder.glob("cache-*"):
        cache.unlink()
    assert source.observe(before, False).identity == before.identity
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(MarinError, match=r"data-00001-of-00002\.arrow is missing"):
        texts(folder)


def test_steps_keep_the_documents_and_name_the_rest(project, saved, small_tokenizer):
    project.write("folder/a.txt", "plain words")
    project.write("folder/paper.pdf", PDF)
    project.write("birds.csv", "text,weight_kg,length_cm\n,kg,cm\nred kite,1.1,65\n")
    until = pyarrow.StructArray.from_arrays([YEAR_10000[:1]], ["until"])
    pyarrow.parquet.write_table(pyarrow.table({"text": ["far"], "valid": until}), "far.parquet")
    sources = ["folder/*", "birds.csv", "far.parquet", saved / "mapped"]
    clean = normalize_text("clean", sources, "dev", skip_bad_records=True)
    tokens = tokenized("tokens", "./folder", small_tokenizer, "dev", format="text", skip_bad_records=True)
    project.build(clean, tokens)
    documents = {row["text"]: row for row in kept(project, clean).values()}
    assert sorted(documents) == ["a", "b", "far", "plain words", "red kite"]
    assert documents["far"]["valid"] == {"until": "10000-01-01 00:00:00.000"}
    assert [row["file"] for row in rows(project.path(clean) / "removed")] == ["paper.pdf"]
    assert len(TokenizedCache.open(project.path(tokens))) == 1
    (skipped,) = (project.path(tokens) / "skipped").rglob("*.jsonl")
    assert json.loads(skipped.read_text())["file"] == "paper.pdf"


def corrected(handle, *paths):
    files = [file for path in map(Path, paths) for file in (path.rglob("*.*") if path.is_dir() else [path])]
    return " ".join(handle.recipe.corrections_since(1, lambda: KnownFiles([str(file.absolute()) for file in files])))


@pytest.mark.parametrize(
    ("name", "wrong", "right", "options", "words"),
    [
        ("a.html", "<p>똠얌".encode("cp949"), "<p>똠얌".encode(), {}, "as browsers"),
        ("a.warc", gzip.compress(b"\xb1"), gzip.compress(b"plain"), {}, "as browsers"),
        ("a.bin", PNG, b"plain", {"format": "text", "skip_bad_records": True}, "binary file"),
        ("a.csv", b"text,weight\n,kg\nkite,1\n", b"text,weight\nkite,1\n", {}, "row of units"),
    ],
    ids=range(4),
)
def test_a_corrected_reader_concerns_only_the_files_that_it_misread(project, name, wrong, right, options, words):
    handles = [
        normalize_text("a", name, "dev", **options),
        tokenized("a", name, "./tokenizer", "dev", **options),
        train_tokenizer("a", name, 300, "dev", **options),
    ]
    assert corrected(handles[0], name) == ""
    for content in (wrong, right):
        project.write(name, content)
        assert [words in corrected(handle, name) for handle in handles] == [content == wrong] * 3


def test_a_correction_makes_few_requests_and_survives_an_outage(monkeypatch):
    asked, recipe = [], normalize_text("a", "corpus", "dev").recipe
    files = KnownFiles([f"/corpus/{number}.parquet" for number in range(10_000)])
    monkeypatch.setattr(storage, "exists", lambda path: asked.append(path) or True)
    assert recipe.corrections_since(1, lambda: files) == []
    assert len(asked) == 1

    def unreachable(path):
        raise OSError(f"{path}: cannot connect")

    monkeypatch.setattr(storage, "exists", unreachable)
    assert recipe.corrections_since(1, lambda: files) == []


def test_which_saved_datasets_and_dates_are_concerned(project, saved):
    for name, is_concerned in {"clean": False, "mapped": True, "splits": True, "splits/train": False}.items():
        assert bool(corrected(normalize_text("a", saved / name, "dev"), saved / name)) == is_concerned
    assert not corrected(normalize_text("a", saved / "splits/train", "dev"), saved / "splits")
    for dates in (YEAR_10000, YEAR_10000[1:]):
        pyarrow.parquet.write_table(pyarrow.table({"text": ["a"] * len(dates), "until": dates}), "a.parquet")
        assert bool(corrected(normalize_text("a", "a.parquet", "dev"), "a.parquet")) == (len(dates) == 2)


def test_which_curation_steps_are_concerned(project):
    project.write("plain.jsonl", json.dumps({"text": "Größer “café” 日本語 desk@example.org"}))
    project.write("other.jsonl", json.dumps({"text": "मेरा बेटा logo@2x.png"}))
    for step in (deduplicate, train_classifier, mask_pii):
        assert not corrected(step("a", "plain.jsonl", "dev"), "plain.jsonl")
        assert corrected(step("a", "other.jsonl", "dev"), "other.jsonl")
    assert corrected(decontaminate("a", "plain.jsonl", "other.jsonl", "dev"), "plain.jsonl", "other.jsonl")
    assert not corrected(deduplicate("a", "other.jsonl", "dev", method="exact"), "other.jsonl")
    assert corrected(filter_quality("a", "plain.jsonl", "dev", language="de"))
    assert not corrected(filter_quality("a", "plain.jsonl", "dev", language="de", rules="c4"))
    assert not corrected(filter_quality("a", "plain.jsonl", "dev"))


def test_every_step_that_reads_a_corpus_has_the_corrections_of_the_readers():
    import marin_assets.steps.stored_types  # noqa: F401

    recipes = [corpus.ReadsCorpus]
    for recipe in recipes:
        assert set(READING_CORRECTIONS) <= set(recipe.corrections), recipe
        recipes += recipe.__subclasses__()
    assert len(recipes) > 15
