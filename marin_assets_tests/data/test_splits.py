import os

import pytest
import yaml

from marin_assets import MarinError
from marin_assets.data.splits import find_splits, held_out_files

TINY_STORIES = [
    "README.md",
    "TinyStories-train.txt",
    "data/train-00000-of-00001-2d.parquet",
    "data/validation-00000-of-00001-86.parquet",
]
LANGUAGES = ["de/train.jsonl", "en/c4-train.0.json.gz", "en/c4-validation.0.json.gz"]
CONFIGS = [
    {"config_name": "english", "data_files": [{"split": "train", "path": ["en/*train*"]}]},
    {"config_name": "german", "data_dir": "de"},
]


@pytest.mark.parametrize(
    ("names", "configs", "subset", "expected"),
    [
        (TINY_STORIES, [], None, {"train": TINY_STORIES[2:3], "validation": TINY_STORIES[3:]}),
        (TINY_STORIES, [{"config_name": "default", "data_files": "*.txt"}], None, {"train": TINY_STORIES[1:2]}),
        (["a.jsonl", "latest.jsonl", "dataset_infos.json"], [], None, {"train": ["a.jsonl", "latest.jsonl"]}),
        (["train.csv", "train.parquet", "train-2.txt"], [], None, {"train": ["train.parquet", "train-2.txt"]}),
        (["corpus.txt", "test.txt"], [], None, {"train": ["corpus.txt"], "test": ["test.txt"]}),
        (LANGUAGES, [], "en", {"train": LANGUAGES[1:2], "validation": LANGUAGES[2:]}),
        (LANGUAGES, CONFIGS, "english", {"train": LANGUAGES[1:2]}),
        (LANGUAGES, CONFIGS, "german", {"train": LANGUAGES[:1]}),
    ],
)
def test_splits(names, configs, subset, expected):
    assert find_splits("a/b", names, {"configs": configs}, subset) == expected


@pytest.mark.parametrize(
    ("names", "configs", "subset", "message"),
    [
        (LANGUAGES, CONFIGS, None, "several subsets.*english, german"),
        (LANGUAGES, CONFIGS, "french", "no subset 'french'.*english, german"),
        (LANGUAGES, [], "fr", "no subset 'fr'.*de, en"),
        (["README.md", "loader.py"], [], None, "holds no"),
    ],
)
def test_what_is_unclear_is_refused(names, configs, subset, message):
    with pytest.raises(MarinError, match=message):
        find_splits("a/b", names, {"configs": configs}, subset)


@pytest.mark.parametrize(
    ("names", "configs", "subset"),
    [
        (["a.jsonl", "b.jsonl", "notes.txt"], [], None),
        (["data/train-00000-of-00001.jsonl", "data/reviews-00000-of-00001.jsonl", "train.jsonl"], [], None),
        (["train/a.jsonl", "train/b.jsonl", "dev/a.jsonl", "test/a.jsonl"], [], None),
        (["my_train_1.jsonl", "my-valid.jsonl", "eval.jsonl", "contest.jsonl"], [], None),
        (["de/train.jsonl", "en/train.0.jsonl", "en/validation.0.jsonl"], CONFIGS, "english"),
        (["de/train.jsonl", "de/test.jsonl", "en/train.0.jsonl"], CONFIGS, "german"),
        (["a.jsonl", "x/b.jsonl", "x/y/c.jsonl"], [{"config_name": "default", "data_files": "x/**/*.jsonl"}], None),
    ],
)
def test_the_splits_are_those_of_the_datasets_library(tmp_path, names, configs, subset):
    import datasets

    for name in names:
        (path := tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"text": "a"}')
    if configs:
        (tmp_path / "corpus/README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    builder = datasets.load_dataset_builder(str(tmp_path / "corpus"), subset, cache_dir=str(tmp_path / "cache"))
    expected = {
        str(split): sorted(os.path.relpath(path, tmp_path / "corpus") for path in paths)
        for split, paths in builder.config.data_files.items()
    }
    assert find_splits("a/b", sorted(names), {"configs": configs}, subset) == expected


def test_declared_splits_stay_apart_and_an_evaluation_means_every_subset():
    splits = ("auxiliary_train", "dev", "validation")
    names = [f"{subset}/{split}.jsonl" for subset in "ab" for split in splits]
    files = {subset: [{"split": split, "path": f"{subset}/{split}.*"} for split in splits] for subset in "ab"}
    card = {"configs": [{"config_name": subset, "data_files": files[subset]} for subset in "ab"]}
    assert find_splits("a/b", names, card, "a") == {split: [f"a/{split}.jsonl"] for split in splits}
    assert held_out_files("a/b", names, card) == [name for name in names if "train" not in name]
