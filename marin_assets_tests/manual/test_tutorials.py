"""The tutorials' files can be planned after each edit, and their commands exist. `make proofs` runs all of them."""

import ast
import os
import re
import runpy
from pathlib import Path

import click
import pytest

from marin_assets.artifacts.graph.handle import as_handles
from marin_assets.artifacts.user_code.modules import import_file
from marin_assets.cli import commands
from marin_assets.compute.config_file import read_config
from marin_assets.data.tokenizer import Tokenizer
from marin_assets.training.metrics import read_metrics
from marin_assets_tests.evals.conftest import save_model
from marin_assets_tests.manual.tutorials import TUTORIALS, assert_shown, commands_in, read_blocks, save, walk
from marin_assets_tests.support.chats import TEMPLATE, TOKENS, turns
from marin_assets_tests.support.datasets import commit_tiny_stories, parquet
from marin_assets_tests.support.project import BIN


def parse(command, arguments):
    """Raises what the command line would for an unknown command or option, a bad value or a missing argument."""
    if isinstance(command, click.Group):
        return parse(command.commands[arguments[0]], arguments[1:])
    return command.make_context(command.name, arguments)


def check_python(project, file, number):
    code = Path(file).read_text()
    if "def build()" in code:
        # A module is imported only once, so each edit gets a name of its own.
        module = import_file(str(project.write(f"{Path(file).stem}_{number}.py", code)))
        plan = project.plan(*as_handles(module.build(), "build()"))
        assert {name: each.reason for name, each in plan.items() if each.action != "build"} == {}
    elif "marin_assets" in code:  # It reads what a run has built, so only its imports can be tried.
        imports = [node for node in ast.parse(code).body if isinstance(node, ast.Import | ast.ImportFrom)]
        exec(compile(ast.Module(imports, []), file, "exec"), {})
    else:
        runpy.run_path(file)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory, small_tokenizer):
    tokenizer = tmp_path_factory.mktemp("chat-tokenizer")
    Tokenizer.from_folder(str(small_tokenizer)).extended(TOKENS, TEMPLATE).save(str(tokenizer))
    return save_model(tmp_path_factory.mktemp("chat-model"), tokenizer, window=256)


@pytest.fixture
def stand_ins(hub, hub_in_process, small_tokenizer, chat_model):
    """For the repositories that the pages name."""
    commit_tiny_stories(hub, count=10)
    hub.commit("HuggingFaceH4/no_robots", {"data/train-0.parquet": parquet([{"messages": turns("Hi", "Hello")}])})
    hub.commit_folder("openai-community/gpt2", small_tokenizer, "model")
    hub.commit_folder("HuggingFaceTB/SmolLM2-135M-Instruct", chat_model, "model")


@pytest.mark.parametrize("name", TUTORIALS)
def test_the_files_can_be_planned_after_each_edit(project, stand_ins, name):
    for number, block in enumerate(read_blocks(name)):
        if block.file:
            save(block)
            if block.language == "yaml":
                assert read_config(block.file).clusters
            else:
                check_python(project, block.file, number)


@pytest.mark.parametrize("name", TUTORIALS)
def test_the_commands_and_their_options_exist(project, monkeypatch, name):
    monkeypatch.setenv("MARIN_CLUSTER", "")  # Parsing `--cluster` sets it.
    inline = re.findall(r"`(marin-assets [^`]+)`", TUTORIALS[name].read_text())
    written = commands_in("\n".join([*inline, *(block.text for block in read_blocks(name) if block.language == "sh")]))
    assert written
    for arguments in written:
        parse(commands, arguments)


def test_shown_output_may_differ_only_in_numbers_widths_and_what_is_left_out():
    output = "built  a@dev in 12.5 s\nmore\nloss 1,024 at local_store/users/ann/a"
    assert_shown("built a@dev in 3 s\n...\nloss 7 ... local_store/users/you/a", output)
    for wrong in ("built b@dev in 12.5 s", "built a@dev", "more\nbuilt ..."):
        with pytest.raises(AssertionError):
            assert_shown(wrong, output)


@pytest.mark.slow
def test_the_pretraining_tutorial_as_it_is_written(project, optimized, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MARIN_PREFIX", "local_store")
    output = "".join(walk(project, "pretrain", until="## Keep a result"))
    assert [len(re.findall(f"^{word} ", output, re.MULTILINE)) for word in ("build", "built")] == [5, 5]
    assert "optimizer.learning_rate: 0.003 -> 0.006" in output
    rows = read_metrics(project.store.folder("checkpoints/mine", "dev").path)
    assert rows[-1]["validation_loss"] < rows[0]["loss"] - 1
