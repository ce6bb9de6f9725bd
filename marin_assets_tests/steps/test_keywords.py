"""A misspelt keyword gets the nearest name, wherever the public API takes keywords."""

import dataclasses
import inspect
import re

import pytest

import marin_assets
from marin_assets import (
    AdamConfig,
    CustomModel,
    CustomOptimizer,
    MarinError,
    ResourceConfig,
    filter_documents,
    llama_nano,
    map_documents,
    step,
    tokenized,
)
from marin_assets.artifacts.user_code.modules import import_file
from marin_assets.errors import ConfigError
from marin_assets.orchestration.experiments import load_experiments
from marin_assets_tests.support.public_api import keywords, public_callables

CALLABLES = {name: function for name, function in public_callables().items() if keywords(function)}


@step
def repeat(output, *, copies, ending="!"):
    pass


@step
def takes_anything(output, **settings):
    pass


def is_long(document, min_words=3):
    return len(document["text"].split()) >= min_words


def make_model(vocab_size, key, width):
    pass


def make_optimizer(num_train_steps, peak_rate):
    pass


@pytest.mark.parametrize("name", CALLABLES)
def test_every_keyword_of_the_public_api_is_suggested(name):
    for keyword in keywords(CALLABLES[name]):
        typo = keyword + keyword[-1]
        with pytest.raises(TypeError) as raised:
            CALLABLES[name](**{typo: 1})
        assert isinstance(raised.value, ConfigError)
        assert str(raised.value) == f"{name} has no argument {typo!r}. Did you mean {keyword!r}?"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: repeat(name="a", version="dev", copys=2), "repeat has no argument 'copys'. Did you mean 'copies'?"),
        (lambda: repeat(name="a", verison="dev", copies=2), "Did you mean 'version'?"),
        (lambda: repeat(name="a", version="dev", x=2), "It takes name, version, resources, copies, ending."),
        (lambda: map_documents("a", "a.txt", is_long, "dev", arguments={"minwords": 1}), "Did you mean 'min_words'?"),
        (lambda: filter_documents("a", "a.txt", is_long, "dev", arguments={"x": 1}), "It takes min_words."),
        (lambda: CustomModel(make_model, {"widht": 1}), "make_model has no argument 'widht'. Did you mean 'width'?"),
        (lambda: CustomOptimizer(make_optimizer, {"peak": 1}), "Did you mean 'peak_rate'?"),
        (lambda: dataclasses.replace(llama_nano, num_layer=1), "Did you mean 'num_layers'?"),
        (lambda: dataclasses.replace(ResourceConfig(), RAM="1g"), "Did you mean 'ram'?"),
        (lambda: AdamConfig(lr=1e-3), "Did you mean 'learning_rate'?"),
        (lambda: marin_assets.StepRunner(dry_run=True), "StepRunner has no argument 'dry_run'. It takes no keywords."),
    ],
)
def test_keywords_that_are_passed_on(call, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        call()


def test_what_was_taken_before_still_is():
    assert ResourceConfig.with_device("h100x8", replicas=2) == ResourceConfig.with_gpu("H100", 8, replicas=2)
    assert ResourceConfig.with_device("v6e-4", slice_count=2).slice_count == 2
    assert takes_anything(name="a", version="dev", colour=1).recipe.arguments == {"colour": 1}
    with pytest.raises(MarinError, match=r"repeat: missing a required .*'copies'"):
        repeat(name="a", version="dev")


def test_the_check_leaves_no_trace_in_help_or_in_a_handle():
    handle, line = tokenized("a", "a.txt", "./tokenizer", "dev"), inspect.currentframe().f_lineno
    assert handle.defined_at == (__file__, line)
    assert (tokenized.__name__, inspect.getsourcefile(inspect.unwrap(tokenized))[-12:]) == ("tokenized", "tokenized.py")
    assert list(inspect.signature(repeat).parameters) == ["output", "copies", "ending"]
    assert inspect.signature(ResourceConfig).parameters["count"].annotation is int


def test_the_command_says_it_in_one_line(project):
    path = project.write("exp.py", "from marin_assets import *\ndef build():\n    return adopt('a', 'b', verison=1)\n")
    assert project.cli("plan", "exp.py", status=1).splitlines() == [
        f"error: experiment exp.py: adopt has no argument 'verison'. Did you mean 'version'? ({path}, line 3)"
    ]


def test_the_command_names_the_line_of_a_bad_value_too(project):
    path = project.write("exp.py", "from marin_assets import *\ndef build():\n    return adopt('a', 'b', 'v1')\n")
    with pytest.raises(MarinError) as raised:
        load_experiments(["exp.py"])
    assert str(raised.value).endswith(f"not 'v1' ({path}, line 3)")


def test_a_source_in_the_place_of_the_tokenizer_is_refused_at_once():
    documents = marin_assets.split_documents("documents", "a.txt", "dev")
    for function in (tokenized, marin_assets.tokenized_chats, marin_assets.tokenized_preferences):
        with pytest.raises(MarinError, match=r"tokenizer must be .* not <documents documents@dev>"):
            function("tokens", "./tokenizer", documents, "dev")


USES_OUR_NAMES = """\
from marin_assets import *
OURS = [tokenized, step, ResourceConfig, ResourceConfig.with_gpu, StepRunner.run, TokenizedCache.open, llama_nano]
def body(output): pass
factory = step(body)
@step
def uses(output, *, given): print(OURS, factory)
def build(): return uses(name="a", version="dev", given=[tokenized, ResourceConfig, LlamaConfig])
""" + "".join(f"filler_{line} = 0\n" for line in range(8, 300))


def test_code_that_names_checked_functions_has_the_hash_that_release_0_1_gave_it(project):
    handle = import_file(str(project.write("uses_our_names.py", USES_OUR_NAMES))).build()
    assert "0a8e06e0df60564b738aa982f950d7650e8f333c1de8e4916b38e2a5a10fc830" in handle.fingerprints()


def test_a_step_that_is_called_by_position_is_named_in_the_error():
    with pytest.raises(TypeError, match=r"^repeat\(\) takes 0 positional"):
        repeat("a", "dev")
