import os
import shutil
import subprocess
from pathlib import Path

import pytest

from marin_assets import TokenizedCache, adopt, tokenized, train_tokenizer
from marin_assets.data.skipped import skipped_records
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.steps.sources.hub import means_hub
from marin_assets_tests.support.project import BIN, VERSION
from marin_assets_tests.support.steps import write
from marin_assets_tests.support.text import jsonl, sentences


def texts_of(project, handle, split="train"):
    tokenizer = Tokenizer.from_folder(str(project.path(handle)))
    return [tokenizer.decode(ids.tolist()) for ids in TokenizedCache.open(project.path(handle), split)]


def test_every_form_of_source(project, small_tokenizer):
    for name in ("one.txt", "glob/a/1.txt", "glob/b/2.txt", "odd [1]/x.txt", "url.txt", "kept/k.txt", "linked/l.txt"):
        project.write(name, name + "\n")
    project.write("folder/inner/rows.jsonl", jsonl(["row"]))
    project.write("folder/README.md", "not data")
    project.write("folder/.hidden/h.txt", "not data")
    os.symlink(project.root / "linked", project.root / "folder" / "link")
    made = write(name="raw/made", version=VERSION, text="made")
    sources = [
        "one.txt",
        "glob/**/*.txt",
        Path("folder"),
        "odd [1]/*.txt",
        f"file://{project.root}/url.txt",
        "./one.txt",
    ]
    sources += [made, adopt("raw/kept", "kept", VERSION) / "*.txt"]
    handle = tokenized("tokenized/a", sources, small_tokenizer, VERSION, validation=made / "data.txt")
    project.build(handle)
    assert texts_of(project, handle) == [
        *("one.txt", "glob/a/1.txt", "glob/b/2.txt", "row", "linked/l.txt", "odd [1]/x.txt", "url.txt", "made"),
        "kept/k.txt",
    ]
    assert texts_of(project, handle, "validation") == ["made"]


@pytest.mark.parametrize("text", ["org/name", "org/dclm-baseline-1.0", "org/Llama-3.2-1B", "org/corpus.v2"])
def test_hub_ids(text):
    assert means_hub(text)


@pytest.mark.parametrize(
    "text", ["./org/name", "/org/name", "org/a.jsonl", "org/*", "a/b/c", "name", "org/name/", "gs://a"]
)
def test_paths(text):
    assert not means_hub(text)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["a.txt", "b.txt"], "b.txt matches no file"),
        (["a.txt", "parts/*.jsonl"], "parts/*.jsonl matches no file"),
        ("empty.jsonl", "there is no text in"),
        ("blank.txt", "blank.txt"),
        ("./notes", "the folder ./notes holds no"),
        ("notes/a.docx", "cannot tell its format"),
        (["a.txt", "bad.jsonl"], "bad.jsonl, line 2: the field 'text' is null"),
        (write(name="raw/made", version=VERSION) / "*.parquet", "*.parquet matches no"),
    ],
)
def test_bad_input_is_named_and_commits_nothing(project, small_tokenizer, source, message):
    files = {
        "a.txt": "text",
        "empty.jsonl": "",
        "blank.txt": "\n \n",
        "notes/a.docx": "x",
        "bad.jsonl": jsonl(["a", None]),
    }
    for name, content in files.items():
        project.write(name, content)
    handle = tokenized("tokenized/a", source, small_tokenizer, VERSION)
    assert message in (error := project.error(handle))
    assert len(error.splitlines()) <= 2
    assert project.folder(handle).record() is None


def test_a_tokenizer_that_is_not_there(project):
    project.write("a.txt", "text")
    assert "openai-community/gpt2" in project.error(tokenized("tokenized/a", "a.txt", "gpt2", VERSION))


@pytest.mark.parametrize("change", ["edit", "add", "sample_count", "tokenizer"])
def test_a_change_is_refused_under_a_calendar_version_and_rebuilt_under_dev(project, small_tokenizer, change):
    project.write("data/a.txt", "one\ntwo\n")
    shutil.copytree(small_tokenizer, project.root / "tok")

    def handle(version, **options):
        return tokenized("tokenized/a", "data/*.txt", "./tok", version, **options)

    project.build(handle(VERSION))
    project.build(handle("dev"))
    options = {"sample_count": 1} if change == "sample_count" else {}
    name, content, message, expected = {
        "edit": ("data/a.txt", "one\nTWO\n", "a.txt changed", ["one", "TWO"]),
        "add": ("data/b.txt", "three", "b.txt was added", ["one", "two", "three"]),
        "sample_count": ("unrelated", "", "sample_count: null -> 1", ["one"]),
        "tokenizer": ("tok/config.json", "{}", "config.json was added", ["one", "two"]),
    }[change]
    project.write(name, content)
    assert message in project.error(handle(VERSION, **options))
    assert project.build(handle("dev", **options)).built == ["tokenized/a"]
    assert texts_of(project, handle("dev")) == expected


def test_a_trained_tokenizer_is_lossless_repeatable_and_loads_in_transformers(project):
    from transformers import AutoTokenizer

    project.write("a.jsonl", jsonl([*sentences(200), " " * 1_000_000]))
    first, second = (train_tokenizer(name, "a.jsonl", 300, VERSION, special_tokens=["<sep>"]) for name in "ab")
    project.write("b.jsonl", jsonl(odd := ["unseen: 🙂 一\r\n\x00", "The cat <sep> sees <|endoftext|>"]))
    cache = tokenized("tokenized/a", "b.jsonl", first, VERSION)
    project.build(cache, second)
    assert project.folder(first).record().digest == project.folder(second).record().digest
    assert texts_of(project, cache) == odd
    loaded = AutoTokenizer.from_pretrained(project.path(first))
    assert (len(loaded), loaded.eos_token_id, loaded.encode("<sep>")) == (300, 0, [1])
    assert loaded.encode(odd[0]) == TokenizedCache.open(project.path(cache))[0][:-1].tolist()


def test_a_full_disk_fails_commits_nothing_and_resumes_later(project, small_tokenizer):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    project.write("a.jsonl", jsonl(sentences(30_000)))
    code = f"import marin_assets\nbuild = lambda: marin_assets.tokenized('a', 'a.jsonl', '{small_tokenizer}', 'dev')"
    project.write("exp.py", code)
    script = f"""
        mkdir store && mount -t tmpfs -o size=600k tmpfs store
        ! {BIN}/marin-assets run exp.py && ls -A store/users/tester/a/dev
        mount -o remount,size=20m store
        {BIN}/marin-assets run exp.py && {BIN}/marin-assets verify
    """
    output = project.command("unshare", "--mount", "sh", "-ec", script)
    assert "the disk is full" in output
    assert "\n.marin\n" in output
    assert "resuming" in output
    assert output.endswith("ok       a@dev\n")


def test_skipped_records_are_counted_and_kept(project, small_tokenizer):
    project.write("a.csv", "id,text\n1,one\n2,two,extra\n3,three\n")
    handle = tokenized("tokenized/a", "a.csv", small_tokenizer, VERSION, skip_bad_records=True)
    project.build(handle)
    assert texts_of(project, handle) == ["one", "three"]
    assert project.folder(handle).record().summary["skipped_records"] == 1
    (kept,) = skipped_records(str(project.path(handle)))
    assert (kept["file"], kept["place"], kept["content"]) == ("a.csv", "line 3", "2,two,extra")
