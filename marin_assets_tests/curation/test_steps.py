import json
import re

import pytest

from marin_assets import (
    MarinError,
    TokenizedCache,
    adopt,
    decontaminate,
    deduplicate,
    extract_text,
    filter_documents,
    filter_language,
    filter_quality,
    keep_top,
    label_documents,
    map_documents,
    mask_pii,
    normalize_text,
    split_documents,
    tokenized,
)
from marin_assets_tests.curation.corpora import kept, random_texts, records, removed, rows
from marin_assets_tests.support.project import VERSION

QUESTION = "Which of the planets in our solar system is the nearest to the Sun?"


def count_words(document, *, key):
    return {**document, key: len(document["text"].split())}


def is_allowed(document, *, banned):
    with open(banned) as file:
        return file.read() not in document["text"]


def forget_to_return(document):
    document["text"].upper()


def test_steps_compose_keep_ids_and_explain_what_they_removed(project):
    pages = {
        "good": "A long page of text. Write to ann@site.test for more of it.",
        "short": "A short page.",
        "spam": "Buy pills now.",
        "leak": f"Try this. {QUESTION}",
        "empty": "",
    }
    for name, text in pages.items():
        project.write(f"site/{name}.html", f"<title>{name}</title><nav>Menu</nav><main><p>{text}</p></main>")
    project.write("quiz.jsonl", json.dumps({"query": QUESTION}))
    project.write("banned.txt", "pills")
    text = extract_text("text", "./site", VERSION)
    arguments = {"banned": adopt("banned", "banned.txt", VERSION)}
    allowed = filter_documents("allowed", mask_pii("masked", text, VERSION), is_allowed, VERSION, arguments=arguments)
    clean = decontaminate("clean", allowed, "quiz.jsonl", VERSION)
    counted = map_documents("counted", clean, count_words, VERSION, arguments={"key": "words"})
    project.build(best := keep_top("best", counted, VERSION, share=0.5, key="words"))
    expected = pages["good"].replace("ann@site.test", "email@example.com")
    assert list(kept(project, best).values()) == [{"id": "good.html#1", "text": expected, "title": "good", "words": 12}]
    assert [removed(project, handle) for handle in (text, allowed, clean, best)] == [
        {"empty.html#1": ("no_main_text", None)},
        {"spam.html#1": ("is_allowed", None)},
        {"leak.html#1": ("contaminated", "quiz.jsonl#1")},
        {"short.html#1": ("low words", None)},
    ]
    funnel = project.folder(best).record().summary["funnel"]["rows"]
    assert [tuple(row[:3]) for row in funnel] == [
        *(("text", 5, 4), ("masked", 4, 4), ("allowed", 4, 3), ("clean", 3, 2), ("counted", 2, 2), ("best", 2, 1))
    ]
    assert "Buy pills now." in project.cli("show", "allowed")


def test_a_step_accounts_for_all_that_it_removed_and_shows_crawled_pages_by_url(project):
    pages = ["Это страница на русском языке.", "これは日本語のページです。", "Αυτή είναι μια σελίδα.", "זהו דף בעברית."]
    lines = [{"id": f"<urn:uuid:{n}>", "url": f"https://site.test/{n}", "text": text} for n, text in enumerate(pages)]
    project.write("a.jsonl", "\n".join(map(json.dumps, [*lines, {**lines[1], "id": "own"}])))
    project.build(handle := filter_language("a", "a.jsonl", VERSION))
    summary = project.folder(handle).record().summary
    assert len(summary["reasons"]["rows"]) == 4
    (log,) = project.path(handle).glob(".marin/attempts/*/worker.log")
    assert sum(map(int, re.findall(r"; (\d+) ", log.read_text()))) == summary["removed"] == 5
    assert {row[1] for row in summary["removed_examples"]["rows"]} == {"own", *(line["url"] for line in lines)}


