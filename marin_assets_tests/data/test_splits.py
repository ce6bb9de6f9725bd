import pytest

from marin_assets import MarinError
from marin_assets.data.splits import find_splits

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
