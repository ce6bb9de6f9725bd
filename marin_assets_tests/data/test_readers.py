import bz2
import codecs
import gzip
import lzma
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from marin_assets import MarinError
from marin_assets.data.readers import read_documents, records
from marin_assets.data.reading import Reading

TEXTS = ["first line", "  zweite Zeile: größer \u2028 一 🙂", "third\tline\x0c"]
LINES = {
    "a.txt": TEXTS,
    "a.jsonl": ['{"text": "first line"}', f'{{"id": 1, "text": "{TEXTS[1]}"}}', '{"text": "third\\tline\\f"}'],
}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    return list(read_documents(str(tmp_path / name), Reading(**options)))


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize(
    "save",
    [
        lambda lines: "".join(line + "\n" for line in lines).encode(),
        lambda lines: "\n".join(lines).encode(),
        lambda lines: codecs.BOM_UTF8 + "\r\n".join(lines).encode() + b"\r\n",
        lambda lines: "\r".join(lines).encode(),
        lambda lines: ("\n \t\n" + "\n\n".join(lines) + "\n\r\n").encode(),
        lambda lines: "\r\n".join(lines).encode("utf-16"),
        lambda lines: codecs.BOM_UTF16_BE + "\n".join(lines).encode("utf-16-be"),
        lambda lines: b"".join((line + "\n").encode("utf-8-sig") for line in lines),
    ],
)
def test_however_a_file_was_saved_it_reads_like_the_clean_one(tmp_path, name, save):
    assert read(tmp_path, name, save(LINES[name])) == TEXTS


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("ZST", zstandard.compress), ("bz2", bz2.compress), ("xz", lzma.compress)],
)
def test_compressed_files_read_whole_and_fail_when_cut_short(tmp_path, suffix, compress):
    content = b"".join(compress(line.encode() + b"\n") for line in LINES["a.jsonl"])
    assert read(tmp_path, f"A.JSONL.{suffix}", content) == TEXTS
    with pytest.raises(MarinError, match="damaged or cut short"):
        read(tmp_path, f"a.jsonl.{suffix}", content[:-12])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": null}', "the field 'text' is null"),
        (b'{"text": 3}', "the field 'text' is a number"),
        (b'{"body": "x", "id": 1}', "no field 'text'. Its fields are 'body', 'id'"),
        (b'["text"]', "it is a list"),
        (b'{"text": "caf\xe9"}', r"not valid UTF-8 \(byte 0xe9"),
        (b'{"text": "\\ud83d"}', r"not valid UTF-8 \(lone surrogate"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, message):
    with pytest.raises(MarinError, match=rf"a\.jsonl, line 3: {message}"):
        read(tmp_path, "a.jsonl", b'{"text": "fine"}\n\n' + line)


