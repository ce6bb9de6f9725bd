import json
import shutil
import sys

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from marin_assets import MarinError
from marin_assets.data import tokenizer as module
from marin_assets.data.tokenizer import Tokenizer
from marin_assets_tests.support.text import sentences

GPT2_EOS = 50256


def ids_of(tokenizer, text):
    return tokenizer.encode_documents([text])[0].tolist()


def saved(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer.from_folder(str(folder))


def word_tokenizer(template=None):
    backend = tokenizers.Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "?": 2, "a": 3, "b": 4}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    return backend


@pytest.mark.parametrize(
    ("template", "expected"),
    [(None, [3, 4, 1]), ("<s> $A", [0, 3, 4, 1]), ("<s> $A </s>", [0, 3, 4, 1]), ("$A </s>", [3, 4, 1])],
)
def test_at_most_one_bos_the_plain_ids_and_one_eos(tmp_path, template, expected):
    tokenizer = saved(tmp_path, word_tokenizer(template), bos_token="<s>", eos_token={"content": "</s>"})
    assert ids_of(tokenizer, "a b") == expected


def test_a_tokenizer_without_an_eos_is_refused(tmp_path):
    with pytest.raises(MarinError, match="declares no EOS"):
        saved(tmp_path, word_tokenizer())


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    backend = word_tokenizer()
    backend.enable_truncation(2)
    backend.enable_padding(length=8)
    assert ids_of(saved(tmp_path, backend, eos_token="</s>"), "a b a b") == [3, 4, 3, 4, 1]


def test_gpt2_gives_the_ids_of_transformers_and_its_eos_is_found_in_the_models_config(gpt2):
    from transformers import AutoTokenizer

    text = "Hello,  world! It's 🙂 一\n"
    assert ids_of(Tokenizer.from_folder(str(gpt2)), text) == [
        *AutoTokenizer.from_pretrained(gpt2).encode(text),
        GPT2_EOS,
    ]


@pytest.mark.parametrize("is_special", [True, False])
def test_the_text_of_the_eos_stays_text(gpt2, tmp_path, is_special):
    folder = shutil.copytree(gpt2, tmp_path / "copy")
    content = json.loads((folder / "tokenizer.json").read_text())
    content["added_tokens"][0]["special"] = is_special
    (folder / "tokenizer.json").write_text(json.dumps(content))
    tokenizer = Tokenizer.from_folder(str(folder))
    ids = ids_of(tokenizer, "before<|endoftext|>after")
    assert ids.index(GPT2_EOS) == len(ids) - 1
    assert tokenizer.decode(ids) == "before<|endoftext|>after"


def test_an_eos_in_the_ordinary_vocabulary_ends_no_document(tmp_path):
    pieces = [("</s>", 0.0), *((character, -5.0) for character in "</s>ab")]
    tokenizer = saved(tmp_path, tokenizers.Tokenizer(models.Unigram(pieces)), eos_token="</s>")
    ids = ids_of(tokenizer, "a</s>b")
    assert ids.index(0) == len(ids) - 1
    assert tokenizer.decode(ids).replace(" ", "") == "a</s>b"


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_a_long_document_has_the_ids_that_it_would_have_whole(small_tokenizer, monkeypatch, add_prefix_space):
    monkeypatch.setattr(module, "PIECE_CHARACTERS", 500)
    backend = tokenizers.Tokenizer.from_file(str(small_tokenizer / "tokenizer.json"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer, text = Tokenizer(backend, "<|endoftext|>"), "\n\n".join(sentences(300))
    assert len(tokenizer.pieces(text)) > 20
    assert ids_of(tokenizer, text)[:-1] == backend.encode(text).ids


def test_megabytes_of_spaces_are_lossless_in_bounded_memory(project, gpt2):
    code = f"""
        import resource, sys
        from marin_assets.data.tokenizer import Tokenizer

        def megabytes():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)

        tokenizer = Tokenizer.from_folder({str(gpt2)!r})
        text = "start" + " " * 8_000_000 + "end"
        before = megabytes()
        ids = tokenizer.encode_documents([text]).ids
        print(megabytes() - before)
        assert "".join(tokenizer.decode(ids[i : i + 100_000].tolist()) for i in range(0, len(ids), 100_000)) == text
    """
    assert int(project.command(sys.executable, project.write("measure.py", code))) < 400


def test_saving_keeps_the_identity_and_transformers_loads_it(gpt2, small_tokenizer, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = Tokenizer.from_folder(str(gpt2))
    tokenizer.save(str(tmp_path))
    assert Tokenizer.from_folder(str(tmp_path)).identity == tokenizer.identity
    assert Tokenizer.from_folder(str(small_tokenizer)).identity != tokenizer.identity
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (loaded.eos_token_id, loaded.encode("a b")) == (GPT2_EOS, tokenizer.encode("a b"))
