import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from marin_assets import TokenizedCache
from marin_assets.data import cache_writer
from marin_assets.data.fast_encoder import FastEncoder
from marin_assets.data.tokenizer import Tokenizer
from marin_assets_tests.data.test_token_cache import write_cache
from marin_assets_tests.data.test_tokenizer import word_tokenizer
from marin_assets_tests.support.text import sentences

EOS = "<|endoftext|>"
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA_3.replace("{1,3}", "")


def smollm2():
    from huggingface_hub import hf_hub_download

    return json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "tokenizer.json")).read_text())


def variant(gpt2, name):
    if name == "smollm2":
        return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(smollm2())), EOS)
    backend = tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json"))
    if name != "gpt2":
        split = splitting(QWEN if name == "qwen" else LLAMA_3)
        backend.model.ignore_merges = name == "llama 3"
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    if name == "qwen":
        backend.normalizer = normalizers.NFC()
        backend.add_tokens(["<think>"])
    return Tokenizer(backend, EOS)


@pytest.mark.parametrize("name", ["gpt2", "llama 3", "qwen", "smollm2"])
def test_the_ids_are_the_references(gpt2, name):
    tokenizer, generator = variant(gpt2, name), random.Random(0)
    # The last three are new in Unicode 17, which the two libraries need not both know.
    pieces = [*"ab Z'\n\r\t19.,é🙂一", "'LL", "  ", "e\u0301", "<think>", EOS, "\u088f", "\U00011de0", "\U000323b0"]
    pieces += [chr(code) for code in generator.sample(range(0x20000), 300) if not 0xD800 <= code < 0xE000][:200]
    pieces += [*"½²٣Ⅷ\xa0\u3000\x04\x1c\x1d"] * 4  # SmolLM2 sets numerals apart, and has no token for some bytes.
    weights = [30] * 17 + [1] * (len(pieces) - 17)
    texts = ["".join(generator.choices(pieces, weights, k=generator.randrange(40))) for _ in range(5000)]
    texts.append(" ".join(sentences(4000)))
    fast, reference = (
        tokenizer.encode_documents(texts, FastEncoder.of(tokenizer).encode_pieces),
        tokenizer.encode_documents(texts),
    )
    assert all(map(np.array_equal, fast, reference))


def small_bpe(merges, *rules, use_regex=False):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence([*rules, pre_tokenizers.ByteLevel(False, use_regex=use_regex)])
    return backend


def splitting(pattern):
    return pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")


def assert_same_ids(backend, texts):
    tokenizer = Tokenizer(backend, EOS)
    fast = FastEncoder.of(tokenizer).encode_pieces(texts)
    assert [each.tolist() for each in fast] == [each.tolist() for each in tokenizer.encode_pieces(texts)]


def test_digits_are_set_apart_beside_every_kind_of_neighbour():
    """Any two bytes but digits merge, so that a cut in the wrong place shows."""
    others = " \n\xa0\u3000²Ⅷ\U0001d7d8's"
    symbols = set(pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(others)[0][0])
    merges = list(itertools.product(sorted(symbols), repeat=2))
    texts = ["".join(each) for length in range(5) for each in itertools.product(others + "1", repeat=length)]
    assert_same_ids(small_bpe(merges, pre_tokenizers.Digits(individual_digits=True), use_regex=True), texts)


def test_an_added_token_is_found_in_its_normalized_form():
    backend = small_bpe([], splitting(QWEN))
    backend.normalizer = normalizers.NFC()
    backend.add_tokens(["cafe\u0301", "\u212a2"])  # The Kelvin sign becomes an ASCII letter.
    assert_same_ids(backend, ["plain", "a caf\xe9", "a cafe\u0301", "K2"])


@pytest.mark.parametrize(
    "rule", [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Split("<br>", "removed")]
)
def test_a_rule_that_gigatoken_would_ignore_takes_the_reference(rule):
    assert FastEncoder.of(Tokenizer(small_bpe([("Ġ", "ĉ")], rule, splitting(QWEN)), EOS)) is None


def test_other_tokenizers_take_the_reference(gpt2):
    digits = smollm2() | {"model": json.loads((gpt2 / "tokenizer.json").read_text())["model"], "added_tokens": []}
    lower_case = json.loads((gpt2 / "tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    for backend in (
        word_tokenizer(),
        *(tokenizers.Tokenizer.from_str(json.dumps(each)) for each in (digits, lower_case)),
    ):
        assert FastEncoder.of(Tokenizer(backend, EOS)) is None


def test_nothing_is_kept_of_a_fast_encoder_that_gives_a_wrong_id(tmp_path, small_tokenizer, monkeypatch, capsys):
    tokenizer, files = Tokenizer.from_folder(str(small_tokenizer)), [sentences(50), ["late"]]
    expected = [ids.tolist() for ids in write_cache(tmp_path / "reference", tokenizer, files)]
    encode = FastEncoder._encode

    def wrong(self, texts):
        """Unnoticed in the first file, whose last document is not sampled."""
        encoded = encode(self, texts)
        if list(texts) in files:
            encoded = encoded._replace(ids=np.append(encoded.ids[:-1], encoded.ids[-1] + 1))
        return encoded

    monkeypatch.setattr(cache_writer, "FAST_FROM_BYTES", 0)
    monkeypatch.setattr(FastEncoder, "_encode", wrong)
    write_cache(tmp_path / "cache", tokenizer, files, task_bytes=1)
    assert "differs from the tokenizer on 'late'" in capsys.readouterr().out
    assert [ids.tolist() for ids in TokenizedCache.open(tmp_path / "cache")] == expected
