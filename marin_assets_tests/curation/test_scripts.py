"""Words and stop words in languages other than English."""

import json
import random
import unicodedata

import numpy as np
import pytest
import regex
import safetensors.numpy

from marin_assets.data.curation.classifier import MODEL_FILE, Classifier, train
from marin_assets.data.curation.contamination import EvaluationIndex
from marin_assets.data.curation.documents import Batch, Document
from marin_assets.data.curation.duplicates import MinHash
from marin_assets.data.curation.words import split_words

SON, DAUGHTER = "मेरा छोटा बेटा काला घोड़ा लाया", "मेरी छोटी बेटी काली घोड़ी लायी"
GERMAN = """Der Fluss entspringt hoch oben in den Bergen und fließt durch mehrere alte Städte.
Im Frühling schmilzt der Schnee, sodass viele Wiesen wochenlang unter Wasser stehen.
Früher brachten schwere Kähne Holz und Salz bis hinunter an die ferne Küste.
Heute fahren dort vor allem Ausflugsschiffe mit Gästen aus aller Welt.
An seinen Ufern wachsen Weiden, in denen zahlreiche seltene Vögel brüten.
Wer genug Zeit hat, kann dem Lauf mit dem Fahrrad bis zur Mündung folgen."""


def batch(*texts):
    return Batch(0, 0, [Document(str(number), text, {}) for number, text in enumerate(texts)], [])


@pytest.mark.parametrize(
    "text",
    [SON, "আমি বাংলায় গান গাই", "நான் தமிழ் பேசுகிறேன்", "كُتُبٌ جَدِيدَةٌ", "שָׁלוֹם עוֹלָם", "ọ̀rọ̀ yorùbá", "བོད་སྐད", "한국어 낱말"],
)
def test_a_mark_is_part_of_its_word(text):
    assert [word.decode() for word in split_words(text)] == regex.findall(r"\w+", unicodedata.normalize("NFKC", text))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("می\u200cخواهم soft\xadware", "میخواهم software"),  # noqa: RUF001
        ("I ❤\ufe0f snake_case\u200bé", "i snake case é"),
        ("日本語abc", "日 本 語 abc"),
        ("เมืองหลวงของอินเดียคืออะไร", "เมื องหลวงของอิ นเดี ยคื ออะไร"),
    ],
)
def test_joiners_symbols_and_scripts_without_spaces(text, words):
    assert b" ".join(split_words(text)).decode() == words


def test_texts_that_differ_in_their_vowel_signs_are_no_duplicates():
    method = MinHash(0.8, 5)
    son, daughter, again = method.sign(batch(SON, DAUGHTER, SON + "।").documents)["sketch"]
    assert (son == daughter).sum() < 10 < method.min_agreement < (son == again).sum()


def test_an_item_is_as_long_as_its_words(tmp_path):
    short, long = "भारत की राजधानी क्या है", f"{SON} और फिर घर चला गया"
    thai = "แม่น้ำเจ้าพระยาไหลผ่านกรุงเทพมหานครก่อนที่จะลงสู่อ่าวไทยที่จังหวัดสมุทรปราการซึ่งอยู่ทางทิศใต้"
    (path := tmp_path / "quiz.jsonl").write_text("\n".join(json.dumps({"query": each}) for each in (short, long, thai)))
    found = EvaluationIndex({str(path): "quiz"}, (), 13).process(
        batch(f"पूछा: {short}?", f"कल {long}।", f"เขาบอก{thai}ของ")
    )
    assert [each.match for each in found] == [None, "quiz#2", "quiz#3"]


def test_a_classifier_splits_words_as_it_was_trained(tmp_path):
    def scores():
        return [
            each.document.fields["s"] for each in Classifier.load(str(tmp_path)).add_scores(batch(SON, DAUGHTER), "s")
        ]

    generator = random.Random(0)
    texts = [f"{' '.join(generator.choices(text.split(), k=6))} {n}" for n in range(30) for text in (SON, DAUGHTER)]
    train(texts, [0, 1] * 30, 0.2)[0].save(str(tmp_path))
    assert scores() == pytest.approx([0, 1], abs=0.2)
    arrays = safetensors.numpy.load_file(tmp_path / MODEL_FILE)
    assert arrays["format"].item() == 2
    safetensors.numpy.save_file(arrays | {"format": np.array([1])}, tmp_path / MODEL_FILE)
    assert len(set(scores())) == 1
    assert train([f"größer {n % 2} {n}" for n in range(30)], [0, 1] * 15, 0.2)[0].format == 1


def test_gopher_counts_the_stop_words_of_the_language(capsys):
    from marin_assets.data.curation.quality import QualityRules
    from marin_assets.data.curation.stop_words import stop_words_of
    from marin_assets.steps.curation.filters import RULES

    def reason(language, **settings):
        rules = {name: settings if name == "gopher_quality" else {} for name in RULES}
        return QualityRules(rules, language).process(Document("a", GERMAN, {})).reason

    assert [reason("de"), reason("deu_Latn")] == ["", ""]
    assert reason("en") == reason("de", stop_words=["le", "la"]) == "gopher_quality: enough_stop_words"
    for language, word in {"fra": "les", "ru": "и", "no": "og", "hin_Deva": "और", "zh": "的", "ko": "그"}.items():
        assert word in stop_words_of(language)
    assert reason("sw") == ""
    assert "no stop words for 'sw'" in capsys.readouterr().out
