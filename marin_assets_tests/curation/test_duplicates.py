import json
import random

import numpy as np
import pytest

from marin_assets import ResourceConfig, deduplicate
from marin_assets.data.curation.documents import Document
from marin_assets.data.curation.duplicates import MinHash
from marin_assets_tests.curation.comparisons import find_matches
from marin_assets_tests.curation.corpora import kept, random_texts, records, removed
from marin_assets_tests.support.project import VERSION


def similarity(first, second):
    sets = [set(zip(*(text.split()[start:] for start in range(5)), strict=False)) for text in (first, second)]
    return len(sets[0] & sets[1]) / len(sets[0] | sets[1])


def edited(text, at_least, generator):
    """As many scattered words replaced as the similarity allows."""
    words = text.split()
    while True:
        trial = [*words]
        trial[generator.randrange(len(words))] = f"new{generator.random()}".replace(".", "")
        if similarity(text, " ".join(trial)) < at_least:
            return " ".join(words)
        words = trial


def matches_of(texts, method):
    signatures = method.sign([Document("", text, {}) for text in texts])
    return find_matches(signatures["keys"], signatures["sketch"], method)


@pytest.mark.parametrize("threshold", [0.6, 0.8, 0.9])
def test_copies_just_above_the_threshold_are_found_and_those_well_below_are_not(threshold):
    originals, generator = random_texts(300, words=200), random.Random(1)
    for at_least, lowest, highest in [(threshold, 0.95, 1), (threshold - 0.25, 0, 0.01)]:
        copies = [edited(text, at_least, generator) for text in originals]
        assert np.mean(list(map(similarity, originals, copies))) < at_least + 0.03
        matches = matches_of(originals + copies, MinHash(threshold, 5))
        assert matches[:300].tolist() == list(range(300))
        assert lowest <= np.mean(matches[300:] == np.arange(300)) <= highest


def test_short_wordless_and_unspaced_texts():
    chinese = "".join(chr(0x4E00 + number * 7) for number in range(300))
    texts = ["Hello, world!", "hello world", "hello there", "!!!", "???", "!!!", chinese, chinese[:-2], ""]
    assert matches_of(texts, MinHash(0.8, 5)).tolist() == [0, 0, 2, 3, 4, 3, 6, 6, 8]


@pytest.mark.parametrize("method", ["exact", "minhash"])
def test_one_worker_and_four_leave_the_same_survivors_and_each_removal_names_its_match(project, method):
    originals, generator = dict(enumerate(random_texts(200))), random.Random(2)
    change = (lambda text: edited(text, 0.85, generator)) if method == "minhash" else str
    copies = {f"copy of {n}": change(originals[n]) for n in range(0, 200, 5)}
    texts = list((originals | copies).items())
    for number in range(4):
        # Blank lines make each file a task of its own.
        project.write(f"in/{number}.jsonl", records(dict(texts[number * 60 :][:60])).encode() + b" " * (8 << 20))
    one = deduplicate("one", "./in", VERSION, method=method, resources=ResourceConfig.with_cpu(cpu=1))
    four = deduplicate("four", "./in", VERSION, method=method, resources=ResourceConfig.with_cpu(replicas=4))
    project.build(one, four)
    assert project.folder(one).record().digest == project.folder(four).record().digest
    assert list(kept(project, four)) == list(map(str, originals))
    assert {name: match for name, (_, match) in removed(project, four).items()} == {c: c.split()[-1] for c in copies}
    assert "worker 4 of 4 has processed 60 documents" in project.cli("logs", "four")


def test_against_another_corpus_only_its_copies_go(project):
    first, second = random_texts(2)
    project.write("old.jsonl", json.dumps({"id": "old", "body": first}))
    project.write("new.jsonl", records({"a": first.upper() + " more", "b": second, "c": second}) + " " * 500_000)
    project.build(handle := deduplicate("a", "new.jsonl", VERSION, against="old.jsonl", against_key="body"))
    assert (list(kept(project, handle)), removed(project, handle)) == (["b", "c"], {"a": ("near_duplicate", "old")})
