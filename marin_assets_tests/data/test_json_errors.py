import pytest

from marin_assets import MarinError
from marin_assets.data.readers import read_documents, read_records
from marin_assets.data.reading import Reading
from marin_assets.data.skipped import read_texts, skipped_records
from marin_assets.steps.preview import preview_skipped


@pytest.mark.parametrize("read", [read_documents, read_records])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "Unterminated string starting at column 10"),
        ('{"text": "a\tb"}', "Invalid control character at column 12"),
        ('{"text" 1}', "Expecting ':' delimiter at column 9"),
    ],
)
def test_an_error_names_its_column_once(project, read, line, cause):
    with pytest.raises(MarinError, match=rf"line 1: not valid JSON \({cause}\)"):
        list(read(str(project.write("a.jsonl", line))))


def test_a_skipped_record_is_stored_as_earlier_releases_did_and_shown_mended(project):
    path, folder = str(project.write("a.jsonl", '{"text": "cut')), str(project.root / "out")
    assert not list(read_texts({path: "a.jsonl"}, Reading(skip_bad_records=True), folder, "0"))
    assert "starting at at column 10" in next(skipped_records(folder))["cause"]
    assert "starting at column 10" in preview_skipped(folder)["skipped"]["rows"][0][1]
