import math
import shutil

import pytest

from marin_assets import MarinError, perplexity, tokenized, train_tokenizer
from marin_assets_tests.evals.conftest import results
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import jsonl, sentences

TEXTS = ["The cat sees 🙂 一二三.", "", "a <|endoftext|> b", " ".join(sentences(30))]


def test_each_token_of_each_text_is_scored_once_and_bytes_are_utf8(project, model, small_tokenizer):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    project.write("texts.jsonl", jsonl(TEXTS))
    project.write("other.jsonl", jsonl(["Never scored."]))
    whole = tokenized("whole", "texts.jsonl", small_tokenizer, VERSION)
    split = tokenized("split", "other.jsonl", small_tokenizer, VERSION, validation="texts.jsonl")
    project.build(handle := perplexity("evals/a", model, {"whole": whole, "split": split}, VERSION))
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    losses = []
    for text in TEXTS:
        ids = [tokenizer.eos_token_id, *tokenizer.encode(text, split_special_tokens=True)]
        for start in range(1, len(ids), 64):
            end = min(start + 64, len(ids))
            with torch.no_grad():
                logits = theirs(torch.tensor([ids[max(end - 65, 0) : end - 1]])).logits[0, start - end :]
            losses += torch.nn.functional.cross_entropy(logits, torch.tensor(ids[start:end]), reduction="none").tolist()
    assert len(losses) > 4 * 64
    size = len("".join(TEXTS).encode())
    for found in results(project, handle).values():
        assert (found["tokens"], found["bytes"]) == (len(losses), size)
        assert found["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
        assert found["bits_per_byte"] == pytest.approx(sum(losses) / math.log(2) / size, rel=1e-5)


def test_a_tokenizer_that_does_not_fit_is_refused_before_the_weights_are_read(project, model):
    shutil.copytree(model, "broken")
    project.write("broken/model.safetensors", "no weights")
    project.write("texts.jsonl", jsonl(["quite different words"] * 9))
    tokens = tokenized("tokens", "texts.jsonl", train_tokenizer("other", "texts.jsonl", 270, VERSION), VERSION)
    assert "not tokenized with the tokenizer of ./broken" in project.error(
        perplexity("a", "./broken", {"a": tokens}, VERSION)
    )


def test_bad_arguments_fail_when_the_handle_is_made(cache):
    for model, datasets, message in [
        ("./model", {}, "non-empty dict"),
        ("./model", [cache], "non-empty dict"),
        ("./model", {"a": "texts.jsonl"}, "a token cache"),
        (cache, {"a": cache}, "model must be a Hub id"),
    ]:
        with pytest.raises(MarinError, match=message):
            perplexity("a", model, datasets, VERSION)
