import json
import random

import numpy as np
import pytest

from marin_assets import keep_top, label_documents, score_documents, train_classifier
from marin_assets.data.curation import classifier
from marin_assets.data.curation.labels import Endpoint, parse_score
from marin_assets.errors import MarinError
from marin_assets_tests.curation.corpora import kept, random_texts, records, removed
from marin_assets_tests.support.endpoint import LoopbackEndpoint
from marin_assets_tests.support.project import VERSION

TOPIC = ["theorem", "proof", "lemma", "integral", "matrix", "prime"]


def planted_score(text):
    return min(5, sum(map(text.count, TOPIC)) // 2)


@pytest.fixture
def endpoint():
    with LoopbackEndpoint(lambda question: f"It has 99 merits.\nScore: {planted_score(question)}") as server:
        yield server


@pytest.fixture
def pool(project):
    """Every tenth document is all about the topic, and the others touch on it at most."""
    generator = random.Random(0)
    texts = {
        number: " ".join([text, *generator.choices(TOPIC, k=generator.randrange(4) if number % 10 else 10)])
        for number, text in enumerate(random_texts(1000, 30))
    }
    project.write("pool.jsonl", records(texts))
    return "pool.jsonl"


def labels(pool, endpoint, version=VERSION, **options):
    return label_documents("labels", pool, "Is it mathematics?", "a-model", version, endpoint=endpoint.url, **options)


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("A score of 5 is rare.\n**Score:** 3", 3),
        ('{"score": 4}', 4),
        ("Educational score (0-5): 2/5", 2),
        ("4\nIt is clear.", 4),
        ("Score: 2\n\nIt would need examples for a score of 5.", 2),
        ("Score:\n1. Clear\n2. Good\nOverall fine", None),
        ("Score: 7", None),
        ("It lists 3 things.", None),
        ("", None),
    ],
)
def test_scores_in_answers(answer, score):
    assert parse_score(answer, 5) == score


def test_planted_labels_are_learned_and_the_kept_share_is_the_planted_one(project, pool, endpoint):
    model = train_classifier("classifier", labels(pool, endpoint, count=300), VERSION)
    project.build(best := keep_top("best", score_documents("scored", pool, model, VERSION), VERSION, share=0.1))
    assert len(found := kept(project, best)) == 100
    assert sum(int(id_) % 10 == 0 for id_ in found) >= 95
    results = json.loads((project.path(model) / "results.json").read_text())
    assert (results["held_out_documents"], results["training_documents"]) == (60, 240)
    assert results["mean_absolute_error"] < 0.7 * results["mean_absolute_error_of_a_constant"]


def test_random_labels_give_no_held_out_gain():
    _, results = classifier.train(random_texts(500, 30), np.random.default_rng(0).integers(0, 6, 500).tolist(), 0.2)
    assert abs(results["rank_correlation"]) < 0.25


def test_transient_errors_are_retried_and_no_label_is_paid_for_twice(project, pool, endpoint, monkeypatch):
    endpoint.key, endpoint.credit = "a-made-up-key", 25
    assert "Set OPENAI_API_KEY" in project.error(labels(pool, endpoint, count=40))
    monkeypatch.setenv("OPENAI_API_KEY", endpoint.key)
    endpoint.faults = [429, 500, 503]
    assert "insufficient_quota" in project.error(labels(pool, endpoint, count=40))
    endpoint.no_credit = 400
    assert "refuses every request" in project.error(labels(pool, endpoint, count=40))
    endpoint.credit = 1000
    project.build(labels(pool, endpoint, count=40))
    project.build(larger := labels(pool, endpoint, "dev", count=60))
    assert list(endpoint.paid.values()) == [1] * 60
    assert all(row["score"] == planted_score(row["text"]) for row in kept(project, larger).values())
    stored = b"".join(path.read_bytes() for path in (project.root / "store").rglob("*") if path.is_file())
    assert endpoint.key.encode() not in stored


def test_a_flagged_text_is_set_aside_and_errors_that_come_with_status_200_are_retried(project, endpoint):
    project.write("a.jsonl", records({"a": "good", "b": "good too", "c": "grim"}))
    endpoint.answer, endpoint.is_flagged = lambda question: "Score: 1", lambda question: "grim" in question
    half = {"message": {"content": "Score: 5"}, "finish_reason": "error"}
    down = {"error": {"code": 502, "message": "The model is down"}}
    endpoint.late_errors = [down, {"choices": [half | down]}, {"choices": [half]}]
    project.build(handle := labels("a.jsonl", endpoint))
    assert removed(project, handle) == {"c": ("refused", None)}
    assert [row["score"] for row in kept(project, handle).values()] == [1, 1]


@pytest.mark.parametrize(
    ("late_errors", "message"),
    [([{"error": {"code": 402, "message": "No credits"}}], "status 402.*No credits"), ([], "Set OPENAI_API_KEY")],
)
def test_an_account_that_is_refused_everything_stops_the_labelling(endpoint, late_errors, message):
    endpoint.late_errors, endpoint.is_flagged = late_errors, lambda question: not late_errors
    with pytest.raises(MarinError, match=message):
        Endpoint(endpoint.url, 1).ask_all([{"model": "a", "messages": [{"content": "Rate it."}]}], print)


def test_answers_without_a_score_are_kept_apart_and_mostly_such_answers_fail(project, endpoint):
    project.write("a.jsonl", records({"a": "good", "b": "good too", "c": "odd"}, answer="its own"))
    endpoint.answer = lambda question: "I would rather not." if "odd" in question else "Score: 1"
    project.build(handle := labels("a.jsonl", endpoint))
    assert removed(project, handle) == {"c": ("no_score", None)}
    assert [kept(project, handle)["a"][name] for name in ("answer", "label_answer")] == ["its own", "Score: 1"]
    project.write("b.txt", "odd")
    assert "only 0 of 1 answers hold a score" in project.error(labels("b.txt", endpoint, "dev"))


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_a_local_models_label_is_its_expected_digit_as_transformers_computes_it(project):
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "A prime has exactly two divisors."
    project.write("a.txt", text)
    first, again = (label_documents(each, "a.txt", "Is it mathematics?", name, VERSION) for each in "ab")
    project.build(first)
    project.build(again)
    assert "computing 0 labels; 1 are known already" in project.cli("logs", "b")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    asked = f"Is it mathematics?\n\n<document>\n{text}\n</document>\n\nAnswer with one digit from 0 to 5."
    question = [{"role": "user", "content": asked}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False) + "Score: "
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(name, dtype="float32")(torch.tensor([tokenizer.encode(prompt)]))
    chances = logits.logits[0, -1, tokenizer.convert_tokens_to_ids(list("012345"))].softmax(0)
    assert kept(project, again)["a.txt#1"]["score"] == pytest.approx(float(chances @ torch.arange(6.0)), abs=0.011)
