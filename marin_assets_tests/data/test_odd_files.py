"""What lies among documents and is none, and values that Python cannot hold."""

import datetime
import gzip
import io
import pickle
import random
import tarfile

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from marin_assets import MarinError
from marin_assets.data.readers import BadRecord, scan
from marin_assets.data.reading import Reading
from marin_assets_tests.data.test_readers import read

PDF = b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n"
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\nSoftware\n"
YEAR_10000 = pyarrow.array([253402300800000, 0], pyarrow.timestamp("ms"))


def tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        PDF,
        PNG,
        b"\xff\xd8\xff\xe0\0\x10JFIF\0\nwords\n",
        b"SQLite format 3\0\x10\0\nwords\n",
        b"PK\3\4words\n",
        pickle.dumps(["a\nb\n"]),
        gzip.compress(tar()),
        random.Random(0).randbytes(5000),
    ],
    ids=range(8),
)
def test_a_binary_file_is_one_bad_record(tmp_path, content):
    (path := tmp_path / "a.bin").write_bytes(content)
    for kind in ("text", "json", "csv", "html"):
        (found,) = scan(str(path), Reading(format=kind, skip_bad_records=True))
        assert isinstance(found, BadRecord)
        assert "it is binary" in found.cause
    with pytest.raises(MarinError, match=r"a\.bin, line 1: it is binary.*skip_bad_records=True"):
        list(scan(str(path), Reading(format="text")))


def test_zeros_do_not_make_text_binary(tmp_path):
    assert read(tmp_path, "a.txt", b"one\0two\0", separator="\0") == ["one", "two"]
    assert read(tmp_path, "a.jsonl", b'{"text": "a"}\n\0\0\0\n{"text": "b"}', skip_bad_records=True) == ["a", "b"]


@pytest.mark.parametrize("units", [",kg,cm", "-,[kg],[cm]", " ,(kg),", ",%,$", ",kg/m2,"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_row_of_units_is_no_document_and_is_named(tmp_path, capsys, units, delimiter):
    table = f"text,weight_kg,length_cm\n{units}\nred kite,1.1,65\nwren,n/a,9\n".replace(",", delimiter)
    assert read(tmp_path, "a.csv", table.replace(".", "." if delimiter == "," else ",").encode()) == [
        "red kite",
        "wren",
    ]
    assert "a.csv, line 2: this looks like a row of units" in capsys.readouterr().out


def test_a_row_of_units_is_found_over_a_column_with_remarks(tmp_path, capsys):
    assert read(tmp_path, "a.csv", b"text,weight\n,kg\nkite,1.1\nswan,ca. 10\n") == ["kite", "swan"]
    assert "line 2: this looks like a row of units" in capsys.readouterr().out


def test_a_row_of_units_that_has_a_text_stays_and_is_named(tmp_path, capsys):
    assert read(tmp_path, "a.csv", b"text,weight\nunit,kg\nred kite,1.1\n") == ["unit", "red kite"]
    assert "line 2: this looks like a row of units. It is read" in capsys.readouterr().out


@pytest.mark.parametrize("first", ["wren,,brown", "wren,NA,brown", ",0.1,brown", ",,brown"])
def test_a_first_row_with_gaps_is_data(tmp_path, capsys, first):
    assert len(read(tmp_path, "a.csv", f"text,weight,colour\n{first}\nkite,1.1,red\n".encode())) == 2
    assert not capsys.readouterr().out


def test_a_row_of_totals_is_named(tmp_path, capsys):
    assert read(tmp_path, "a.csv", b"text,weight\nkite,1.1\nTotal eclipse,2\n") == ["kite", "Total eclipse"]
    assert not capsys.readouterr().out
    assert read(tmp_path, "a.csv", b"text,weight\nkite,1.1\nTotal,1.1\n") == ["kite", "Total"]
    assert "line 3: this looks like a row of totals" in capsys.readouterr().out


def test_looking_for_units_does_not_fail_on_rows_that_are_not_wanted(tmp_path):
    assert read(tmp_path, "a.csv", b'id,text\n1,a\n2,"b\n3,c\n', sample_count=1) == ["a"]


@pytest.mark.parametrize(
    ("nest", "expected"),
    [
        (lambda dates: dates, lambda date: date),
        (
            lambda dates: pyarrow.StructArray.from_arrays([dates, [7, 7]], ["until", "n"]),
            lambda d: {"until": d, "n": 7},
        ),
        (lambda dates: pyarrow.ListArray.from_arrays([0, 1, 2], dates), lambda date: [date]),
        (lambda dates: pyarrow.FixedSizeListArray.from_arrays(dates, 1), lambda date: [date]),
        (lambda dates: pyarrow.MapArray.from_arrays([0, 1, 2], ["k", "k"], dates), lambda date: [("k", date)]),
        (lambda dates: dates.dictionary_encode(), lambda date: date),
        (
            lambda dates: pyarrow.LargeListArray.from_arrays(
                [0, 1, 2], pyarrow.StructArray.from_arrays([dates], ["a"])
            ),
            lambda date: [{"a": date}],
        ),
    ],
)
def test_a_date_out_of_range_is_kept_and_changes_no_other(tmp_path, nest, expected):
    table = pyarrow.table({"text": ["a", "b"], "when": nest(YEAR_10000)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pyarrow.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in ("a.parquet", "a.arrow"):
        assert list(scan(str(tmp_path / name), Reading())) == [
            ("a", {"when": expected("10000-01-01 00:00:00.000")}),
            ("b", {"when": expected(datetime.datetime(1970, 1, 1))}),
        ]


def test_other_values_out_of_range(tmp_path):
    columns = {
        "day": pyarrow.array([-800_000], pyarrow.date32()),
        "span": pyarrow.array([1 << 62], pyarrow.duration("s")),
        "name": pyarrow.array([b"\xff"]).view(pyarrow.string()),
        "large": pyarrow.array([b"\xff"], pyarrow.large_binary()).view(pyarrow.large_string()),
    }
    nested = pyarrow.StructArray.from_arrays(list(columns.values()), list(columns))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "more": nested}), path := tmp_path / "a.parquet")
    more = {"day": "-0221-09-04", "span": str(1 << 62), "name": b"\xff", "large": b"\xff"}
    assert list(scan(str(path), Reading())) == [("a", {"more": more})]
