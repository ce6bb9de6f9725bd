"""What the files beside a tokenizer.json declare, against `transformers`."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from marin_assets import MarinError, generate, pretokenized, tokenized, train_tokenizer
from marin_assets.artifacts.graph.recipe import KnownFiles
from marin_assets.data.bpe import train_bpe
from marin_assets.data.byte_level import SYMBOLS
from marin_assets.data.chat import encode_prompt
from marin_assets.data.declarations import SAVED_SETTINGS, Declarations
from marin_assets.data.items import read_prompts
from marin_assets.data.lost_text import LossCounter
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.steps.sources.tokenizer_files import read_section
from marin_assets_tests.data.test_fast_encoder import LLAMA_3, QWEN, small_bpe, splitting
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.text import sentences

EOS = "<|endoftext|>"


def ascii_bpe():
    """Ids 0 to 95 are characters, 96 is the EOS and 97 another special token."""
    vocabulary = {character: id_ for id_, character in enumerate(map(chr, [10, *range(32, 127)]))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(["</s>", "<end>"])
    return backend


def saved(folder, backend=None, **files):
    folder.mkdir(exist_ok=True)
    (backend or ascii_bpe()).save(str(folder / "tokenizer.json"))
    basics = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    for name, content in (files | {"tokenizer_config": basics | files.get("tokenizer_config", {})}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Tokenizer.from_folder(str(folder))


def theirs(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def corrections(handle, *folders, written=()):
    """Those that concern the artifact if release 0.1 built it."""
    files = KnownFiles([str(path) for folder in folders for path in folder.iterdir()], list(map(str, written)))
    return handle.recipe.corrections_since(1, lambda: files)


def listed(*tokens):
    return {"added_tokens_decoder": {str(id_): {"content": text, **flags} for id_, text, flags in tokens}}


DECLARED = {
    "listed": {"tokenizer_config": listed((98, "<note>", {}))},
    "by id, with a gap": {"tokenizer_config": listed((100, "<x>", {"special": True}), (99, "<note>", {}))},
    "id taken": {"tokenizer_config": listed((97, "<note>", {}))},
    "other flags": {"tokenizer_config": listed((97, "<end>", {"special": True, "lstrip": True, "rstrip": True}))},
    "listed EOS": {"tokenizer_config": listed((98, "<x>", {})) | {"eos_token": "<x>"}},
    "named": {"tokenizer_config": {"pad_token": "<x>", "bos_token": "<note>"}},
    "own name": {"tokenizer_config": {"image_token": "<x>", "additional_special_tokens": ["<note>"]}},
    "extra": {"tokenizer_config": {"extra_special_tokens": {"note_token": "<note>"}}},
    "in the map": {"special_tokens_map": {"unk_token": {"content": "<x>", "lstrip": True}}},
    "in the older list": {"added_tokens": {"<x>": 99, "<note>": 98, "</s>": 96}},
    "special in the older list": {
        "added_tokens": {"<note>": 98, "<x>": 99},
        "special_tokens_map": {"additional_special_tokens": ["<x>"], "pad_token": "<note>"},
    },
    "extra in the older list": {
        "added_tokens": {"<note>": 98, "<x>": 99},
        "tokenizer_config": {"additional_special_tokens": ["<x>"]},
    },
    "EOS in the older list": {"added_tokens": {"<note>": 98, "<x>": 99}, "tokenizer_config": {"eos_token": "<x>"}},
    "another EOS in the map": {"special_tokens_map": {"eos_token": "<end>"}},
}
HARMLESS = {
    "nothing": {},
    "repeated": {"tokenizer_config": listed((96, "</s>", {"special": True})) | {"unk_token": "<end>"}},
    "a BOS by a switch": {"tokenizer_config": {"bos_token": "<end>", "add_bos_token": True}},
    "an outdated map": {"tokenizer_config": listed(), "special_tokens_map": {"eos_token": "<end>", "cls_token": "<x>"}},
    "an older list that repeats": {"added_tokens": {"</s>": 96, "<end>": 97}},
    "an older list whose id is taken": {"added_tokens": {"<note>": 97}},
    "an outdated list": {"tokenizer_config": listed(), "added_tokens": {"<note>": 98}},
    "the same EOS": {"config": {"eos_token_id": 96}},
}


@pytest.mark.parametrize("case", DECLARED | HARMLESS)
def test_declared_tokens_have_the_ids_of_transformers(tmp_path, case):
    ours, text = saved(tmp_path / "a", **(DECLARED | HARMLESS)[case]), "a<note>b <x> <end> c</s>"
    reference = theirs(tmp_path / "a")
    ours.save(str(tmp_path / "copy"))
    for each in (ours, Tokenizer.from_folder(str(tmp_path / "copy"))):
        assert each.encode_markup(text) == (ids := reference.encode(text))
        assert each.encode(text) == reference.encode(text, split_special_tokens=True)
        assert each.decode(ids) == reference.decode(ids, skip_special_tokens=True)
        assert (each.eos_id, each.vocab_size, each.identity) == (reference.eos_token_id, len(reference), ours.identity)
    handle = tokenized("a", "a.txt", tmp_path / "a", VERSION)
    assert len(corrections(handle, tmp_path / "a")) == (case in DECLARED)
    state = handle.recipe.tokenizer_sources()[0].observe(None, False)
    assert ("added_tokens.json" in state.files) == case.endswith("the older list")
    assert case != "listed" or ours.encode("a<note>b") == [66, 98, 67]


def test_a_caches_own_tokenizer_keeps_the_ids_that_it_was_saved_with(tmp_path):
    assert saved(tmp_path, tokenizer_config=SAVED_SETTINGS | {"pad_token": "<pad>"}).vocab_size == 98


@pytest.mark.parametrize("content", [["<x>"], {"x": {"content": "<x>"}}, {"98": {"special": True}}])
def test_a_malformed_list_of_tokens_is_refused(tmp_path, content):
    with pytest.raises(MarinError, match=r"maps no ids to tokens|has no text"):
        saved(tmp_path, tokenizer_config={"added_tokens_decoder": content})


@pytest.mark.parametrize(
    ("config", "generation", "expected", "is_corrected"),
    [
        ([96, 97], None, {96, 97}, True),
        (97, None, {96, 97}, True),
        ([96, 97], {"do_sample": True}, {96, 97}, True),
        ([96, 97], {"eos_token_id": 96}, {96}, False),
        (96, {"eos_token_id": [5, 97]}, {5, 96, 97}, False),
    ],
)
def test_the_ids_that_end_a_text(tmp_path, config, generation, expected, is_corrected):
    files = {"config": {"eos_token_id": config}} | ({"generation_config": generation} if generation else {})
    saved(tmp_path / "a", **files).save(str(tmp_path / "copy"))
    assert [Tokenizer.from_folder(str(tmp_path / name)).stop_ids for name in ("a", "copy")] == [expected] * 2
    assert len(corrections(generate("a", tmp_path / "a", "a.txt", VERSION), tmp_path / "a")) == is_corrected


def test_rules_of_generation_that_are_not_applied_are_named():
    stored = {"repetition_penalty": 1.1, "num_beams": 1, "suppress_tokens": [], "top_k": 20, "temperature": 0.5}
    declared = Declarations("it", {}, {}, {}, stored, None)
    assert declared.unapplied_rules(is_sampling=False) == ["repetition_penalty=1.1"]
    assert declared.unapplied_rules(is_sampling=True) == ["repetition_penalty=1.1", "top_k=20"]


def test_trained_added_tokens_decode_as_themselves_here_and_in_transformers(tmp_path):
    added = ["café", "(ñ)", "Łódź", "日本", "crème brûlée", "é", "ß", "cafÃ©"]
    trained = train_bpe(sentences(50), 300, EOS, [EOS, "<fin·é>"], added)
    trained.save(str(tmp_path))
    ours, reference, text = Tokenizer.from_folder(str(tmp_path)), theirs(tmp_path), f"un {' '.join(added)} 鳥 thé noir"
    assert [len(ours.encode(token)) for token in added] == [1] * len(added)
    assert ours.encode(text) == reference.encode(text) == trained.encode(text)
    assert ours.decode(ours.encode(text)) == reference.decode(ours.encode(text)) == text
    assert reference.decode([ours.special_tokens["<fin·é>"]]) == "<fin·é>"
    with pytest.raises(MarinError, match="spells ' the'"):
        train_bpe(sentences(50), 300, EOS, [EOS], ["Ġthe"])
    handles = [train_tokenizer("a", "a.txt", 300, VERSION, added_tokens=[token]) for token in ("café", "tea", "日本")]
    assert [len(corrections(handle)) for handle in handles] == [1, 0, 0]


def test_added_tokens_of_other_byte_level_tokenizers_decode_as_themselves(tmp_path, small_tokenizer):
    backend = tokenizers.Tokenizer.from_file(str(small_tokenizer / "tokenizer.json"))
    backend.add_tokens(["café", "é"])
    ours = saved(tmp_path, backend, tokenizer_config={"eos_token": EOS})
    assert ours.decode(ours.encode_markup(f"un café noir{EOS} 鳥")) == "un café noir 鳥"
    assert len(corrections(generate("a", tmp_path, "a.txt", VERSION), tmp_path)) == 1
    assert corrections(tokenized("a", "a.txt", tmp_path, VERSION), tmp_path) == []


DIGITS, BREAKS = pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Split("<br>", "removed")
ACCENTED, NFC = "cafe\u0301", normalizers.NFC()
# The rules before `ByteLevel`, the normalizer, an added token, and a word of the correction that concerns them.
FAST_PATH = {
    "digits": ([DIGITS, splitting(QWEN)], None, "<x>", "splitting"),
    "a plain pattern": ([splitting(LLAMA_3), BREAKS], NFC, "<x>", "splitting"),
    "nested": ([pre_tokenizers.Sequence([BREAKS, splitting(QWEN)])], None, "<x>", "splitting"),
    "changed by NFC": ([splitting(QWEN)], NFC, ACCENTED, "NFC"),
    "changed by NFC, with GPT-2's rule": ([], NFC, ACCENTED, "NFC"),
    "GPT-2": ([], None, ACCENTED, None),
    "SmolLM2": ([DIGITS], None, "<x>", None),
    "Llama 3": ([splitting(LLAMA_3)], None, "<x>", None),
    "Qwen": ([splitting(QWEN)], NFC, "caf\xe9", None),
    "a token that is not normalized": ([], NFC, tokenizers.AddedToken(ACCENTED, normalized=False), None),
    "a special token": ([], NFC, tokenizers.AddedToken(ACCENTED, normalized=True, special=True), None),
    "rules that gigatoken refuses": ([DIGITS, splitting("[0-9]{3}")], NFC, ACCENTED, None),
    "another normalizer": ([DIGITS, splitting(QWEN)], normalizers.NFKC(), ACCENTED, None),
}


def fast_path_case(folder, case):
    rules, normalizer, token, _ = FAST_PATH[case]
    backend = small_bpe([], *rules)
    backend.normalizer = normalizer
    if not rules:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_tokens([token])
    Tokenizer(backend, EOS).save(str(folder))


def corpus_of(folder, *sizes):
    folder.mkdir()
    for number, size in enumerate(sizes):
        (folder / f"{number}.txt").write_bytes(b"a" * size)
    return folder


@pytest.mark.parametrize("case", FAST_PATH)
def test_which_caches_the_fast_path_of_release_0_1_may_have_got_wrong(tmp_path, case):
    fast_path_case(folder := tmp_path / "tokenizer", case)
    handle, word = tokenized("a", "a.txt", folder, VERSION), FAST_PATH[case][-1]
    found = corrections(handle, folder, corpus_of(tmp_path / "large", 1 << 20, 1 << 20))
    assert [word in each for each in found] == ([True] if word else [])
    assert corrections(handle, folder, corpus_of(tmp_path / "small", 1 << 20, (1 << 20) - 1)) == []


def test_the_fast_path_was_right_for_trained_tokenizers_and_unused_by_imports(tmp_path):
    large = corpus_of(tmp_path / "large", 2 << 20)
    train_bpe(sentences(50), 300, EOS, [EOS], [ACCENTED]).save(str(trained := tmp_path / "trained"))
    assert corrections(tokenized("a", "a.txt", trained, VERSION), trained, large) == []
    fast_path_case(digits := tmp_path / "digits", "digits")
    assert corrections(pretokenized("a", large, digits, VERSION), digits, large) == []


@pytest.mark.parametrize(("text_bytes", "count"), [(1 << 20, 1), (1 << 19, 0)])
def test_a_cache_whose_sources_are_gone_is_judged_by_its_own_files(tmp_path, text_bytes, count):
    fast_path_case(tmp_path / "tokenizer", "digits")
    splits = {split: [{"bytes": text_bytes}] for split in ("train", "validation")}
    (tmp_path / "cache.json").write_text(json.dumps({"splits": splits}))
    handle = tokenized("a", "a.txt", "someone/tokenizer", VERSION)
    assert len(corrections(handle, written=tmp_path.rglob("*.json"))) == count


def test_a_token_is_not_taken_for_the_section_of_the_same_name(tmp_path):
    content = {"model": {"vocab": {"normalizer": 0}}, "normalizer": {"type": "NFC"}, "pre_tokenizer": None}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(content) + " " * (1 << 16))
    assert [read_section(str(path), name) for name in ("normalizer", "pre_tokenizer")] == [{"type": "NFC"}, None]


def with_words(model, pre_tokenizer=None):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["</s>"])
    return backend


def lacking(byte):
    symbols = [symbol for value, symbol in SYMBOLS.items() if value not in byte]
    model = models.BPE({symbol: id_ for id_, symbol in enumerate(symbols)}, [])
    return with_words(model, pre_tokenizers.ByteLevel(add_prefix_space=False))


@pytest.mark.parametrize(
    ("backend", "unknown", "dropped"),
    [
        (ascii_bpe(), 0, [0, 3]),
        (with_words(models.BPE({"a": 0}, [])), 0, [0, 3]),
        (with_words(models.BPE({"a": 0, "<0xC3>": 1, "<0x9F>": 2}, [], byte_fallback=True)), 0, [0, 1]),
        (lacking("一".encode()), 0, [0, 1]),
        (lacking(b""), 0, [0, 0]),
        (with_words(models.BPE({"a": 0, "?": 1}, [], unk_token="?")), 3, [0, 0]),
        (with_words(models.WordPiece({"a": 0, "?": 1}, unk_token="?")), 2, [0, 0]),
        (with_words(models.Unigram([("?", 0.0), ("a", -1.0)], 0)), 2, [0, 0]),
    ],
)
def test_what_each_kind_of_model_loses_is_counted(backend, unknown, dropped):
    losses, texts = LossCounter(tokenizer := Tokenizer(backend, "</s>")), ["a a", "aßß 一"]
    assert losses.unknown_tokens([tokenizer.encode_documents(texts).ids]) - losses.unknown_in_framing(2) == unknown
    assert losses.dropped_characters(texts).tolist() == dropped


def test_a_run_counts_lost_text_and_a_preview_has_added_tokens(project):
    saved(project.root / "words", with_words(models.WordLevel({"tea": 0, "[UNK]": 1}, unk_token="[UNK]")))
    saved(project.root / "ascii")
    project.write("tea.txt", "tea " * 62 + "milk " * 37)
    project.write("sharp.txt", "a" * 63 + "ß" * 37)
    project.write("coffee.txt", "un café noir")
    bpe = train_tokenizer("bpe", "coffee.txt", 260, VERSION, added_tokens=["café"])
    tokenizer_of = {"tea": "./words", "sharp": "./ascii", "coffee": bpe}
    handles = [tokenized(name, f"{name}.txt", tokenizer, VERSION) for name, tokenizer in tokenizer_of.items()]
    printed = "\n".join(getattr(event, "text", "") for event in project.build(*handles).events)
    summaries = [project.folder(handle).record().summary for handle in handles]
    counts = [(summary.get("unknown_tokens"), summary.get("dropped_characters")) for summary in summaries]
    assert counts == [(37, None), (None, 37), (None, None)]
    assert "37 tokens of the documents" in printed
    assert "37 characters of the documents" in printed
    assert summaries[2]["preview"]["rows"] == [["un café noir"]]
    (shard,) = json.loads((project.path(handles[1]) / "cache.json").read_text())["splits"]["train"]
    assert list(shard) == ["name", "documents", "tokens", "bytes"]


TEMPLATE = (
    "{{ unk_token }}{% if tools is not none %}tools: {{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ message.role }} {{ message.name }} {{ message.reasoning_content }}:"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}[{{ part.text }}]{% endfor %}{% endif %}"
    "{% if 'tool_calls' in message %}{{ message.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endfor %}"
)
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"b": 3, "a": 2}}}]
PLAIN = {"role": "user", "content": "hi"}
CONVERSATIONS = [
    {"messages": [PLAIN]},
    {"messages": [PLAIN, {"role": "assistant", "content": "", "tool_calls": CALLS}]},
    {"messages": [{"role": "assistant", "tool_calls": CALLS}, {"role": "tool", "name": "add", "content": "5"}]},
    {"messages": [{"role": "assistant", "content": None, "tool_calls": CALLS, "thinking": "hm"}]},
    {"messages": [PLAIN], "tools": [{"type": "function", "function": {"name": "add"}}]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]},
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("template", [TEMPLATE, {"default": TEMPLATE, "tool_use": "use " + TEMPLATE}], ids=["1", "2"])
def test_a_template_gets_whole_messages(tmp_path, name, template):
    named = template if isinstance(template, str) else [{"name": k, "template": v} for k, v in template.items()]
    saved(tmp_path / "a", tokenizer_config={"chat_template": named, "unk_token": "<end>"}).save(str(tmp_path / "copy"))
    ours, reference = Tokenizer.from_folder(str(tmp_path / "copy")), theirs(tmp_path / "a")
    rows = CONVERSATIONS if name == "a.jsonl" else CONVERSATIONS[:-1]  # A column has one type.
    if name == "a.jsonl":
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    else:
        table = pa.Table.from_pylist([row | {"tools": json.dumps(row.get("tools"))} for row in rows])
        pq.write_table(table, tmp_path / name)
    for (_, messages, tools, _), row in zip(read_prompts(str(tmp_path / name), "prompt"), rows, strict=True):
        expected = reference.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=False)
        assert encode_prompt(ours, messages, 1000, chat=False, tools=tools) == expected


def test_a_special_tokens_text_stays_text_in_every_part_of_a_message(tmp_path):
    ours = saved(tmp_path, tokenizer_config={"chat_template": TEMPLATE})
    message = {"role": "user", "content": [{"text": "</s>"}], "tool_calls": [{"</s>": "</s>"}]}
    ids = encode_prompt(ours, [message], 1000, chat=False, tools=[{"name": "</s>"}])
    assert (ids.count(ours.eos_id), ours.decode(ids).count("</s>")) == (1, 4)


def test_only_conversations_that_lost_something_are_outdated(project):
    def count(row, template="{{ messages }}", written=()):
        saved(project.root / "model", tokenizer_config={"chat_template": template})
        folder = project.write("prompts/a.jsonl", json.dumps(row)).parent
        handle = generate("a", "./model", folder, VERSION)
        return len(corrections(handle, project.root / "model", folder, written=written))

    assert [count(row) for row in [{"prompt": "hi"}, *CONVERSATIONS[:-1]]] == [0, 0, 1, 1, 1, 1]
    assert count(CONVERSATIONS[0], "{% if tools %}a{% endif %}") == 0
    shard = project.root / "data/00000.jsonl"
    for prompt, expected in [("hi", 0), ([PLAIN], 1)]:
        project.write(shard, json.dumps({"prompt": prompt}))
        assert count({"prompt": prompt}, "{% if tools is not none %}a{% endif %}", [shard]) == expected


@pytest.mark.parametrize(
    "message",
    [
        {"role": "tool", "tool_call_id": "1", "name": "add", "content": "5"},
        {"role": "tool", "content": 5},
        {"role": "assistant", "content": None, "function_call": {"name": "add"}},
        {"role": "assistant", "reasoning_content": "Two and three."},
    ],
)
def test_a_template_that_prints_whole_messages_agrees_with_transformers(tmp_path, message):
    ours = saved(tmp_path, tokenizer_config={"chat_template": "{{ messages | tojson }}"})
    messages = [{"role": "user", "content": "2 + 3"}, message]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    (prompt,) = read_prompts(str(tmp_path / "a.jsonl"), "prompt")
    expected = theirs(tmp_path).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert ours.decode(encode_prompt(ours, prompt.content, 1000, chat=False)) == expected
