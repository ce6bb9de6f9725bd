"""The quickstart's text and handles. `test_shipped.py` trains it."""

import json
import os
import re
import sys

import pytest
from click.testing import CliRunner

from marin_assets.artifacts.graph.handle import lineage
from marin_assets.artifacts.user_code.modules import import_file
from marin_assets.artifacts.user_code.release_0_1.code_hash import analyze
from marin_assets.cli.launch import _next_steps
from marin_assets.cli.new import new
from marin_assets.cli.output import this_program
from marin_assets.experiments import _python_prose, _python_text, quickstart
from marin_assets.orchestration.settings import open_settings


def test_code_and_lists_are_left_out_of_the_prose():
    text = """Return the *size* of a "file", in bytes.  It isn\u2019t
        cached. Too short.

        >>> size = get_size(path, follow=True) or the default

        XXX this should be made much faster

        Note: skip the files that are hidden:
    """
    assert list(_python_prose._sentences(text)) == [
        "Return the size of a file, in bytes.",
        "Skip the files that are hidden.",
    ]


def test_the_validation_text_is_large_and_new(tmp_path):
    def read(split):
        """Its modules, and each run of 13 words."""
        rows = list(map(json.loads, (tmp_path / f"{split}.jsonl").read_text().splitlines()))
        words = re.findall(r"\w+", " ".join(row["text"] for row in rows).lower())
        return {row["id"] for row in rows}, [tuple(words[start : start + 13]) for start in range(len(words))]

    _python_prose.python_prose.step_body(str(tmp_path))
    (trained, learned), (held_out, scored) = read("train"), read("validation")
    assert len(scored) > 25_000
    assert trained.isdisjoint(held_out)
    assert sum(map(set(learned).__contains__, scored)) < 0.02 * len(scored)


def test_two_pythons_share_the_names_and_no_version(monkeypatch):
    def handles(*python):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "version_info", python)
            return lineage([quickstart.build()])

    graphs = [handles(3, 11, 7), handles(3, 11, 17), handles(3, 12, 1)]
    assert [{handle.version for handle in graph} for graph in graphs] == [
        {"2026.12.31.31107"},
        {"2026.12.31.31117"},
        {"2026.12.31.31201"},
    ]
    assert {" ".join(handle.name for handle in graph) for graph in graphs} == {
        "raw/python-prose tokenizers/python-bpe tokenized/python-prose checkpoints/quickstart evals/quickstart"
    }


def test_the_released_handles_keep_their_names_and_recipes(monkeypatch):
    """The fingerprints are those of the last release, on Python 3.11.7."""
    monkeypatch.setattr(_python_text, "PYTHON", "py3.11.7")
    handles = lineage(quickstart.token_caches().values())
    released = {
        "raw/py3.11.7-docs@2026.12.25": "34282b4f6333",
        "raw/py3.11.7-source@2026.12.25": "079766a77122",
        "tokenizers/py3.11.7-bpe@2026.12.25": "b3e2e19ce687",
        "tokenized/py3.11.7-docs@2026.12.25": "eb2b34485d3d",
        "tokenized/py3.11.7-source@2026.12.25": "7a6165e195a6",
    }
    assert list(map(str, handles)) == list(released)
    for handle in handles:
        assert released[str(handle)] in [each[:12] for each in handle.fingerprints()]


USES_THE_QUICKSTART = """
from marin_assets.experiments import quickstart
from marin_assets.experiments.quickstart import VERSION, write_splits

def split(output):
    write_splits(output, [VERSION, quickstart.VERSION])
"""


def test_code_that_uses_the_released_helpers_keeps_its_released_hash(project):
    module = import_file(str(project.write("uses_the_quickstart.py", USES_THE_QUICKSTART)))
    assert analyze(module.split).hash[:12] == "0611632fe9f8"


@pytest.mark.parametrize(
    ("started_as", "path", "expected"),
    [
        ("a/marin-assets", "a:b", "marin-assets"),
        ("a/marin-assets", "b:a", "a/marin-assets"),
        ("a/marin-assets", "c", "a/marin-assets"),
        ("marin-assets", "c", "./marin-assets"),
        ("cli/__main__.py", "a", f"{sys.executable} -m marin_assets.cli"),
    ],
)
def test_a_suggested_command_starts_the_program_that_suggests_it(project, monkeypatch, started_as, path, expected):
    for folder in "ab":
        project.write(f"{folder}/marin-assets", "").chmod(0o755)
    monkeypatch.setenv("PATH", path)
    monkeypatch.setattr(sys, "argv", [os.path.abspath(started_as)])
    assert " ".join(this_program()) == expected


def test_the_command_that_new_suggests_works_from_the_new_folder(project, monkeypatch):
    monkeypatch.setenv("PATH", "nowhere")
    monkeypatch.setattr(sys, "argv", [".venv/bin/marin-assets"])
    output = CliRunner().invoke(new, ["mine"]).output
    assert f"  cd mine\n  {os.getcwd()}/.venv/bin/marin-assets run launch.py\n" in output


def test_the_last_line_names_a_folder_that_is_free(project):
    for expected in ("my-project", "my-project-2", "my-project-3"):
        assert _next_steps(["quickstart"], [], *open_settings())[-1][1].endswith(f" new {expected}")
        os.mkdir(expected)
