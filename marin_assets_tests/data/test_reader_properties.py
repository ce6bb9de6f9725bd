"""Whatever the documents are, and however their file was saved, they read back."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_assets import MarinError, storage
from marin_assets.data.readers import decoding, read_documents
from marin_assets.data.reading import Reading

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
AWKWARD = st.sampled_from(list("\"',;\t\n []{}\\a\u2028🙂"))
PLAIN = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
ANY_TEXTS = st.lists(st.text(AWKWARD | st.characters(exclude_categories=["Cs"])), max_size=6)
VISIBLE_TEXTS = st.lists(st.text(AWKWARD | PLAIN).map(lambda text: f"<{text}>"), max_size=6)
SAVING = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([bytes, gzip.compress, zstandard.compress, bz2.compress, lzma.compress]),
)


def read(name, content, **options):
    storage.write_bytes(path := f"memory://readers/{name}", content)
    return list(read_documents(path, Reading(**options)))


def saved(text, saving):
    encoding, line_end, compress = saving
    return compress(text.replace("\n", line_end).encode(encoding))


@seeded
@given(ANY_TEXTS, SAVING, st.booleans(), st.sampled_from(["lines", None, 0, 2]))
def test_json(texts, saving, escaped, layout):
    rows = [{"id": number, "page": {"text": text}} for number, text in enumerate(texts)]
    lines = "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows)
    content = lines if layout == "lines" else json.dumps(rows, ensure_ascii=escaped, indent=layout)
    assert read("a.json", saved(content, saving), text_key="page.text") == texts


@seeded
@given(st.text(AWKWARD, max_size=30), st.integers(-40, 5))
def test_a_json_array_does_not_depend_on_where_a_block_ends(text, shift):
    texts = ["x" * (2 * decoding._BLOCK + shift), text, text]
    assert read("a.json", json.dumps([{"n": -1.5e-7, "text": each} for each in texts]).encode()) == texts


@seeded
@given(VISIBLE_TEXTS, SAVING, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_csv(texts, saving, delimiter, quoting):
    content = io.StringIO()
    rows = [("id", "Text", "url"), *((number, text, "") for number, text in enumerate(texts))]
    csv.writer(content, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    assert read("a.csv", saved(content.getvalue(), saving)) == texts


@seeded
@given(VISIBLE_TEXTS, SAVING)
def test_text_between_separators(texts, saving):
    assert read("a.txt", saved("\n\x1e\x1e\n".join(texts), saving), separator="\x1e\x1e") == texts


@seeded
@given(ANY_TEXTS, st.integers(1, 4))
def test_parquet(texts, rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.array(texts, pyarrow.string())}), content, rows)
    assert read("a.parquet", content.getvalue()) == texts


@seeded
@given(st.lists(st.text("ab\n", max_size=5)), st.text("ab\n", min_size=1, max_size=3))
def test_splitting_a_stream_is_splitting_the_whole(blocks, separator):
    assert list(decoding.split_at(blocks, separator)) == "".join(blocks).split(separator)


@pytest.mark.parametrize("extension", ["json", "jsonl", "csv", "tsv", "txt", "html", "warc", "parquet", "arrow"])
@seeded
@given(
    st.binary(max_size=40) | st.lists(AWKWARD | st.sampled_from(["text", "\r", ":", "0"])).map("".join).map(str.encode)
)
def test_any_bytes_give_documents_or_an_error_that_names_the_file(extension, content):
    try:
        assert all(text.encode() is not None for text in read(f"a.{extension}", content))
    except MarinError as error:
        assert f"a.{extension}" in str(error)
