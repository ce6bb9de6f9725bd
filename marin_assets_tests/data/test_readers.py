import bz2
import codecs
import gzip
import lzma

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from marin_assets import MarinError
from marin_assets.data import readers
from marin_assets.data.readers import read_documents

TEXTS = ["first line", "  zweite Zeile: größer \u2028 一 🙂", "third\tline\x0c"]
LINES = {
    "a.txt": TEXTS,
    "a.jsonl": ['{"text": "first line"}', f'{{"id": 1, "text": "{TEXTS[1]}"}}', '{"text": "third\\tline\\f"}'],
}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    return list(read_documents(str(tmp_path / name), **options))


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
    assert read(tmp_path, "a.jsonl", b'\n{"t": "a"}\n\n{"t": "b"}\nbroken', text_key="t", limit=2) == ["a", "b"]


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", 1000)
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
            list(read_documents(path, key))