def test_a_split_is_stable_keeps_copies_together_and_reaches_the_token_cache(project, small_tokenizer):
    texts = dict(enumerate(random_texts(1000, 3)))
    project.write("a.jsonl", records(texts))
    project.write("b.jsonl", records({f"again {number}": texts[number] for number in range(999, 0, -2)}))
    first, second = (split_documents(name, f"{name}.jsonl", VERSION, validation=0.2) for name in "ab")
    project.build(cache := tokenized("tokens", first, small_tokenizer, VERSION), second)
    held_out = set(map(int, kept(project, first, "validation")))
    assert 160 < len(held_out) < 240
    assert set(kept(project, second, "validation")) == {f"again {number}" for number in held_out if number % 2}
    sizes = [len(TokenizedCache.open(project.path(cache), split)) for split in ("train", "validation")]
    assert sizes == [1000 - len(held_out), len(held_out)]


def test_a_split_warns_of_a_side_that_is_empty(project):
    project.write("a.txt", "one\ntwo")
    project.build(handle := split_documents("a", "a.txt", VERSION, validation=1e-9))
    (log,) = project.path(handle).glob(".marin/attempts/*/worker.log")
    assert re.findall("warning: the (.*) split has none of the 2 documents", log.read_text()) == ["validation"]


def test_bad_records_fail_the_step_or_are_kept_among_the_removed(project):
    project.write("a.jsonl", '{"text": "a  ", "n": [1]}\n{broken\n')
    assert "a.jsonl, line 2: not valid JSON" in project.error(normalize_text("a", "a.jsonl", "dev"))
    project.build(handle := normalize_text("a", "a.jsonl", "dev", skip_bad_records=True))
    assert kept(project, handle) == {"a.jsonl#1": {"id": "a.jsonl#1", "text": "a", "n": [1]}}
    (bad,) = rows(project.path(handle) / "removed")
    assert (bad["reason"], bad["place"], bad["text"]) == ("bad_record", "line 2", "{broken")


def test_a_step_that_keeps_nothing_warns_and_the_next_one_reads_no_removed_document(project, small_tokenizer):
    project.write("a.txt", "\u200b")
    nothing = normalize_text("a", "a.txt", VERSION)
    for source in (nothing, nothing / "**/*.parquet"):
        assert "there is no text in" in project.error(tokenized("tokens", source, small_tokenizer, VERSION))
    project.build(tokenized("tokens", nothing / "removed/*.parquet", small_tokenizer, VERSION))
    assert not project.folder(nothing).record().checks["documents_kept"]["passed"]


def test_a_mistake_in_a_function_or_a_field_names_the_document(project):
    project.write("a.txt", "text")
    failed = project.try_build(map_documents("a", "a.txt", forget_to_return, VERSION), keep_top("b", "a.txt", VERSION))
    assert "forget_to_return failed on a.txt#1: it must return the new text" in failed.failed["a"]
    assert "a.txt#1 has no field 'score'" in failed.failed["b"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: map_documents("a", "a.txt", lambda document: "", "dev"), "lambda"),
        (lambda: map_documents("a", "a.txt", count_words, "dev"), "key"),
        (lambda: deduplicate("a", "a.txt", "dev", threshold=80), "threshold"),
        (lambda: deduplicate("a", "a.txt", "dev", treshold=0.9), "no argument 'treshold'. Did you mean 'threshold'"),
        (lambda: filter_quality("a", "a.txt", "dev", rules=["gofer"]), "gofer"),
        (lambda: split_documents("a", "a.txt", "dev", validation=1), "validation"),
        (lambda: mask_pii("b", split_documents("a", "a.txt", "dev"), "dev"), "has two splits"),
        (lambda: mask_pii("a", "a.txt", "dev", encoding="latin-99"), "encoding"),
        (lambda: label_documents("a", "a.txt", "r", "m", "dev", endpoint="https://u:secret@h/v1"), "OPENAI_API_KEY"),
    ],
)
def test_a_bad_argument_fails_as_the_handle_is_made(make, message):
    with pytest.raises(MarinError, match=re.escape(message)) as error:
        make()
    assert "secret" not in str(error.value)
