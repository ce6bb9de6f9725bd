"""Stand-ins for the Hub's repositories, laid out as the real ones are."""

import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import zstandard

from marin_assets_tests.support.text import jsonl, sentences

TINY_STORIES = "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64"
LIBRISPEECH = "71cacbfb7e2354c4226d01e70d77d5fca3d04ba1"


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def corpus_file(name, key="text", count=300):
    texts = sentences(count, seed=name)
    if name.endswith(".parquet"):
        return parquet([{key: text} for text in texts])
    return (zstandard.compress if name.endswith(".zst") else gzip.compress)(jsonl(texts, key).encode())


def commit_corpus(hub, repository, revision, *names, **options):
    hub.commit(
        repository, {"README.md": "", **{name: corpus_file(name, **options) for name in names}}, also_as=revision
    )


def commit_tiny_stories(hub, count=3000):
    names = [
        *(f"data/train-0000{n}-of-00004-2d.parquet" for n in range(4)),
        "data/validation-00000-of-00001-86.parquet",
    ]
    commit_corpus(hub, "roneneldan/TinyStories", TINY_STORIES, *names, count=count)


def commit_tokenizer(hub, folder, vocab_size=0):
    """As Marin's, filled up to a size with tokens that no text has."""
    files = {path.name: path.read_text() for path in folder.iterdir()}
    vocabulary = (description := json.loads(files["tokenizer.json"]))["model"]["vocab"]
    vocabulary |= {f"filler{id_}": id_ for id_ in range(len(vocabulary), vocab_size)}
    hub.commit("marin-community/marin-tokenizer", files | {"tokenizer.json": json.dumps(description)}, "model")
