"""Filters and cleaning, on one text at a time."""

import json
import re

import pytest

from marin_assets import MarinError
from marin_assets.data.curation import cleaning
from marin_assets.data.curation.contamination import EvaluationIndex
from marin_assets.data.curation.documents import Batch, Document
from marin_assets.data.curation.language import language_filter
from marin_assets.data.curation.ranking import sample_documents
from marin_assets_tests.curation.corpora import random_texts

ENGLISH = "The river rises in the mountains, and flows through several towns before it reaches the sea."
GERMAN = "Der Fluss entspringt in den Bergen und fließt durch mehrere Städte, bevor er das Meer erreicht."


def document(text):
    return Document("a", text, {})


def test_normalizing_keeps_indentation_and_joiners():
    text = "\n\ufeffcafe\u0301\xa0ﬁ \r\n\r\n\r\n\r\n    soft\xadware\x00 👩\u200d👧\t\n"
    assert cleaning.normalize(text, "NFC") == "café ﬁ\n\n    software 👩\u200d👧"
    assert cleaning.normalize(text, "NFKC").startswith("café fi\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to a.b+c@mail.site.test.", "Write to email@example.com."),
        ("<o'neil@site.test>, 请写信给li@site.test", "<email@example.com>, 请写信给email@example.com"),
        ("to:-müller@münchen.test--he answers", "to:-email@example.com--he answers"),
        ("at 8.8.8.8:53 or 2606:4700::1111.", "at 192.0.2.1:53 or 2001:db8::1."),
        ("127.0.0.1 10.0.0.8 1.2.3.4.5 999.1.1.1 v1.2.3.4 @handle a@b pkg@1.2.3 2020:10:30", None),
        ("a" * 500_000 + "@" + "b." * 200_000, None),
        ("Send logo@2x.png to desk@example.org today.", "Send logo@2x.png to email@example.com today."),
        ("icon@3x.min.webp react@18.2.0.tgz getty@tty1.service a@b.community2", None),
        ("DESK@EXAMPLE.MUSEUM, a@example.co.uk.Then a@example.orgPhone", "{0}, {0}.Then {0}Phone"),
        ("иван@пример.рф, ivan@xn--e1afmkfd.xn--p1ai, li@example.中国", "{0}, {0}, {0}"),
    ],
    ids=range(10),
)
def test_masking(text, expected):
    assert cleaning.mask_addresses(cleaning.mask_emails(text)) == (expected or text).format("email@example.com")


def test_languages():
    process = language_filter(["en"], 0.65, None)
    assert [process(document(text)).reason for text in (ENGLISH, GERMAN, "")] == [
        "",
        "language: de",
        "language: uncertain",
    ]
    with pytest.raises(MarinError, match="knows no language 'english'"):
        language_filter(["english"], 0.65, None)


def test_languages_by_a_fasttext_model(tmp_path):
    fasttext = pytest.importorskip("fasttext", reason="it has no wheels for Python 3.13")
    (lines := tmp_path / "lines").write_text(f"__label__en {ENGLISH}\n__label__de {GERMAN}\n" * 200)
    options = {"dim": 100, "lr": 1, "thread": 10, "verbose": 0}
    fasttext.train_supervised(str(lines), **options).save_model(model := str(tmp_path / "model.bin"))
    process = language_filter(["de"], 0.65, model)
    assert [process(document(text)).reason for text in (ENGLISH, GERMAN + "\n")] == ["language: en", ""]
    with pytest.raises(MarinError, match="not a fastText model"):
        language_filter(["de"], 0.65, str(lines))


def test_a_misspelt_setting_of_a_quality_rule_gets_the_nearest_name():
    from marin_assets.data.curation.quality import QualityRules

    with pytest.raises(MarinError, match=r"no argument 'min_doc_word'\. Did you mean 'min_doc_words'"):
        QualityRules({"gopher_quality": {"min_doc_word": 20}}, "en")


def test_contamination(tmp_path):
    long, short = random_texts(1, 30)[0].split(), "Which planet is the nearest to the Sun?"
    items = [
        {"query": " ".join(long), "choices": ["yes", "no"], "gold": 0},
        {"query": f"Question: {short}"},
        {"a": "b"},
    ]
    (path := tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, items)))
    index = EvaluationIndex({str(path): "quiz"}, (), 13)
    texts = [
        "Before: " + ",\n".join(long[5:18]).upper(),
        " ".join(long[5:17]),
        " ".join(long[17:25]) + " b yes",
        f"So {short.lower()} Mercury.",
        " ".join(long[-12:]) + " yes",
    ]
    assert [each.match for each in index.process(Batch(0, 0, list(map(document, texts)), []))] == [
        *("quiz#1", None, None, "quiz#2", "quiz#1")
    ]
    assert index.too_short == 1


def test_a_sample_ignores_order_and_copies_and_a_larger_one_holds_it():
    documents = list(map(document, random_texts(200, 3)))
    assert (
        sample_documents(documents, 20, 0)
        == sample_documents([*documents, *documents, document(" ")][::-1], 50, 0)[:20]
    )
    assert sample_documents(documents, 20, 0) != sample_documents(documents, 20, 1)


def real_texts(public_data):
    from pydoc_data.topics import topics

    import pyarrow.parquet

    articles = re.split(r"\n = [^=]+ = \n", (public_data / "wikitext-2/valid.txt").read_text())
    stories = pyarrow.parquet.read_table(next((public_data / "tinystories/data").glob("validation*")))["text"]
    return [text for text in (*articles, *stories.to_pylist(), *topics.values()) if text.strip()]


@pytest.mark.slow
@pytest.mark.parametrize("rules", [None, "gopher", "c4", "fineweb"])
def test_quality_rules_decide_as_a_datatrove_pipeline_does_on_real_text(project, public_data, rules):
    from datatrove.data import Document as Theirs
    from datatrove.pipeline import filters

    from marin_assets import filter_quality
    from marin_assets_tests.curation.corpora import kept, records

    gopher = [filters.GopherRepetitionFilter(), filters.GopherQualityFilter()]
    pipeline = {
        None: [*gopher, filters.C4QualityFilter(filter_no_terminal_punct=False), filters.FineWebQualityFilter()],
        "gopher": gopher,
        "c4": [filters.C4QualityFilter()],
        "fineweb": [filters.FineWebQualityFilter()],
    }[rules]
    texts = dict(enumerate(real_texts(public_data)))
    project.write("a.jsonl", records(texts))
    project.build(handle := filter_quality("a", "a.jsonl", "dev", rules=rules))
    documents = (Theirs(text, str(number)) for number, text in texts.items())
    for stage in pipeline:
        documents = stage(documents)
    expected = {each.id: each.text for each in documents}
    assert {id_: row["text"] for id_, row in kept(project, handle).items()} == expected
    assert 0 < len(expected) < len(texts)