def test_a_limit_counts_documents_and_reads_no_further(tmp_path):
    assert read(tmp_path, "a.jsonl", b'\n{"t": "a"}\n\n{"t": "b"}\nbroken', text_key="t", sample_count=2) == ["a", "b"]


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 1000)
    assert read(tmp_path, "a.txt", b"x" * 1000 + b"\r\n") == ["x" * 1000]
    for filler in (b"x", b" "):
        with pytest.raises(MarinError, match="line 2: longer than the limit"):
            read(tmp_path, "a.txt.gz", gzip.compress(b"fine\n" + filler * 10_000_000 + b"x"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.docx", b"x", "cannot tell its format"),
        ("a.parquet", b"not parquet", "not a readable Parquet file"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.txt.gz", b"plain", "damaged"),
    ],
)
def test_a_file_that_is_not_what_it_is_called(tmp_path, name, content, message):
    with pytest.raises(MarinError, match=message):
        read(tmp_path, name, content)


def test_parquet(tmp_path):
    path = str(tmp_path / "a.parquet")
    bad = pyarrow.array([b"ok", b"ok", b"\xff"]).view(pyarrow.string())
    table = pyarrow.table({"text": TEXTS, "gaps": ["a", None, "c"], "bad": bad})
    pyarrow.parquet.write_table(table, path, row_group_size=2)
    assert list(read_documents(path)) == TEXTS
    for key, message in [
        ("gaps", "row 2: the field 'gaps' is null"),
        ("bad", "row 3: not valid UTF-8"),
        ("body", "Its fields are 'text', 'gaps', 'bad'"),
    ]:
        with pytest.raises(MarinError, match=message):
            list(read_documents(path, Reading(text_key=key)))


def arrow(table, feather):
    sink = pyarrow.BufferOutputStream()
    with (pyarrow.ipc.new_file if feather else pyarrow.ipc.new_stream)(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("feather", [False, True])
def test_arrow_with_a_nested_field(tmp_path, feather):
    content = arrow(pyarrow.table({"Page": [{"parts": ["title", text]} for text in TEXTS]}), feather)
    assert read(tmp_path, "a.arrow.gz", gzip.compress(content), text_key="page.parts.1") == TEXTS
    with pytest.raises(MarinError, match="not a readable Arrow file"):
        read(tmp_path, "a.arrow", content[:-40], text_key="page.parts.1")


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.json", '[{"text": "a"}, {"text": "b, c"}]', {}),
        ("a.json", '[\n  "a",\n  "b, c"\n]\n', {}),
        ("a.json", '{\n "text": "a"\n}\n{\n "text": "b, c"\n}', {}),
        ("a.json", '{"version": 1, "data": [{"text": "a"}, {"text": "b, c"}]}', {}),
        ("a.jsonl", '{"m": {"Body": "a"}}\n{"m": {"body": "b, c"}}', {"text_key": "m.body"}),
        ("a.jsonl", '{"m.body": "a"}\n{"m.body": "b, c"}', {"text_key": "m.body"}),
        ("a.csv", 'id,text\n1,a\n2,"b, c"\n', {}),
        ("a.CSV", "ID; Text \n1;a\n;\n\n2;b, c\n", {}),
        ("a.csv", "sep=;\nid;text;\n1;a;\n2;b, c;\n", {}),
        ("a.csv", 'Export of Monday\n\nid,text\n1,a\n2,"b, c"', {}),
        ("a.csv", "text\na\nb, c\n", {}),
        ("a.csv", 'id, text\n1, "a"\n\ufeffid, text\n2, "b, c"\n', {}),
        ("a.tsv", "text\tid\na\t1\nb, c\t2\n", {}),
        ("a.dat", "id~text\n1~a\n2~b, c\n", {"format": "csv", "delimiter": "~"}),
        ("a.txt", "\na\n\n \nb, c\n", {"document": "paragraph"}),
        ("a.txt", "a\n<|end|>\nb, c\n<|end|>\n", {"separator": "<|end|>"}),
        ("a.txt", "---\na\n---\nb, c\n---", {"separator": "\n---\n"}),
    ],
)
def test_every_layout(tmp_path, name, content, options):
    for saved in (content.encode(), content.replace("\n", "\r\n").encode("utf-16")):
        assert read(tmp_path, name, saved, **options) == ["a", "b, c"]


def test_a_whole_file_as_one_document_and_another_encoding(tmp_path):
    assert read(tmp_path, "a.md", b"# a\r\n\r\n  b\r\n") == ["# a\n\n  b"]
    assert read(tmp_path, "a.txt", "caf\xe9\nb\n".encode("cp1252"), document="file", encoding="cp1252") == ["café\nb"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: it has 3 cells and the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n3,c\n', "line 2: a cell starts with a quote.*quoted=False"),
        ("a.csv", "Text,text\na,b\n", "line 1: several columns are named 'text'"),
        ("a.csv", "id,body\n1,a\n", "line 2: no field 'text'. Its fields are 'id', 'body'"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', "line 2: these are 2 rows, or one with a quoted cell"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n7]', "line 3: it is a number"),
        ("a.json", '["a"]\n["b"]', "line 2: there is more after the array"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "line 1: .*orient='records'"),
        ("a.json", '{"body": "a", "comments": [{"text": "b"}]}', "line 1: no field 'text'"),
        ("a.html", "PNG\0\0", "line 1: it is binary"),
        ("a.jsonl", '{"TEXT": "a", "Text": "b"}', "line 1: several fields could be 'text'"),
        ("a.jsonl", '{"text": {"en": "a"}}', "line 1: the field 'text' is an object.*'text.en'"),
    ],
)
def test_ambiguity_is_named_with_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(MarinError, match=f"{name}, {message}"):
        read(tmp_path, name, content.encode())


def test_bad_records_can_be_skipped_and_are_saved_whole(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(
        b'{"text": "a"}\n{"text": \n{"text": null}\n{"text": "\xe9"}\n{"text": "b"}'
    )
    bad = []
    assert list(read_documents(str(path), Reading(skip_bad_records=True), bad.append)) == ["a", "b"]
    assert [(each.place, each.content) for each in bad] == [
        ("line 2", '{"text": '),
        ("line 3", '{"text": null}'),
        ("line 4", '{"text": "\\udce9"}'),
    ]


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.zst", "a.csv.bz2", "a.html.zst", "a.parquet.zst"])
def test_a_file_that_expands_without_bound_is_refused_in_little_memory(tmp_path, name):
    compress = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress}[name.rpartition(".")[2]]
    bomb = compress((b" " * 4000 + b"\n") * 2000) * 2000
    tracemalloc.start()
    try:
        with pytest.raises(MarinError, match="past the limit of 500 times"):
            read(tmp_path, name, bomb, skip_bad_records=True)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()
