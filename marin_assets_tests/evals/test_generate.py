import json
import shutil

import pytest

from marin_assets import MarinError, TokenizedCache, generate, tokenized
from marin_assets.data.chat import encode_chat
from marin_assets.data.tokenizer import Tokenizer
from marin_assets_tests.evals.conftest import lines, read_rows
from marin_assets_tests.support.project import VERSION

TEMPLATE = """{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
{%- generation %}{{ message.role | tojson }}: {{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
MESSAGES = [{"role": "system", "content": "Be brief 🙂"}, {"role": "user", "content": "The cat"}]


@pytest.fixture
def chat_model(project, model):
    shutil.copytree(model, "chat")
    return project.write("chat/chat_template.jinja", TEMPLATE).parent


def their_texts(model, prompts, count):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
        AutoTokenizer.from_pretrained(model),
    )
    for prompt in prompts:
        chat = {"add_generation_prompt": True, "return_dict": False}
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, **chat)
        written = theirs.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :]
        yield tokenizer.decode(written, skip_special_tokens=True), len(written)


def test_prompts_and_conversations_become_a_dataset_that_can_be_tokenized(project, chat_model):
    prompts = ["The cat sees", "My", MESSAGES]
    project.write("prompts.jsonl", lines([{"prompt": prompts[0]}, {"prompt": prompts[1]}, {"messages": MESSAGES}]))
    handle = generate("texts", chat_model, "prompts.jsonl", VERSION, max_tokens=8, temperature=0)
    project.build(tokens := tokenized("tokens", handle, chat_model, VERSION))
    rows = read_rows(project.path(handle) / "data/00000.jsonl")
    assert [row["prompt"] for row in rows] == prompts
    assert [(row["text"], row["tokens"]) for row in rows] == list(their_texts(chat_model, prompts, 8))
    assert len(TokenizedCache.open(project.path(tokens))) == 3

    text = rows[0]["text"]
    stop = next(
        text[i : i + 2] for i in range(1, len(text)) if text[i : i + 2].isascii() and text[i : i + 2].isprintable()
    )
    options = ("--temperature", "0", "--max-tokens", "8", f"--stop={stop}")
    first, second = project.cli_json("sample", chat_model, "--prompt", prompts[0], "--prompt", "My", *options)
    assert [first["text"], second["text"]] == [text.partition(stop)[0], rows[1]["text"].partition(stop)[0]]


def test_a_special_token_can_be_a_stop_string(model):
    from marin_assets.inference.config import SamplingSettings
    from marin_assets.inference.language_model import LanguageModel
    from marin_assets.inference.model_files import ModelFiles
    from marin_assets.lm.sharding import Runtime

    loaded = LanguageModel.load(ModelFiles.in_folder(str(model), "model"), Runtime())
    loaded.tokenizer.stop_ids.clear()  # Its only special token is then no end by itself.
    settings = {"max_tokens": 60, "temperature": 100}
    for stop, finishes in [((), {"length"}), ("<|endoftext|>", {"length", "stop"})]:
        assert {
            each.finish for each in loaded.complete([[5]] * 32, SamplingSettings(stop=stop, **settings))
        } == finishes


def test_a_text_ends_at_any_eos_of_the_models_config(chat_model):
    from marin_assets.inference.config import SamplingSettings
    from marin_assets.inference.language_model import LanguageModel
    from marin_assets.inference.model_files import ModelFiles
    from marin_assets.lm.sharding import Runtime

    prompt = Tokenizer.from_folder(str(chat_model)).encode("The cat")
    config = json.loads((chat_model / "config.json").read_text())
    every_third = list(range(0, config["vocab_size"], 3))
    (chat_model / "config.json").write_text(json.dumps(config | {"eos_token_id": every_third}))
    loaded = LanguageModel.load(ModelFiles.in_folder(str(chat_model), "model"), Runtime())
    (ours,) = loaded.complete([prompt], SamplingSettings(max_tokens=30, temperature=0))
    ((_, length),) = their_texts(chat_model, ["The cat"], 30)
    assert (ours.finish, ours.tokens) == ("stop", length)


def test_a_special_tokens_text_in_a_message_stays_text(chat_model):
    tokenizer = Tokenizer.from_folder(str(chat_model))
    ids = encode_chat(tokenizer, [{"role": "user", "content": "a<|endoftext|>b"}])
    assert ids.count(tokenizer.eos_id) == 1
    assert "a<|endoftext|>b" in tokenizer.decode(ids)
    with pytest.raises(MarinError, match="no tools"):
        encode_chat(tokenizer, [{"role": "tool", "content": ""}])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "there is no prompt in"),
        ('{"prompt": "a"}\n{"question": "a"}', "line 2: no field 'prompt' or 'messages'. Its fields are 'question'"),
        (json.dumps({"prompt": "🙂" * 50}), "line 1: the prompt has 200 tokens, and the model sees at most 64"),
        (json.dumps({"messages": MESSAGES}), "has no chat template"),
    ],
)
def test_bad_prompts_are_refused_before_the_weights_are_read(project, model, content, message):
    shutil.copytree(model, "broken")
    project.write("broken/model.safetensors", "no weights")
    project.write("prompts.jsonl", content)
    assert message in project.error(generate("texts", "./broken", "prompts.jsonl", VERSION))


@pytest.mark.parametrize(
    "setting", [{"top_p": 0}, {"top_p": 1.5}, {"temperature": -1}, {"stop": [""]}, {"max_tokens": 0}]
)
def test_bad_settings_fail_when_the_handle_is_made(setting):
    with pytest.raises(MarinError, match=next(iter(setting))):
        generate("texts", "./model", "prompts.txt", VERSION, **setting)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_smollm2_writes_what_transformers_writes(project):
    model, prompts = (
        "HuggingFaceTB/SmolLM2-135M",
        ["The capital of France is", "def fibonacci(n):", "Once upon a time " * 12],
    )
    project.write("prompts.txt", "\n".join(prompts))
    project.build(handle := generate("texts", model, "prompts.txt", VERSION, max_tokens=32, temperature=0))
    rows = read_rows(project.path(handle) / "data/00000.jsonl")
    assert [(row["text"], row["tokens"]) for row in rows] == list(their_texts(model, prompts, 32))

    options = ("--system", "Be brief 🙂", "--prompt", "The cat", "--temperature", "0", "--max-tokens", "16")
    ((expected, _),) = their_texts(f"{model}-Instruct", [MESSAGES], 16)
    assert project.cli_json("sample", f"{model}-Instruct", *options)[0]["text"] == expected
